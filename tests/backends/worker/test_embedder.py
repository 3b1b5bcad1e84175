import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from backends.worker.driving import run_all
from crossdock_backends.worker.download import fetch_model
from crossdock_backends.worker.embedder import Passage
from crossdock_backends.worker.loading import load_model
from crossdock_backends.worker.settings import Settings

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def embed(model, passages):
    vectors = {outcome.work: outcome.result for outcome in run_all(model.stepper, passages)}
    return np.stack([vectors[passage] for passage in passages])


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_minilm_vectors_equal_those_of_transformers(framework):
    texts = ["Crates leave at dawn.", "Où est le quai ?", "The tide was late again. " * 4, "a"]
    folder = fetch_model(MINILM)
    inputs = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        hidden = AutoModel.from_pretrained(folder)(**inputs).last_hidden_state
    expected = torch.nn.functional.normalize((hidden * inputs.attention_mask[..., None]).sum(1))

    model = load_model(Settings(framework, MINILM, "cpu", max_model_len=32, step_tokens=64))
    vectors = embed(model, [Passage(model.tokenizer.encode(text)) for text in texts])
    np.testing.assert_allclose(vectors, expected.numpy(), atol=1e-5)
    assert (model.routes, model.stepper.load().compilations) == (["embeddings", "tokenize"], 0)


@pytest.mark.parametrize(("framework", "static"), [("torch", True), ("jax", False)])
@pytest.mark.full
def test_padding_to_fixed_shapes_changes_no_vector(load, tiny, framework, static):
    model = load(framework, "bert", static_shapes=static, step_tokens=48)
    texts = [[1, 2, 3], [4] * 16, list(range(30))]
    reference = AutoModel.from_pretrained(tiny("bert")).requires_grad_(False)
    expected = [reference(torch.tensor([text])).last_hidden_state[0, 0] for text in texts]
    vectors = embed(model, [Passage(text) for text in texts])
    np.testing.assert_allclose(vectors, torch.stack(expected).numpy(), atol=1e-4)
    assert model.stepper.load().compilations == 0


def test_urgent_passages_go_first_and_alone(load):
    embedder = load("torch", "bert", step_tokens=64).stepper
    for passage in (Passage([1], priority=100), urgent := Passage([2])):
        embedder.add(passage)
    assert [outcome.work for outcome in embedder.step(lambda priority: False)] == [urgent]
