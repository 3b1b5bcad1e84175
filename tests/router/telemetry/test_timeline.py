"""What the timeline counts, read from the dashboard's data."""

import asyncio
import json

import aiohttp
import pytest

from support.engine import MODEL, answers
from support.stack import chat, policy
from support.waiting import until


async def give_up(front, seconds, **fields):
    with pytest.raises(TimeoutError):
        timeout = aiohttp.ClientTimeout(seconds)
        await front.request(
            "POST", "/v1/chat/completions", json=chat("a", **fields), timeout=timeout
        )


async def test_callers_who_give_up_are_counted_and_their_wait_enters_the_p95(front, engine):
    async def hangs(request, body):
        await engine.release.wait()

    engine.script = hangs
    await asyncio.gather(
        give_up(front, 1.3, stream=True), give_up(front, 1.3), give_up(front, 0.1, stream=True)
    )

    async def all_counted():
        health = await front.router.timeline.baseline()
        return health.calls == 3 and health

    health = await until(all_counted)
    assert (health.gave_up, health.timed_calls, health.errors) == (2, 1, 0)
    assert health.first_token_p95 > 1
    state = await read_state(front)
    assert state["ended"]["interactive"] == {"served": 0, "failed": 0}
    rows = (await front.admin("GetReport")).rows
    assert {row.kind: row.requests for row in rows}["failed"] == 2


async def test_a_line_counts_once_however_often_it_is_tried(stack, engine, tpu):
    stack.use_timings(line_backoff=0.01)
    front = await stack.router(policy(engine, tpu))
    fails = answers(500, {"error": {"message": "no"}})

    async def script(request, body):
        return await fails(request, body) if "poison" in str(body) else None

    tpu.script = script
    inputs = ["a", "b", "poison", "c"]
    lines = [{"custom_id": text, "url": "/v1/embeddings", "method": "POST"} for text in inputs]
    data = [line | {"body": {"model": MODEL, "input": line["custom_id"]}} for line in lines]
    job, _ = await front.run_job("".join(json.dumps(line) + "\n" for line in data).encode())
    assert (job.completed, job.failed) == (3, 1)

    async def counted():
        return (await read_state(front))["ended"]["lines"] == {"served": 3, "failed": 1}

    assert await until(counted)


async def test_the_last_minutes_of_every_replica_outlive_an_empty_redis(stack, engine):
    redis = await stack.redis()
    busy, other = [await stack.router(policy(engine), redis) for _ in range(2)]
    await busy.post(chat("a"))

    async def is_counted():
        return (await other.router.timeline.baseline()).calls == 1

    await until(is_counted)
    await other.router.redis.command("FLUSHALL")
    assert await until(is_counted)


async def read_state(front):
    front.router._recorder.close_books()
    return await (await front.request("GET", "/dashboard/state")).json()
