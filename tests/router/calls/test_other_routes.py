"""Rerank and tokenize, and what an engine must be sent in its own way."""

import json

import pytest
from aiohttp import web

from support.engine import MODEL, answers
from support.stack import chat, policy, pool
from support.vendor_engines import Sglang

RERANK = {"model": MODEL, "query": "q", "documents": ["a", "b"]}
RESULTS = [{"index": 1, "relevance_score": 0.9, "document": {"text": "b"}}]


@pytest.mark.parametrize(
    "answer", [{"results": RESULTS}, [{"index": 1, "score": 0.9, "document": "b"}]]
)
async def test_a_call_and_a_line_rerank_whatever_the_engines_shape(front, engine, tpu, answer):
    engine.script = tpu.script = answers(200, answer)
    assert (await (await front.post(RERANK, "/v1/rerank")).json())["results"] == RESULTS
    line = {"custom_id": "1", "url": "/v1/rerank", "body": RERANK}
    _, (result,) = await front.run_job(json.dumps(line).encode(), max_tokens=5)
    assert result["response"]["body"]["results"] == RESULTS
    assert [seen.body.keys() - {"priority"} for seen in tpu.seen] == [RERANK.keys()]


@pytest.mark.parametrize(("dialect", "field"), [("vllm", "prompt"), ("llamacpp", "content")])
async def test_tokenize_reaches_the_engine_and_is_not_billed(stack, dialect, field):
    class Tokenizer(Sglang):
        async def tokenizer(self, request):
            return web.json_response({"tokens": list((await request.json())[field].encode())})

    front = await stack.router(policy(pool(await stack.engine(Tokenizer), engine=dialect)))
    for path in ("/tokenize", "/batch/tokenize"):
        reply = await front.post({"prompt": "abcdefgh"}, path)
        assert (await reply.json())["tokens"] == list(b"abcdefgh")
    assert not sum(row.prompt_tokens for row in (await front.admin("GetReport")).rows)


async def test_embeddings_take_token_ids_on_a_hosted_api(stack, engine):
    front = await stack.router(policy(pool(engine, engine="openai")))
    assert (await front.post({"input": [[1, 2], [3]]}, "/v1/embeddings")).status == 200
    assert engine.seen[0].body["input"] == [[1, 2], [3]]


async def test_an_adapter_on_sglang_is_called_with_its_base(stack):
    class WithAdapter(Sglang):
        async def list_models(self, request):
            base = {"id": MODEL, "owned_by": "sglang", "max_model_len": 4096}
            return web.json_response({"data": [base, {"id": "sql", "parent": MODEL}]})

    engine = await stack.engine(WithAdapter)
    front = await stack.router(policy(pool(engine, engine="sglang"), aliases={"db": "sql"}))
    assert (await (await front.post(chat("a", model="db"))).json())["model"] == "db"
    assert engine.seen[0].body["model"] == f"{MODEL}:sql"
    assert (await front.client.list_pools())[0].endpoints[0].contexts == {MODEL: 4096, "sql": 4096}


@pytest.mark.parametrize(
    ("fields", "feature"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "json_schema"),
        ({"guided_regex": "a+"}, "json_schema"),
    ],
)
async def test_a_pools_features_override_its_dialect(stack, engine, tpu, fields, feature):
    rules = policy(pool(engine, features=[f"-{feature}"]), tpu, interactive={"spill": ["tpu"]})
    front = await stack.router(rules)
    assert (await front.post(chat("a", **fields))).headers["x-crossdock-pool"] == "tpu"
    refused = await front.post(chat("a", **fields), x_crossdock_pool="gpu")
    assert f"gpu lacks {feature}" in (await refused.json())["error"]["message"]
