"""Counts that outlive the loss of Redis: each hash is saved to the blob store now and then.

Beside a hash, Redis notes the last batch that it has from each replica, and a saved copy has those
marks too. A replica keeps its batches until a copy has them. So after a loss the copy goes back,
the replicas send what came after it, and nothing counts twice.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import msgspec
import structlog

from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs, Damaged
from crossdock_router.store.counters import LUA_ADD, Table, add_into, merge
from crossdock_router.store.locks import try_lock
from crossdock_router.store.redis import Redis, Script, pairs

log = structlog.get_logger()

SAVE_SECONDS = 10.0
_FIELDS_A_SECOND = 200
"""A large hash is saved less often, so that reading it does not hold up calls."""
_LOST = -1

# Returns the last batch that Redis has from the replica.
_ADD = Script(
    LUA_ADD
    + """
if redis.call('EXISTS', KEYS[3]) == 0 then return -1 end
local has = tonumber(redis.call('HGET', KEYS[2], ARGV[1]) or 0)
if has ~= tonumber(ARGV[2]) or has == tonumber(ARGV[3]) then return has end
add(KEYS[1], cjson.decode(ARGV[4]))
redis.call('HSET', KEYS[2], ARGV[1], ARGV[3])
redis.call('EXPIRE', KEYS[1], ARGV[5])
redis.call('EXPIRE', KEYS[2], ARGV[5])
return tonumber(ARGV[3])
"""
)
_READ = Script("""
return {redis.call('HGETALL', KEYS[1]), redis.call('HGETALL', KEYS[2]), redis.call('TTL', KEYS[1])}
""")
# Only if the copy has a batch that Redis lacks.
_RESTORE = Script("""
local copy, behind = cjson.decode(ARGV[1]), redis.call('EXISTS', KEYS[1]) == 0
for replica, batch in pairs(copy.marks) do
    behind = behind or tonumber(redis.call('HGET', KEYS[2], replica) or 0) < batch
