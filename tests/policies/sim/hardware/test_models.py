import json

import pytest

from crossdock_policies.sim.hardware.models import ModelError, model_from_config, model_named

DEEPSEEK_V3 = {
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "vocab_size": 129_280,
    "intermediate_size": 18_432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "head_dim": None,
    "quantization_config": {"quant_method": "fp8"},
}


@pytest.mark.parametrize(
    ("name", "billions", "active", "precision"),
    [
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", 8, 7.5, "bf16"),
        ("nvidia/Llama-3.1-405B-Instruct-FP4", 405, 405, "fp4"),
        ("Qwen/Qwen3-235B-A22B-Instruct-2507-FP8", 235, 22, "fp8"),
        ("qwen3-coder-480b-a35b", 480, 35, "bf16"),
    ],
)
def test_a_named_model_has_the_size_in_its_name(name, billions, active, precision):
    model = model_named(name)
    assert model.parameters == pytest.approx(billions * 1e9, rel=0.01)
    assert model.active_parameters == pytest.approx(active * 1e9, rel=0.03)
    assert model.precision == precision


@pytest.mark.parametrize("config", [DEEPSEEK_V3, {"text_config": DEEPSEEK_V3}])
def test_reads_experts_latent_attention_and_precision(config):
    model = model_from_config(json.dumps(config), "config.json")
    assert (round(model.parameters / 1e9), round(model.active_parameters / 1e9)) == (671, 37)
    assert (model.cache_values, model.precision) == (61 * 576, "fp8")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ([], "Expected `object`"),
        ({}, "num_hidden_layers"),
        (DEEPSEEK_V3 | {"hidden_size": 0}, "hidden_size"),
        (DEEPSEEK_V3 | {"num_experts_per_tok": None}, "num_experts_per_tok"),
        (DEEPSEEK_V3 | {"hybrid_override_pattern": "M-M*"}, "not modelled"),
    ],
)
def test_a_config_that_cannot_be_used_gets_its_cause(config, cause):
    with pytest.raises(ModelError, match=f"config.json.*{cause}"):
        model_from_config(json.dumps(config), "config.json")


@pytest.mark.parametrize(
    ("scheme", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "with gptq"),
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4"}, "with bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ", "kv": "FP8"}, "w4a8_awq"),
        ({"quant_method": "compressed-tensors", "weights": {"type": "int"}}, "to integers"),
        ({"quant_method": "novel"}, "with novel"),
    ],
)
def test_a_quantisation_that_is_not_modelled_is_refused_by_name(scheme, named):
    with pytest.raises(ModelError, match=f"{named}.*not modelled.*--fit"):
        model_from_config(json.dumps(DEEPSEEK_V3 | {"quantization_config": scheme}), "it")
