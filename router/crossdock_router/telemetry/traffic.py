"""The record of recent calls: bounded, with no prompt text and no secret."""

from collections import deque
from collections.abc import AsyncIterator, Callable

import msgspec

from crossdock_router.store import keys
from crossdock_router.store.redis import Redis, Script
from crossdock_router.telemetry.completion import Completion

_FAILURES_BYTES = 256 * 1024
_UNSENT_CALLS = 20_000
_CALLS_PER_CHUNK = 500

# A chunk can only be sent twice in a row, so comparing it with the head makes this idempotent.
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


class CallLog:
    """A list of recent calls in Redis, with a limit on its size."""

    def __init__(
        self, redis: Redis, key: str, max_bytes: int, catch_up: Callable[[], None]
    ) -> None:
        """`catch_up` adds the calls that have just ended."""
        self._catch_up = catch_up
        self._redis, self._key, self._max_bytes = redis, key, max_bytes
        self._unsent: deque[Completion] = deque(maxlen=_UNSENT_CALLS)
        self._decode = msgspec.msgpack.Decoder(list[Completion]).decode
        self.extend = self._unsent.extend

    async def flush(self) -> None:
        for _ in range(-len(self._unsent) // _CALLS_PER_CHUNK, 0):
            count = min(len(self._unsent), _CALLS_PER_CHUNK)
            if chunk := [self._unsent.popleft() for _ in range(count)]:
                script_keys = {"log": self._key, "size": f"{self._key}-bytes"}
                await self._redis.run(
                    _APPEND,
                    script_keys,
                    chunk=msgspec.msgpack.encode(chunk),
                    max_bytes=self._max_bytes,
                )

    async def read(self, prefix: str = "") -> AsyncIterator[list[Completion]]:
        """Newest first. Counted from the old end, where new chunks do not shift the positions."""
        self._catch_up()
        await self.flush()
        chunks = await self._redis.command("LLEN", self._key)
        seen: set[int] = set()
        for start in range(-chunks, 0, 16):
            for chunk in await self._redis.command("LRANGE", self._key, start, min(start + 15, -1)):
                if prefix.encode() in chunk and hash(chunk) not in seen:
                    seen.add(hash(chunk))
                    calls = reversed(self._decode(chunk))
                    yield [call for call in calls if call.request_id.startswith(prefix)]

    async def newest(self, count: int, prefix: str = "") -> list[Completion]:
        found: list[Completion] = []
        async for calls in self.read(prefix):
            found += calls
            if len(found) >= count:
                break
        return found[:count]


class Traffic(CallLog):
    """All recent calls. Failures also have a list of their own, so good calls cannot evict them."""

    def __init__(self, redis: Redis, max_bytes: int, catch_up: Callable[[], None]) -> None:
        super().__init__(redis, keys.CALLS, max_bytes, catch_up)
        self.failures = CallLog(redis, keys.FAILED_CALLS, _FAILURES_BYTES, catch_up)
