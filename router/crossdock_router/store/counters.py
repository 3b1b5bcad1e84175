"""Counts that are added locally and reach Redis in the background, each exactly once."""

import asyncio
from collections.abc import Iterable, Sequence

import msgspec

from crossdock_router.store import keys
from crossdock_router.store.redis import Redis, Script, pairs

Table = dict[str, list[float]]

LUA_ADD = """
local function add(key, table)
    for field, values in pairs(table) do
        local sums = cjson.decode(redis.call('HGET', key, field) or '[]')
        for j, value in ipairs(values) do sums[j] = (sums[j] or 0) + value end
        redis.call('HSET', key, field, cjson.encode(sums))
    end
end
"""

_ADD = Script(
    LUA_ADD
    + """
if tonumber(redis.call('GET', KEYS[1]) or 0) >= tonumber(ARGV[1]) then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'EX', 86400)
for i, table in ipairs(cjson.decode(ARGV[2])) do
    add(KEYS[i + 1], table[2])
    redis.call('EXPIRE', KEYS[i + 1], table[1])
end
return 1
"""
)


def add_into(table: Table, field: str, values: Sequence[float]) -> None:
    sums = table.setdefault(field, [])
    sums.extend([0] * (len(values) - len(sums)))
    for position, value in enumerate(values):
        sums[position] += value


def merge(tables: Iterable[Table]) -> Table:
    merged: Table = {}
    for table in tables:
        for field, values in table.items():
            add_into(merged, field, values)
    return merged


class Counters:
    """Each key is a hash whose fields hold lists of sums."""

    def __init__(self, redis: Redis, replica: str) -> None:
        self._redis = redis
        self._replica = replica
        self._pending: dict[str, tuple[int, Table]] = {}
        self._sending: dict[str, tuple[int, Table]] = {}
        self._batch = 0
        self._lock = asyncio.Lock()

    def add(self, key: str, field: str, values: Sequence[float], keep_seconds: int) -> None:
        add_into(self._pending.setdefault(key, (keep_seconds, {}))[1], field, values)

    def unsent(self, key: str) -> Table:
        return merge(batch[key][1] for batch in (self._sending, self._pending) if key in batch)

    def between_flushes(self) -> asyncio.Lock:
        """While this is held, a count is either in Redis or unsent, and stays so."""
        return self._lock

    async def flush(self) -> None:
        async with self._lock:
            # A batch whose reply was lost goes again under its old number, before any other.
            if self._sending:
                await self._send()
            if self._pending:
                self._sending, self._pending = self._pending, {}
                self._batch += 1
                await self._send()

    async def read(self, wanted: Sequence[str]) -> list[Table]:
        replies = await self._redis.commands([("HGETALL", key) for key in wanted])
        return [
            {field: msgspec.json.decode(value) for field, value in pairs(reply).items()}
            for reply in replies
        ]

    async def _send(self) -> None:
        tables = msgspec.json.encode(list(self._sending.values()))
        script_keys = [keys.flushed(self._replica), *self._sending]
        await self._redis.run(_ADD, script_keys, self._batch, tables)
        self._sending = {}
