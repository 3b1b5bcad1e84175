"""The record of recent calls: bounded, with no prompt text and no secret."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable

import msgspec

from crossdock_router.errors import StoreUnavailable
from crossdock_router.store import keys
from crossdock_router.store.redis import Redis, Script
from crossdock_router.telemetry.completion import Completion

_FAILURES_BYTES = 256 * 1024
_UNSENT_CALLS = 20_000
_CALLS_PER_CHUNK = 500
_FAILURES_PER_CHUNK = 50  # a list is trimmed by whole chunks, and these lists are short

# Comparing a chunk with the head drops most repeats of a write. Readers skip the others.
_APPEND = Script("""
if redis.call('LINDEX', key.log, 0) == arg.chunk then return end
redis.call('LPUSH', key.log, arg.chunk)
local size = redis.call('INCRBY', key.size, #arg.chunk)
while size > arg.max_bytes do
    local oldest = redis.call('RPOP', key.log)
    if not oldest then redis.call('DEL', key.size) return end
    size = redis.call('DECRBY', key.size, #oldest)
end
""")
_BEGIN = Script("""
if redis.call('EXISTS', key.began) == 0 then
    redis.call('SET', key.began, string.format('%.6f', now))
end
return redis.call('GET', key.began)
""")


class CallLog:
    """A list of recent calls in Redis, with a limit on its size."""

    def __init__(self, redis: Redis, key: str, max_bytes: int, calls_per_chunk: int) -> None:
        self._redis, self._key = redis, key
        self._max_bytes, self._calls_per_chunk = max_bytes, calls_per_chunk
        self._unsent: deque[Completion] = deque(maxlen=_UNSENT_CALLS)
        self._chunk = b""
        """The calls that are being written. They stay here until Redis has them."""
        self._flushing = asyncio.Lock()
        self._decode = msgspec.msgpack.Decoder(list[Completion]).decode
        self.extend = self._unsent.extend

    async def flush(self) -> None:
        async with self._flushing:
            await self._write_chunk()
            for _ in range(0, len(self._unsent), self._calls_per_chunk):
                count = min(len(self._unsent), self._calls_per_chunk)
                self._chunk = msgspec.msgpack.encode([self._unsent.popleft() for _ in range(count)])
                await self._write_chunk()

    async def _write_chunk(self) -> None:
        if self._chunk:
            names = {"log": self._key, "size": f"{self._key}-bytes"}
            await self._redis.run(_APPEND, names, chunk=self._chunk, max_bytes=self._max_bytes)
            self._chunk = b""

    async def read(self, prefix: str) -> AsyncIterator[list[Completion]]:
        """Newest first. Counted from the old end, where new chunks do not shift the positions."""
        chunks = await self._redis.command("LLEN", self._key)
        seen: set[int] = set()
        for start in range(-chunks, 0, 16):
            for chunk in await self._redis.command("LRANGE", self._key, start, min(start + 15, -1)):
                if prefix.encode() in chunk and hash(chunk) not in seen:
                    seen.add(hash(chunk))
                    calls = reversed(self._decode(chunk))
                    yield [call for call in calls if call.request_id.startswith(prefix)]


class Traffic:
    """Three lists of recent calls, so that a flood of one kind cannot evict the failures.

    "all" has every call. "failed" has the calls that the fleet failed, or whose caller gave up
    waiting. "rejected" has the errors that callers caused, such as bad requests.
    """

    def __init__(self, redis: Redis, max_bytes: int, catch_up: Callable[[], None]) -> None:
        """`catch_up` adds the calls that have just ended."""
        self._redis, self._catch_up = redis, catch_up
        self.lists = {
            "all": CallLog(redis, keys.CALLS, max_bytes, _CALLS_PER_CHUNK),
            "failed": CallLog(redis, keys.FAILED_CALLS, _FAILURES_BYTES, _FAILURES_PER_CHUNK),
            "rejected": CallLog(redis, keys.REJECTED_CALLS, _FAILURES_BYTES, _FAILURES_PER_CHUNK),
        }

    async def began(self) -> float:
        """Returns when this Redis began to keep the record. That changes if Redis loses it."""
        return float(await self._redis.run(_BEGIN, {"began": keys.RECORD_BEGAN}))

    async def flush(self) -> None:
        self._catch_up()
        for log in self.lists.values():
            await log.flush()

    async def read(self, name: str = "all", prefix: str = "") -> AsyncIterator[list[Completion]]:
        """Yields pages of a list, newest first. A search of "all" by id covers every list."""
        with contextlib.suppress(StoreUnavailable):  # a Redis that is full can still be read
            await self.flush()
        if not (prefix and name == "all"):
            async for calls in self.lists[name].read(prefix):
                yield calls
            return
        seen: set[tuple[str, float]] = set()
        for log in self.lists.values():
            async for calls in log.read(prefix):
                yield [call for call in calls if (call.request_id, call.at) not in seen]
                seen.update((call.request_id, call.at) for call in calls)

    async def newest(self, count: int, name: str = "all") -> list[Completion]:
        found: list[Completion] = []
        async for calls in self.read(name):
            found += calls
            if len(found) >= count:
                break
        return found[:count]
