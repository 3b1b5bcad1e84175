"""The copy in Redis of recently used responses, which has a bounded size.

Room is made at the cost of the tenant that has the most, so no tenant can push out the others.
A Redis that has restarted or failed over may hold deleted text, so its copy is thrown away.
"""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

from crossdock_router.limits import Limits
from crossdock_router.store import keys
from crossdock_router.store.redis import Redis, Script, info_field

_SHARE_OF_REDIS = 4  # The cache takes at most a quarter of `maxmemory`.
_LARGE_READ_BYTES = 256 * 1024

_PRELUDE = f"""
local function entries(owner) return '{keys.RESPONSE_CACHE}:entries:' .. owner end
local function uses(owner) return '{keys.RESPONSE_CACHE}:uses:' .. owner end
local function weigh(owner, name, sign)
    local bytes = redis.call('HSTRLEN', entries(owner), name)
    if bytes == 0 then return end
    local change = string.format('%d', sign * (bytes + 320))  -- 320 is Redis's own overhead.
    redis.call('HINCRBY', key.state, 'bytes', change)
    if tonumber(redis.call('ZINCRBY', key.owners, change, owner)) <= 0 then
        redis.call('ZREM', key.owners, owner)
    end
end
local function drop(owner, name)
    redis.call('ZREM', uses(owner), name)
    weigh(owner, name, -1)
    redis.call('HDEL', entries(owner), name)
end
local function put(name, value, used_at)
    drop(arg.owner, name)
    redis.call('HSET', entries(arg.owner), name, value)
    redis.call('ZADD', uses(arg.owner), used_at, name)
    weigh(arg.owner, name, 1)
end
local function make_room()
    while tonumber(redis.call('HGET', key.state, 'bytes') or 0) > arg.max_bytes do
        local owner = redis.call('ZRANGE', key.owners, -1, -1)[1]
        local oldest = owner and redis.call('ZRANGE', uses(owner), 0, 0)[1]
        if not oldest then return redis.call('DEL', key.state) end  -- Redis has evicted a key.
        drop(owner, oldest)
    end
end
local process = string.match(redis.call('INFO', 'replication'), 'master_replid:(%x+)') or ''
if redis.call('HGET', key.state, 'process') ~= process then
    for _, owner in ipairs(redis.call('ZRANGE', key.owners, 0, -1)) do
        redis.call('UNLINK', entries(owner), uses(owner))
    end
    redis.call('DEL', key.owners, key.state, key.swept)
    redis.call('HSET', key.state, 'process', process, 'drops', 0)
end
"""
_ADD = Script(f"""{_PRELUDE}
if redis.call('HEXISTS', entries(arg.owner), arg.pending) == 1 then return true end
local held = (redis.call('HGET', key.stored_bytes, 'total') or 0)
    + (redis.call('HGET', key.response_bytes, arg.owner) or 0)
if held + arg.size > arg.max_stored_bytes then return false end
redis.call('HINCRBY', key.response_bytes, arg.owner, string.format('%d', arg.size))
for name, value in pairs(arg.entries) do put(name, value, now) end
put(arg.pending, 1, now + 3600)  -- The mark is the last entry to be evicted.
make_room()
return true
""")
_FILL = Script(f"""{_PRELUDE}
if redis.call('HGET', key.state, 'drops') == arg.drops then
    for name, value in pairs(arg.entries) do put(name, value, now) end
    make_room()
end
""")
_GET = Script(f"""{_PRELUDE}
local found = {{}}
for n, name in ipairs(arg.names) do
    found[n] = redis.call('HGET', entries(arg.owner), name)
    if found[n] and arg.is_use then redis.pcall('ZADD', uses(arg.owner), 'XX', now, name) end
end
return {{redis.call('HGET', key.state, 'drops'), found}}
""")
_DROP = Script(f"""{_PRELUDE}
for _, name in ipairs(arg.names) do drop(arg.owner, name) end
if arg.is_deleted then redis.call('HINCRBY', key.state, 'drops', 1) end
""")
_TRIM = Script(f"""{_PRELUDE}
for _, owner in ipairs(redis.call('ZRANGE', key.owners, 0, -1)) do
    local idle = redis.call('ZRANGEBYSCORE', uses(owner), 0, now - arg.idle, 'LIMIT', 0, 1000)
    for _, name in ipairs(idle) do drop(owner, name) end
end
make_room()
""")
_KEYS = {
    "state": keys.RESPONSE_CACHE,
    "owners": f"{keys.RESPONSE_CACHE}:owners",
    "swept": keys.RESPONSES_SWEPT,
    "response_bytes": keys.RESPONSE_BYTES,
}


