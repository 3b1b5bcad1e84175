"""What the timeline counts, read from the dashboard's data."""

import asyncio

import aiohttp
import pytest

from support.stack import chat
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
