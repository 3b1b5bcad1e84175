"""Lets one replica at a time do a chore. Chores are safe to repeat; this only saves the work."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from crossdock_router.errors import StoreUnavailable
from crossdock_router.store import keys
from crossdock_router.store.redis import Redis

_LIFE_SECONDS = 8


@contextlib.asynccontextmanager
async def try_lock(redis: Redis, chore: str) -> AsyncIterator[bool]:
    """Gives False if another replica is at it."""
    key = keys.lock(chore)
    if not await redis.command("SET", key, 1, "NX", "EX", _LIFE_SECONDS):
        yield False
        return

    async def keep() -> None:
        while True:
            await asyncio.sleep(_LIFE_SECONDS / 4)
            with contextlib.suppress(StoreUnavailable):
                await redis.command("EXPIRE", key, _LIFE_SECONDS)

    keeper = asyncio.create_task(keep())
    try:
        yield True
    finally:
        keeper.cancel()
        if redis.up:
            with contextlib.suppress(StoreUnavailable):
                await redis.command("DEL", key)
