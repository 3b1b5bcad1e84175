"""Real models, loaded as a worker loads them."""

import functools
import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from backends.worker.reference import generate, greedy_answers
from backends.worker.tiny_models import save_multimodal
from crossdock_backends.worker.download import fetch_model
from crossdock_backends.worker.errors import WorkerError
from crossdock_backends.worker.loading import load_model
from crossdock_backends.worker.settings import Settings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The ferry to the island leaves at",
    "A warehouse gets 12 pallets a day and ships 9 of them. " * 9 + "After a week it holds",
    "def load(truck):",
]
NEW_TOKENS = 10


@functools.cache
def expected(name):
    folder = fetch_model(name)
    prompts = AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    return [generate(reference, prompt, NEW_TOKENS) for prompt in prompts]


@pytest.mark.parametrize(
    ("framework", "name", "routes"),
    [
        pytest.param("torch", SMOL, ["chat", "completions"], marks=pytest.mark.full),
        pytest.param("jax", SMOL, ["chat", "completions"], marks=pytest.mark.full),
        ("torch", "distilbert/distilgpt2", ["completions"]),
    ],
)
def test_greedy_tokens_equal_generate_in_a_batch_and_alone(framework, name, routes):
    settings = Settings(framework, name, "cpu", "float32", step_tokens=48, kv_tokens=1024)
    model = load_model(settings)
    prompts = [model.tokenizer.encode(text) for text in TEXTS]
    assert greedy_answers(model, prompts, NEW_TOKENS) == expected(name)
    # The second time, the long prompt comes from the prefix cache.
    assert [greedy_answers(model, [it], NEW_TOKENS)[0] for it in prompts] == expected(name)
    assert (model.routes, model.stepper.load().compilations) == ([*routes, "tokenize"], 0)


@pytest.mark.full
def test_static_shapes_give_the_same_tokens_on_a_real_model():
    sizes = {"max_batch": 4, "step_tokens": 32, "max_model_len": 256}
    model = load_model(Settings("torch", SMOL, "cpu", static_shapes=True, **sizes))
    prompts = [model.tokenizer.encode(text) for text in TEXTS]
    assert greedy_answers(model, prompts, NEW_TOKENS) == expected(SMOL)
    assert model.stepper.load().compilations == 0


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_missing_weight_is_an_error_and_not_random_numbers(framework, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(WorkerError, match=r"lacks .*layers\.1\.mlp\.up_proj"):
        load_model(Settings(framework, str(folder), "cpu"))


@pytest.mark.full
def test_the_fingerprint_follows_the_weights_and_dtype_and_not_the_framework(tiny, tmp_path):
    def fingerprint(framework, folder, dtype="float32"):
        settings = Settings(framework, str(folder), "cpu", dtype, max_batch=1, step_tokens=8)
        return load_model(settings).fingerprint

    folder = shutil.copytree(tiny("llama"), tmp_path / "model", copy_function=shutil.copy)
    before = fingerprint("torch", folder)
    assert fingerprint("jax", tiny("llama")) == before
    assert fingerprint("torch", folder, "bfloat16") != before
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"] *= 1.01
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    assert fingerprint("torch", folder) != before


@pytest.mark.parametrize(
    ("framework", "kind", "text"),
    [
        ("torch", "gemma3", "gemma3"),
        ("torch", "mistral3", "mistral-window"),
        ("torch", "llava", "llama3-rope"),
        pytest.param("jax", "mistral3", "mistral-window", marks=pytest.mark.full),
    ],
)
def test_a_multimodal_checkpoint_serves_its_text_model(framework, kind, text, tmp_path):
    whole, prompt = save_multimodal(kind, text, tmp_path), list(range(20, 60))
    model = load_model(Settings(framework, str(tmp_path), "cpu", max_batch=4, step_tokens=4))
    assert greedy_answers(model, [prompt], 8) == [generate(whole, prompt, 8)]


@pytest.mark.parametrize(
    ("framework", "config", "cause"),
    [
        ("torch", {"model_type": "llama", "quantization_config": {"quant_method": "fp8"}}, "fp8"),
        ("jax", {"model_type": "qwen3", "quantization_config": {"quant_method": "awq"}}, "awq"),
        ("torch", {"model_type": "qwen3_next"}, "linear_attention"),
        ("torch", {"model_type": "gemma2"}, "soft-capped"),
        ("torch", {"model_type": "gpt_oss"}, "sinks"),
        ("torch", {"model_type": "mamba"}, "(?i)mamba|linear_attention"),
        ("torch", {"model_type": "t5"}, "t5"),
        ("torch", {"model_type": "paligemma"}, "not of 'paligemma'"),
        ("torch", {"model_type": "unheard_of"}, "unheard_of"),
        ("jax", {"model_type": "gemma3"}, "gemma3_text"),
        ("jax", {"model_type": "roberta", "architectures": ["RobertaModel"]}, "roberta"),
    ],
)
def test_a_model_is_refused_by_name_before_its_weights_are_downloaded(
    framework, config, cause, tmp_path, monkeypatch
):
    def snapshot(name, allow_patterns, local_files_only=False):
        assert local_files_only or not any("safetensors" in each for each in allow_patterns)
        return tmp_path

    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    with pytest.raises(WorkerError, match=cause):
        load_model(Settings(framework, "crossdock/refused", "cpu"))
