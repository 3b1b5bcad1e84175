import asyncio
import random
import time
from collections import Counter

import pytest

from crossdock_router.errors import StoreUnavailable
from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs
from crossdock_router.store.keys import DAY, HOUR
from crossdock_router.store.redis import Redis
from crossdock_router.store.totals import Totals

KEY = keys.month_usage(0)


@pytest.fixture
async def server(stack):
    return await stack.redis()


@pytest.fixture
async def redis(server):
    client = Redis(server.url)
    yield client
    await client.close()


@pytest.fixture
def blobs(stack):
    return Blobs(str(stack.blobs))


@pytest.fixture
def replica(redis, blobs):
    return lambda: Totals(redis, blobs, keys.new_id())


async def spend(totals, amount, now=None):
    totals.add(KEY, "n", [amount], now or time.time())
    await totals.save()
    await totals.publish(now or time.time(), at_once=True)


async def total(totals):
    return (await totals.read([KEY]))[0]["n"][0]


async def test_an_evicted_key_comes_back_and_its_blobs_are_not_overwritten(redis, replica):
    gone, live = replica(), replica()
    await spend(gone, 100)
    await spend(live, 10)
    assert await total(live) == 110
    await redis.command("DEL", KEY.redis)
    await spend(live, 1)
    assert await total(live) == await total(replica()) == 111
    await redis.command("FLUSHALL")
    assert await total(replica()) == 111


async def test_a_redis_that_restarts_from_an_old_snapshot_catches_up(server, redis, replica):
    gone = replica()
    await spend(gone, 1)
    assert await total(replica()) == 1
    await redis.command("SAVE")
    await spend(gone, 2)
    server.kill()
    await server.start()
    assert await total(replica()) == 3


async def test_no_two_replicas_write_the_same_blob(blobs, replica):
    writes, put = Counter(), blobs.put
    blobs.put = lambda path, data: writes.update([path]) or put(path, data)
    replicas = [replica() for _ in range(30)]
    await asyncio.gather(*(spend(each, 1) for each in replicas))
    await asyncio.gather(*(each.save() for each in replicas))
    assert list(writes.values()) == [1] * 30
    assert await total(replica()) == 30


async def test_memory_stays_bounded_while_redis_is_away(server, replica):
    totals, start, held = replica(), time.time() // HOUR * HOUR, []
    server.kill()
    for now in range(int(start), int(start) + 3000, 2):
        totals.add(keys.timeline(now), "calls", [1], now)
        totals.add(KEY, "n", [1], now)
        if now % 1000 == start % 1000:
            with pytest.raises(StoreUnavailable):
                await totals.publish(now)
            held.append(len(totals._each_own()))
    assert held[1] == held[2] < 500
    await server.start()
    await totals.publish(now)
    assert await total(replica()) == 1500


async def test_records_stay_few_as_replicas_come_and_go(stack, redis, replica):
    now, staying = time.time(), replica()
    for hours_ago in range(40, -1, -1):
        await spend(replica(), 1, now - hours_ago * HOUR)
        await spend(staying, 1, now - hours_ago * HOUR)
    for later in (0, 600):
        await staying.compact(now + later)
        assert await total(staying) == await total(replica()) == 82
    assert len(list((stack.blobs / KEY.folder).iterdir())) == 7
    assert await redis.command("HLEN", KEY.redis) <= 8
    assert len(staying._each_own()) == 2
    await redis.command("FLUSHALL")
    assert await total(replica()) == 82
    await staying.compact(now + 36 * DAY)
    assert not (stack.blobs / KEY.folder).exists()


@pytest.mark.parametrize("seed", range(3))
async def test_nothing_is_lost_or_doubled_through_any_order_of_faults(redis, replica, seed):
    draw, added, now = random.Random(seed), 0, time.time()
    replicas = [replica() for _ in range(3)]
    for _ in range(120):
        totals, step = draw.choice(replicas), draw.random()
        if step < 0.5:
            totals.add(KEY, "n", [1], now)
            added += 1
            await totals.publish(now, at_once=True)
        elif step < 0.6:
            await totals.save()
            replicas[replicas.index(totals)] = replica()
            await totals.publish(now, at_once=True)
        elif step < 0.75:
            for each in replicas:
                await spend(each, 0, now)
            now += HOUR
            await totals.compact(now)
        elif step < 0.9:
            assert (await totals.read([KEY]))[0].get("n", [0])[0] <= added
        else:
            await redis.command("FLUSHALL")
    for totals in replicas:
        await spend(totals, 0, now)
    assert await total(replica()) == added
