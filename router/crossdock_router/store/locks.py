"""Locks that stop replicas from duplicating work. Correctness never depends on them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from crossdock_router.errors import StoreUnavailable
from crossdock_router.store import keys
from crossdock_router.store.redis import Redis, Script

_TTL_SECONDS = 8
_LOCK = Script("return redis.call('SET', key.lock, 1, 'NX', 'EX', arg.seconds)")
_UNLOCK = Script("redis.call('DEL', key.lock)")


@contextlib.asynccontextmanager
async def try_lock(redis: Redis, name: str) -> AsyncIterator[bool]:
    """Yields whether this replica got the lock."""
    key = keys.lock(name)
    if not await redis.run(_LOCK, {"lock": key}, seconds=_TTL_SECONDS):
        yield False
        return

    async def renew() -> None:
        while True:
            await asyncio.sleep(_TTL_SECONDS / 4)
            with contextlib.suppress(StoreUnavailable):
                await redis.command("EXPIRE", key, _TTL_SECONDS)

    renewal = asyncio.create_task(renew())
    try:
        yield True
    finally:
        renewal.cancel()
        if redis.up:
            with contextlib.suppress(StoreUnavailable):
                await redis.run(_UNLOCK, {"lock": key})
