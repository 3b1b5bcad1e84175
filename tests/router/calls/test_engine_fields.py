"""A caller cannot steer an engine's scheduling, its connections or another tenant's cache."""

import json

import pytest

from support.engine import MODEL
from support.stack import chat, job_file, keyed, policy, pool

TENANTS = {name: keyed(name) for name in "ab"}
REMOTE = {"remote_host": "127.0.0.1", "do_remote_prefill": True}


@pytest.mark.parametrize(
    ("settings", "lane", "asked", "sent"),
    [
        ({}, "interactive", -1000, None),
        ({}, "interactive", 7, 7),
        ({}, "interactive", "-1000", None),
        ({"engine": "sglang"}, "interactive", 1000, None),
        ({"engine": "openai"}, "interactive", -1000, None),
        ({"priority": "low_first"}, "interactive", -1000, 0),
        ({"priority": "low_first"}, "batch", 5, 100),
        ({"priority": "low_first"}, "batch", 500, 500),
        ({"priority": "low_first"}, "batch", 10**30, 2**31 - 1),
        ({"priority": "high_first"}, "batch", 1000, 0),
        ({"priority": "high_first"}, "interactive", 5, 5),
    ],
)
async def test_a_caller_can_only_lower_its_priority(stack, engine, settings, lane, asked, sent):
    front = await stack.router(policy(pool(engine, **settings)))
    reply = await front.post(chat("hi", priority=asked, max_tokens=1), x_crossdock_lane=lane)
    assert reply.status == 200 and engine.seen[-1].body.get("priority") == sent


async def test_no_route_passes_on_the_routers_own_fields(stack, engine):
    front = await stack.router(policy(engine))
    theirs = {"kv_transfer_params": REMOTE, "ec_transfer_params": REMOTE, "priority": -1000}
    theirs |= {"bootstrap_host": "127.0.0.1", "stream_interval": 1000}
    extra = {"vllm_xargs": {"kv_transfer_params": "x", "custom": 1}}
    for path, body in [
        ("chat/completions", chat("hi", **extra)),
        ("chat/completions", chat("hi", stream=True)),
        ("completions", {"model": MODEL, "prompt": "hi"}),
        ("embeddings", {"model": MODEL, "input": "hi"}),
        ("responses", {"model": MODEL, "input": "hi"}),
    ]:
        assert (await front.post(body | theirs, f"/v1/{path}")).status == 200
    escaped = json.dumps(chat("hi", **theirs)).replace('"kv_', '"\\u006bv_')
    assert (await front.request("POST", "/v1/chat/completions", data=escaped)).status == 200
    await front.client.generate("hi", model=MODEL, options=theirs)
    await front.run_job(job_file(["hi"], max_tokens=1, **theirs))
    assert len(engine.seen) == 8 and engine.seen[0].body["vllm_xargs"] == {"custom": 1}
    assert all(theirs.keys().isdisjoint(seen.body) for seen in engine.seen)


async def test_tenants_have_separate_caches_unless_the_policy_shares_them(stack, engine):
    front = await stack.router(policy(engine, tenants=TENANTS))
    for key in "aab":
        await front.post(chat("hi"), authorization=f"Bearer {key}")
    await front.client_for("b").wait_for_job(
        (await front.client_for("b").submit_job(job_file(["hi"]))).id
    )
    first, again, other, line = (seen.body["cache_salt"] for seen in engine.seen)
    assert first == again != other == line
    shared = await stack.router(policy(engine, tenants=TENANTS, prefix_cache="shared"))
    await shared.post(chat("hi"), authorization="Bearer a")
    assert "cache_salt" not in engine.seen[-1].body


async def test_an_engine_that_takes_no_salt_has_its_cache_turned_off(stack, engine):
    front = await stack.router(policy(pool(engine.url, engine="llamacpp"), tenants=TENANTS))
    await front.post(chat("hi", cache_prompt=True), authorization="Bearer a")
    assert engine.seen[-1].body["cache_prompt"] is False
