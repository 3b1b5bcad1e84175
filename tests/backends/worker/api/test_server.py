import openai
import pytest
from aiohttp.test_utils import TestClient, TestServer
from prometheus_client.parser import text_string_to_metric_families

from backends.worker.serving import until
from crossdock_backends.worker.api.server import Server


async def test_every_route_answers_503_while_the_model_loads():
    async with TestClient(TestServer(Server().app)) as client:
        replies = [await client.get(path) for path in ("/health", "/metrics", "/v1/models")]
        replies.append(await client.post("/v1/chat/completions", json={}))
        assert [reply.status for reply in replies] == [503] * 4
        assert "loading" in (await replies[0].json())["error"]["message"]


async def test_the_model_list_names_the_source_the_true_device_and_the_routes(worker, tiny):
    [card] = (await worker.sdk.models.list()).data
    assert (card.id, card.root, card.max_model_len) == ("tiny", str(tiny("llama")), 320)
    assert card.crossdock.pop("device_name")
    assert card.crossdock == {
        "device": "cpu",
        "framework": "torch",
        "dtype": "float32",
        "routes": ["chat", "completions", "tokenize"],
    }
    assert (await worker.sdk.models.retrieve("tiny")).id == "tiny"


async def test_an_unknown_model_is_404_and_names_the_served_one(worker):
    with pytest.raises(openai.NotFoundError, match="serves 'tiny'") as refusal:
        await worker.sdk.completions.create(model="other", prompt="a")
    assert refusal.value.code == "model_not_found"


async def test_a_route_that_the_model_lacks_is_refused(worker):
    with pytest.raises(openai.BadRequestError, match="only chat, completions, tokenize"):
        await worker.sdk.embeddings.create(model="tiny", input="a")


async def test_an_unknown_path_gets_an_openai_shaped_error(worker):
    async with worker.http.post("/v1/responses") as reply:
        assert reply.status == 404
        assert "/v1/responses" in (await reply.json())["error"]["message"]


async def test_metrics_count_running_and_waiting_sequences(paper_worker):
    body = {"model": "tiny", "prompt": [1], "max_tokens": 50_000, "n": 6, "stream": True}
    async with paper_worker.http.post("/v1/completions", json=body):
        await until(lambda: paper_worker.engine.load().running == 4)
        async with paper_worker.http.get("/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
    values = {it.name.removeprefix("crossdock_worker_"): it.samples[0].value for it in families}
    assert 0 < values.pop("kv_usage") < 1
    assert values.pop("cache_tokens") == 4096 * 16
    assert values == {"requests_running": 4, "requests_waiting": 2, "compilations": 0}