def pending_mark(response_id: str) -> str:
    """Returns the name of the entry that says that a response is on its way to the blob store."""
    return f"pending.{response_id}"


class ResponseCache:
    """Named entries for each owner, which is a tenant's hashed name."""

    def __init__(self, redis: Redis, limits: Limits) -> None:
        self._redis, self._limits = redis, limits
        self._max_bytes = self._sending_bytes = 0
        self._large_read = asyncio.Lock()

    @property
    def is_up(self) -> bool:
        return self._redis.up

    async def add(
        self, tenant: str, response_id: str, entries: Mapping[str, bytes], size: int
    ) -> bool:
        """Counts and caches a new response. Returns False if the tenant may store no more."""
        return bool(
            await self._send(
                _ADD,
                _KEYS | {"stored_bytes": keys.stored_bytes(tenant)},
                entries,
                owner=keys.owner(tenant),
                pending=pending_mark(response_id),
                size=size,
                max_stored_bytes=self._limits.tenant_stored_bytes,
            )
        )

    async def fill(self, owner: str, entries: Mapping[str, bytes], drops: bytes) -> None:
        """Caches what `get` missed, unless a delete since then may have removed it."""
        await self._send(_FILL, _KEYS, entries, owner=owner, drops=drops)

    async def get(
        self, owner: str, names: Sequence[str], size: int = 0, is_use: bool = True
    ) -> tuple[bytes, list[bytes | None]]:
        """Returns the count of deletes for `fill`, and the entries, of about `size` bytes."""
        # A reply takes Redis's memory until it has been read, so large ones take turns.
        async with self._large_read if size > _LARGE_READ_BYTES else contextlib.nullcontext():
            drops, found = await self._redis.run(
                _GET, _KEYS, owner=owner, names=names, is_use=is_use
            )
        return drops, found

    async def is_pending(self, owner: str, response_id: str) -> bool:
        _, found = await self.get(owner, [pending_mark(response_id)], is_use=False)
        return any(found)

    async def drop(self, owner: str, names: Sequence[str], is_deleted: bool = True) -> None:
        await self._redis.run(_DROP, _KEYS, owner=owner, names=names, is_deleted=is_deleted)

    async def trim(self, idle_seconds: float) -> None:
        """Drops idle entries, since no blob leads to those of a replica that was killed."""
        await self._read_max_bytes()
        await self._redis.run(_TRIM, _KEYS, idle=idle_seconds, max_bytes=self._max_bytes)

    async def _read_max_bytes(self) -> None:
        text = info_field(await self._redis.command("INFO", "memory"), "maxmemory")
        share = int(text) // _SHARE_OF_REDIS if text.isdigit() else 0
        self._max_bytes = min(
            share or self._limits.response_cache_bytes, self._limits.response_cache_bytes
        )

    async def _send(
        self,
        script: Script,
        script_keys: Mapping[str, str],
        entries: Mapping[str, bytes],
        **arguments: object,
    ) -> object:
        """Leaves out entries that are too large, since a command takes Redis's memory too."""
        if not self._max_bytes:
            await self._read_max_bytes()
        sent, size = {}, 0
        for name, value in entries.items():
            if self._sending_bytes + size + len(value) <= self._max_bytes // 4:
                sent[name], size = value.decode(), size + len(value)
        self._sending_bytes += size
        try:
            return await self._redis.run(
                script, script_keys, entries=sent, max_bytes=self._max_bytes, **arguments
            )
        finally:
            self._sending_bytes -= size
