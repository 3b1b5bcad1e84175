import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from backends.worker.serving import served
from backends.worker.tiny_models import save_tokenizer
from crossdock_backends.worker.download import fetch_model
from crossdock_backends.worker.errors import WorkerError
from crossdock_backends.worker.loading import load_model
from crossdock_backends.worker.settings import Settings

MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "When does the ferry leave?"
DOCUMENTS = ["Cranes lift crates.", "The ferry leaves at dawn from the north quay.", "Où ?"]


def logits(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)
    pairs = [tokenizer(QUERY, document, return_tensors="pt") for document in DOCUMENTS]
    return torch.cat([model(**pair).logits[0] for pair in pairs])


def tiny_classifier(folder, kind, labels=1):
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 260}
    more = {"max_position_embeddings": 100, "type_vocab_size": 1, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, num_labels=labels, **sizes, **more)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    save_tokenizer(folder, chat=False)
    return load_model(Settings("torch", str(folder), "cpu", served_name="ranker"))


async def rerank(worker, **fields):
    body = {"model": "ranker", "query": QUERY, "documents": DOCUMENTS} | fields
    async with worker.http.post("/v1/rerank", json=body) as reply:
        return reply.status, await reply.json()


def scores(answer):
    return [r["relevance_score"] for r in sorted(answer["results"], key=lambda r: r["index"])]


@pytest.mark.parametrize("framework", ["torch", "jax"])
async def test_scores_equal_those_of_transformers_and_the_best_comes_first(framework):
    small = {"served_name": "ranker", "max_model_len": 32, "step_tokens": 64}
    model = load_model(Settings(framework, MARCO, "cpu", **small))
    async with served(model) as worker:
        _, answer = await rerank(worker)
        _, best = await rerank(worker, top_n=1, return_documents=False)
    assert scores(answer) == pytest.approx(logits(fetch_model(MARCO)).tolist(), abs=1e-3)
    assert answer["results"][0]["document"] == {"text": DOCUMENTS[1]}
    assert best["results"] == [{"index": 1, "relevance_score": pytest.approx(max(scores(answer)))}]
    assert (model.routes, model.stepper.load().compilations) == (["rerank", "tokenize"], 0)


@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta"])
async def test_a_model_that_names_no_activation_gives_the_sigmoid(tmp_path, kind):
    model = tiny_classifier(tmp_path, kind)
    async with served(model) as worker:
        _, answer = await rerank(worker)
        longest, _ = await rerank(worker, documents="x" * (model.max_model_len - len(QUERY)))
    assert scores(answer) == pytest.approx(logits(tmp_path).sigmoid().tolist(), abs=1e-5)
    assert longest == 200


async def test_what_cannot_be_ranked_is_refused(tmp_path):
    async with served(tiny_classifier(tmp_path, "roberta")) as worker:
        for change, param, code in [
            ({"documents": ["a", "x" * 99]}, "documents[1]", "context_length_exceeded"),
            ({"documents": []}, "documents", None),
            ({"query": ""}, "query", None),
            ({"truncate_prompt_tokens": 9}, "truncate_prompt_tokens", "unsupported_parameter"),
        ]:
            status, answer = await rerank(worker, **change)
            assert (status, answer["error"]["param"], answer["error"]["code"]) == (400, param, code)


def test_a_classifier_with_several_labels_is_refused_at_start(tmp_path):
    with pytest.raises(WorkerError, match=r"one label\. This is 'bert' with 3"):
        tiny_classifier(tmp_path, "bert", labels=3)
