"""The record of recent calls."""

import pytest

from crossdock import CrossdockError
from crossdock.v1 import admin_pb2
from support.engine import answers, is_test
from support.stack import chat, collect, policy
from support.waiting import until


async def listed(front, **fields):
    client, request = front.client, admin_pb2.ListCallsRequest(**fields)
    pages = await collect(client.call_stream(client.admin.ListCalls, request))
    return [call.request_id for page in pages for call in page.calls]


async def test_reading_while_redis_is_down_loses_no_call(stack, engine):
    redis = await stack.redis()
    front = await stack.router(policy(engine), redis)
    redis.kill()
    for number in range(5):
        await front.post(chat("reject"), x_request_id=f"call-{number}")
        with pytest.raises(CrossdockError, match="Redis"):
            await listed(front)
    await redis.start()
    await until(lambda: front.router.redis.up)
    expected = [f"call-{number}" for number in reversed(range(5))]
    assert await listed(front) == await listed(front, list="rejected") == expected


async def test_bad_requests_do_not_evict_a_failure_and_it_keeps_the_engines_message(stack, engine):
    stack.use_limits(recorded_calls_bytes=2000)
    front = await stack.router(policy(engine))
    fails = answers(500, {"error": {"message": "CUDA out of memory at 'swordfish'"}})

    async def script(request, body):
        return None if is_test(request) else await fails(request, body)

    engine.script = script
    await front.post(chat("swordfish"), x_request_id="real")
    engine.script = None
    for number in range(20):
        await front.post(chat("hi", model="made-up"), x_request_id=f"bad-{number}")
        await listed(front)
    assert "real" not in await listed(front)
    assert await listed(front, request_id="bad-19") == ["bad-19"]
    failures = (await front.cli("calls", "--failed")).out
    assert "CUDA out of memory" in failures and "bad-" not in failures
    assert "status 500: CUDA out of memory at '[…]'" in (await front.cli("calls", "real")).out
    with pytest.raises(CrossdockError, match="list must be"):
        await listed(front, list="other")


async def test_the_record_can_be_read_while_redis_is_full(stack, engine):
    front = await stack.router(policy(engine), await stack.redis())
    await front.post(chat("hi"), x_request_id="before")
    await front.admin("GetReport")  # which flushes the record
    await front.router.redis.command("CONFIG", "SET", "maxmemory", 1)
    await front.post(chat("hi"), x_request_id="during")
    assert await listed(front) == ["before"]
    await front.router.redis.command("CONFIG", "SET", "maxmemory", 0)
    assert await listed(front) == ["during", "before"]
