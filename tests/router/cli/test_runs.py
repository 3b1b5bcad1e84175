import pytest

from support.engine import MODEL
from support.stack import chat, policy, pool
from support.waiting import until
from support.writer import Writer


@pytest.mark.parametrize("header", ["x-crossdock-run", "x-claude-code-session-id", "session_id"])
async def test_a_run_is_named_by_a_header_and_keeps_its_endpoint_on_every_replica(stack, header):
    engines = [await stack.engine() for _ in range(4)]
    redis = await stack.redis()
    fronts = [await stack.router(policy(pool(*engines)), redis) for _ in range(2)]
    await until(lambda: all(front.router.replicas.count == 2 for front in fronts))
    for number in range(8):
        path = "/batch/v1/chat/completions"
        await fronts[number % 2].request("POST", path, json=chat("hi"), headers={header: "a"})
    assert sorted(len(engine.seen) for engine in engines) == [0, 0, 0, 8]


async def test_runs_lists_steps_tokens_cache_hits_and_cost(stack):
    price = {"input": 1000, "output": 2000}
    front = await stack.router(
        policy(pool(await stack.engine(Writer), usd_per_million_tokens=price))
    )
    context = "write 3 " + "port " * 95
    for _ in range(3):
        reply = await front.client.generate(context, model=MODEL, run="=fix [bug]")
    await front.client.generate("not of a run", model=MODEL)
    assert reply.route.lane == 1, "a name does not choose the lane"

    (run,) = (await front.cli("runs", "--json")).json
    prompt = reply.usage.prompt_tokens
    assert (run["run"], run["steps"], run["prompt_tokens"]) == ("=fix [bug]", 3, 3 * prompt)
    assert (run["completion_tokens"], run["cached_tokens"]) == (12, 2 * (prompt // 16 * 16))
    assert run["usd"] == pytest.approx((3 * prompt * 1000 + 12 * 2000) / 1e6)
    assert "=fix [bug]" in (await front.cli("runs")).out
    assert (await front.cli("runs", "=fix [bug]")).out.count(" ok ") == 3
    assert "No recent call" in (await front.cli("runs", "other")).err
