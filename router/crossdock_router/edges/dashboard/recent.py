"""Shares a result between open pages, so that many cost Redis the same as one."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from crossdock_router.errors import StoreUnavailable

Json = dict[str, Any]

_TIMEOUT_SECONDS = 2.0
_RETRY_SECONDS = 1.0
_MAX_ENTRIES = 64


class Recent:
    """A short-lived cache of reads, which concurrent readers share."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._reads: dict[Hashable, tuple[float, asyncio.Task[Json]]] = {}

    async def get(self, key: Hashable, read: Callable[[], Awaitable[Json]]) -> Json:
        """If the store fails or is slow, the result has only `problem`, which says so."""
        at, task = self._reads.get(key, (0.0, None))
        if task is None or self._is_stale(task, time.monotonic() - at):
            if len(self._reads) >= _MAX_ENTRIES:
                del self._reads[next(iter(self._reads))]
            task = asyncio.create_task(_or_why_not(read))
            self._reads[key] = time.monotonic(), task
        done, _ = await asyncio.wait([task], timeout=_TIMEOUT_SECONDS)
        return task.result() if done else {"problem": "Redis is slow to answer."}

    def _is_stale(self, task: asyncio.Task[Json], age_seconds: float) -> bool:
        if not task.done():
            return False
        # A failure is kept only briefly, so that all cards come back together when Redis does.
        has_failed = task.cancelled() or task.exception() is not None or "problem" in task.result()
        return age_seconds > (_RETRY_SECONDS if has_failed else self._seconds)


async def _or_why_not(read: Callable[[], Awaitable[Json]]) -> Json:
    try:
        return await read()
    except StoreUnavailable as error:
        return {"problem": str(error)}
