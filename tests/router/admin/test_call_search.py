import asyncio

from support.stack import chat, policy, pool
from support.waiting import until


async def test_a_running_and_a_queued_call_are_found_from_any_replica(stack, engine):
    redis, rules = await stack.redis(), policy(pool(engine, max_concurrency=1))
    busy, other = await stack.router(rules, redis), await stack.router(rules, redis)
    await until(lambda: busy.router.replicas.others and other.router.replicas.others)
    calls = [asyncio.create_task(busy.post(chat("hold"), x_request_id="first"))]
    await until(lambda: engine.seen)
    batch = {"x_crossdock_lane": "batch"}
    calls.append(asyncio.create_task(busy.post(chat("a"), x_request_id="second", **batch)))

    [running] = (await other.cli("calls", "fir", "--json")).json
    assert (running["outcome"], running["attempts"][0]["endpoint"]) == ("running", engine.url)
    assert running["seconds"] >= running["attempts"][0]["seconds"] > 0
    for front in (busy, other):
        page = await (await front.request("GET", "/dashboard/calls?id=second")).json()
        assert [call["outcome"] for call in page["calls"]] == ["queued"]

    engine.release.set()
    assert [reply.status for reply in await asyncio.gather(*calls)] == [200, 200]
    page = await (await other.request("GET", "/dashboard/calls?id=first")).json()
    assert [call["outcome"] for call in page["calls"]] == ["ok"]
