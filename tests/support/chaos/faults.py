"""The faults. Each one breaks something, waits, and mends it."""

import asyncio
import contextlib
import resource
import signal
import time

import aiohttp
import psutil

from crossdock_router.timings import Timings
from support.chaos.engine import WAYS
from support.waiting import until

POOL_TIMEOUT_SECONDS = 2


@contextlib.contextmanager
def frozen(*processes):
    for process in processes:
        process.send(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            process.send(signal.SIGCONT)


@contextlib.contextmanager
def unable_to_write(*processes):
    """Every write to a file fails, the log included. Unlike a small disk, this needs no root."""

    def limit(soft):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                target = psutil.Process(process.process.pid)
                target.rlimit(resource.RLIMIT_FSIZE, (soft, resource.RLIM_INFINITY))

    limit(0)
    try:
        yield
    finally:
        limit(resource.RLIM_INFINITY)


class Faults:
    def __init__(self, fronts, engines, redis, session, chance):
        self._fronts, self._engines, self._redis, self._chance = fronts, engines, redis, chance
        self._session, self._disturbed = session, set()

    def by_target(self):
        """The faults of one list take turns, with a rest of up to so many seconds before each.

        The lists run side by side.
        """
        routers = [self.kill_router, self.restart_router, self.freeze_router, self.fill_disk]
        one_engine = [self._wrong_answers(way, whole_pool=False) for way in WAYS]
        return [
            (routers, 3),
            ([self.freeze_router_past_its_leases, self.kill_router, self.fill_shared_disk], 3),
            ([self.kill_engine, self.freeze_engine], 3),
            ([self.wipe_redis, self.fail_over, self.roll_redis_back, self.freeze_redis], 3),
            (one_engine, 0.6),
            (one_engine, 0.6),
            ([self._wrong_answers(way, whole_pool=True) for way in WAYS], 8),
        ]

    async def kill_router(self):
        with self._one_router() as front:
            front.process.kill()
            await self._pause(0, 2)
            await front.start()

    async def restart_router(self):
        with self._one_router() as front:
            assert await front.process.stop(signal.SIGTERM) == 0, front.process.log.read_text()
            await front.start()

    async def freeze_router(self):
        with self._one_router() as front, frozen(front.process):
            await self._pause(1, 6)

    async def freeze_router_past_its_leases(self):
        with self._one_router() as front, frozen(front.process):
            await self._pause(Timings.lease + 1, Timings.lease + 4)

    async def fill_disk(self):
        with self._one_router() as front, unable_to_write(front.process):
            await self._pause(1, 5)

    async def fill_shared_disk(self):
        with unable_to_write(*(front.process for front in self._fronts)):
            await self._pause(1, 4)

    async def kill_engine(self):
        engine = self._chance.choice(self._engines)
        engine.kill()
        await self._pause(0, 3)
        engine.spawn()
        await engine.listening(engine.port)

    async def freeze_engine(self):
        with frozen(self._chance.choice(self._engines)):
            await self._pause(1, 8)

    async def wipe_redis(self):
        async def wiped():
            return await self._redis.ask(await self._redis.master(), "FLUSHALL")

        await until(wiped, 120)

    async def roll_redis_back(self):
        """The master restarts from a snapshot, so it forgets writes that it acknowledged."""
        master = await self._redis.master()
        await self._redis.ask(master, "SAVE")
        await self._pause(0.5, 3)
        master.kill()
        await self._redis.restart(master)

    async def freeze_redis(self):
        """A long freeze leads to a failover, and for a while after it there are two masters."""
        with frozen(await self._redis.master()):
            await self._pause(1, 6)

    async def fail_over(self):
        """The master dies while its replica is behind."""
        await self._redis.ready_to_fail_over()
        master = await self._redis.master()
        with frozen(self._redis.other(master)):
            await self._redis.ask(master, "CLIENT", "KILL", "TYPE", "replica")
            await self._pause(0.3, 1)
            master.kill()
        await self._redis.replaced(master)
        await self._redis.restart(master)

    def _wrong_answers(self, way, whole_pool):
        async def order(engine, end):
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):  # it is dead or frozen
                async with asyncio.timeout(0.5):
                    await self._session.post(f"{engine.url}/break", json={"way": way, "until": end})

        async def fault():
            seconds = self._chance.uniform(0.2, 2) + POOL_TIMEOUT_SECONDS * (way == "stall")
            engines = self._engines if whole_pool else [self._chance.choice(self._engines)]
            orders = (order(engine, time.time() + seconds) for engine in engines)
            await asyncio.gather(asyncio.sleep(seconds), *orders)

        fault.__name__ = f"{way} from {'the pool' if whole_pool else 'one engine'}"
        return fault

    @contextlib.contextmanager
    def _one_router(self):
        front = self._chance.choice([f for f in self._fronts if f not in self._disturbed])
        self._disturbed.add(front)
        try:
            yield front
        finally:
            self._disturbed.remove(front)

    async def _pause(self, least, most):
        await asyncio.sleep(self._chance.uniform(least, most))
