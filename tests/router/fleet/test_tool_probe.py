"""Calls with tools go only to engines that have taken tools from a probe."""

import math

from aiohttp import web

from crossdock_router.cli.pools import show_pools
from crossdock_router.fleet import capabilities
from support.stack import chat, policy, pool
from support.waiting import until

WITH_TOOLS = chat("hi", tools=[{"type": "function", "function": {"name": "add"}}])


async def refusing_tools(stack, status=400, times=math.inf):
    async def script(request, body):
        nonlocal times
        if body.get("tools") and (times := times - 1) >= 0:
            return web.json_response({"error": {"message": "No."}}, status=status)
        return None

    engine = await stack.engine()
    engine.script = script
    return engine


async def test_calls_with_tools_avoid_the_endpoint_that_refuses_them(stack, capsys):
    lacking, hiccups = await refusing_tools(stack), await refusing_tools(stack, 500, times=1)
    front = await stack.router(policy(pool(lacking, hiccups)))
    for number in range(8):
        assert (await front.post(WITH_TOOLS | chat(f"call {number}"))).status == 200
    assert (len(lacking.seen), len(hiccups.seen)) == (0, 8)
    show_pools(await front.client.list_pools(), as_json=False)
    said = "gpu: 1/2 endpoints cannot call tools; start the engine with --enable-auto-tool-choice"
    assert said in "".join(capsys.readouterr())


async def test_the_router_refuses_tools_until_an_engine_has_its_parser(stack, monkeypatch):
    monkeypatch.setattr(capabilities, "_RETRY_SECONDS", 0)
    stack.use_timings(health_interval=0.1)
    engine = await refusing_tools(stack)
    front = await stack.router(policy(pool(engine, load_balanced=True)))
    error = (await (await front.post(WITH_TOOLS)).json())["error"]
    assert (error["code"], engine.seen) == ("missing_feature", [])
    assert "gpu lacks tools" in error["message"]
    assert (await front.post(WITH_TOOLS | {"tools": []})).status == 200

    async def takes_tools():
        return (await front.post(WITH_TOOLS)).status == 200

    engine.script = None
    monkeypatch.setattr(capabilities, "_NO_TOOLS_SECONDS", 0)
    await until(takes_tools)


async def test_a_pools_features_overrule_the_probe(stack):
    engine = await refusing_tools(stack, times=2)
    front = await stack.router(policy(pool(engine, features=["tools"])))
    assert (await front.post(WITH_TOOLS)).status == 200
