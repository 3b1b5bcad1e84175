import random

import pytest

from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs
from crossdock_router.store.counters import Counters
from crossdock_router.store.redis import Redis
from crossdock_router.store.saved_counters import SavedCounters

KEY = keys.ledger("day", 1)


@pytest.fixture
async def redis(stack):
    client = Redis((await stack.redis()).url)
    yield client
    await client.close()


def replica(redis, tmp_path, name):
    return SavedCounters(redis, Blobs(str(tmp_path)), name, lambda: [KEY])


async def total(redis):
    return (await Counters(redis, "reader").read([KEY]))[0].get("n", [0])[0]


async def snapshot(redis):
    return {name: await redis.command("DUMP", name) for name in await redis.command("KEYS", "*")}


@pytest.mark.parametrize("seed", range(4))
async def test_nothing_is_lost_or_doubled_when_redis_is_emptied_or_goes_back(redis, tmp_path, seed):
    draw, added, earlier = random.Random(seed), 0, {}
    replicas = [replica(redis, tmp_path, name) for name in "abc"]
    for _ in range(120):
        counters, step = draw.choice(replicas), draw.random()
        if step < 0.6:
            counters.add(KEY, "n", [1], 3600)
            added += 1
            await counters.flush()
        elif step < 0.8:
            await counters.save(now_or_never=True)
        elif step < 0.9:
            earlier = await snapshot(redis)
        else:
            await redis.command("FLUSHALL")
            for name, value in draw.choice([earlier, {}]).items():
                await redis.command("RESTORE", name, 3_600_000, value)
    for counters in replicas * 2:
        counters.add(KEY, "n", [0], 3600)
        await counters.flush()
    assert await total(redis) == added


async def test_counts_that_only_redis_has_are_saved(redis, tmp_path):
    released = Counters(redis, "released")
    released.add(KEY, "n", [7], 3600)
    await released.flush()
    await replica(redis, tmp_path, "a").flush()
    await redis.command("FLUSHALL")
    await replica(redis, tmp_path, "b").flush()
    assert await total(redis) == 7