end
if not behind then return end
redis.call('UNLINK', KEYS[1], KEYS[2])
for field, values in pairs(copy.fields) do redis.call('HSET', KEYS[1], field, values) end
for replica, batch in pairs(copy.marks) do redis.call('HSET', KEYS[2], replica, batch) end
redis.call('EXPIREAT', KEYS[1], copy.expires_at)
redis.call('EXPIREAT', KEYS[2], copy.expires_at)
""")


class _Copy(msgspec.Struct):
    format: int
    key: str
    expires_at: int
    marks: dict[str, int]
    fields: dict[str, str]


@dataclass
class _Hash:
    keep_seconds: int
    pending: Table = field(default_factory=dict)
    batches: dict[int, Table] = field(default_factory=dict)
    """Those that no copy is known to have."""
    sent: int = 0
    saved: int = 0
    save_at: float = 0.0

    @property
    def last(self) -> int:
        return next(reversed(self.batches), self.saved)

    def after(self, batch: int) -> Table:
        return merge(table for number, table in self.batches.items() if number > batch)


class SavedCounters:
    def __init__(
        self, redis: Redis, blobs: Blobs, replica: str, all_keys: Callable[[], Iterable[str]]
    ) -> None:
        """`all_keys` names every hash that may exist, for those that Redis alone has."""
        self._redis, self._blobs, self._replica, self._all_keys = redis, blobs, replica, all_keys
        self._hashes: dict[str, _Hash] = {}
        self._lock = asyncio.Lock()

    def add(self, key: str, name: str, values: Sequence[float], keep_seconds: int) -> None:
        counts = self._hashes.get(key) or self._hashes.setdefault(key, _Hash(keep_seconds))
        add_into(counts.pending, name, values)

    def unsent(self, key: str) -> Table:
        counts = self._hashes.get(key)
        return merge([counts.after(counts.sent), counts.pending]) if counts else {}

    def between_flushes(self) -> asyncio.Lock:
        """While this is held, a count is either in Redis or unsent, and stays so."""
        return self._lock

    async def flush(self) -> None:
        """After it, Redis has all that this replica knows of, whatever it had lost."""
        async with self._lock:
            if not await self._redis.command("EXISTS", keys.COUNTS_RESTORED):
                await self._restore_all()
            for key, counts in list(self._hashes.items()):
                await self._send(key, counts)
                if counts.pending:
                    counts.batches[counts.last + 1], counts.pending = counts.pending, {}
                    await self._send(key, counts)

    async def save(self, now_or_never: bool = False) -> None:
        for key, counts in list(self._hashes.items()):
            if not (counts.batches and (now_or_never or time.monotonic() >= counts.save_at)):
                continue
            async with try_lock(self._redis, f"save:{keys.counts_blob(key)}") as ours:
                if ours and (copy := await self._save(key)):
                    async with self._lock:
                        counts.saved = max(counts.saved, copy.marks.get(self._replica, 0))
                        counts.batches = {
                            n: t for n, t in counts.batches.items() if n > counts.saved
                        }
                    pause = max(SAVE_SECONDS, len(copy.fields) / _FIELDS_A_SECOND)
                    counts.save_at = time.monotonic() + pause

    async def delete_expired(self) -> None:
        kept = set(self._all_keys())
        self._hashes = {key: counts for key, counts in self._hashes.items() if key in kept}
        paths = set(map(keys.counts_blob, kept))
        for name, written in (await self._blobs.names(keys.COUNTS_BLOBS)).items():
            # A fresh one is of a period that another replica's clock has reached first.
            if (
                path := f"{keys.COUNTS_BLOBS}/{name}"
            ) not in paths and written < time.time() - 86400:
                await self._blobs.delete(path)

    async def _send(self, key: str, counts: _Hash) -> None:
        while counts.batches:
            table = msgspec.json.encode(counts.after(counts.sent))
            script_keys = [key, keys.marks_of(key), keys.COUNTS_RESTORED]
            numbers = counts.sent, counts.last
            has = await self._redis.run(
                _ADD, script_keys, self._replica, *numbers, table, counts.keep_seconds
            )
            if has == _LOST:
                await self._restore_all()
                continue
            if has < min(counts.sent, counts.saved):  # Redis has gone back in time
                await self._restore(keys.counts_blob(key))
                has = int(await self._redis.command("HGET", script_keys[1], self._replica) or 0)
            counts.sent = has
            if has == counts.last:
                return

    async def _save(self, key: str) -> _Copy | None:
        await self._restore(keys.counts_blob(key))  # never put less in the place of more
        fields, marks, seconds = await self._redis.run(_READ, [key, keys.marks_of(key)])
        if not fields:
            return None
        copy = _Copy(
            keys.FORMAT,
            key,
            int(time.time()) + seconds,
            {replica: int(batch) for replica, batch in pairs(marks).items()},
            {name: values.decode() for name, values in pairs(fields).items()},
        )
        await self._blobs.put(keys.counts_blob(key), msgspec.json.encode(copy))
        return copy

    async def _restore(self, path: str) -> None:
        try:
            copy = await self._blobs.get_record(path, _Copy)
        except Damaged as error:  # what Redis has must still be counted and saved
            log.error("blob_damaged", cause=str(error))
            return
        if copy:
            script_keys = [copy.key, keys.marks_of(copy.key)]
            await self._redis.run(_RESTORE, script_keys, msgspec.json.encode(copy))

    async def _restore_all(self) -> None:
        paths = {
            f"{keys.COUNTS_BLOBS}/{name}" for name in await self._blobs.names(keys.COUNTS_BLOBS)
        }
        for path in paths:
            await self._restore(path)
        unsaved = [key for key in self._all_keys() if keys.counts_blob(key) not in paths]
        exist = await self._redis.commands([("EXISTS", key) for key in unsaved])
        for key, exists in zip(unsaved, exist, strict=True):
            if exists:
                await self._save(key)
        await self._redis.command("SET", keys.COUNTS_RESTORED, 1)
