"""Sums across replicas: the ledger, tenants' usage and the dashboard's timeline.

A replica adds to a record of its own, and writes that whole record to a Redis hash. Readers add
up the records in the hash. A write can be repeated or lost without counting anything twice.

Long-lived totals also go to the blob store, one blob for each record, so no two replicas write
the same object. A record is named `HOUR-REPLICA`, and a replica starts a new one every hour.
`compact` sums old records into one named `HOUR`, which stands for all records up to that hour.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import msgspec

from crossdock_router.background import for_each
from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs, skipping_damaged
from crossdock_router.store.keys import HOUR, TotalsKey
from crossdock_router.store.locks import try_lock
from crossdock_router.store.redis import Redis, Script, info_field, pairs

Table = dict[str, Sequence[float]]
"""Rows of sums, by name. Rows that share a name have the same length."""

SAVE_SECONDS = 10.0
COMPACT_SECONDS = 600.0
_OPEN_HOURS = 3
"""How long a record stays apart. A replica that can reach neither store for longer loses counts."""
_ROWS_PER_SECOND = 2000
"""A larger record is published less often, so that encoding it does not delay calls."""
_BLOBS_AT_ONCE = 16
_RESTORED_ON = "restored-on"
"""The hash field that names the Redis process into which the blobs were loaded."""

_PUBLISH = Script("""
local function version(json) return json and tonumber(string.match(json, '^%[(%d+)')) or -1 end
for name, record in pairs(arg.records) do
    if version(record) > version(redis.call('HGET', key.totals, name)) then
        redis.call('HSET', key.totals, name, record)
    end
end
if arg.restored_on then redis.call('HSET', key.totals, 'restored-on', arg.restored_on) end
redis.call('EXPIRE', key.totals, arg.seconds)
""")


class Record(msgspec.Struct, array_like=True):
    """One writer's cumulative sums. Of two copies, the one with the higher version is complete."""

    version: int
    table: Table


_decode = msgspec.json.Decoder(Record).decode


@dataclass
class _OwnRecord:
    expires_at: float
    record: Record = field(default_factory=lambda: Record(0, {}))
    published_version: int = 0
    saved_version: int = 0
    publish_at: float = 0.0


def _add_row(table: Table, name: str, row: Sequence[float]) -> None:
    sums = table.get(name)
    table[name] = tuple(row) if sums is None else [a + b for a, b in zip(sums, row, strict=True)]


def merge(tables: Iterable[Table]) -> Table:
    merged: Table = {}
    for table in tables:
        for name, row in table.items():
            _add_row(merged, name, row)
    return merged


def _records(fields: dict[str, bytes]) -> dict[str, Record]:
    return {name: _decode(data) for name, data in fields.items() if name != _RESTORED_ON}


def _hour(name: str) -> int:
    return int(name.partition("-")[0])


def _counted(names: Iterable[str]) -> list[str]:
    """Returns the records to add up: the latest compacted one, and all that came after it."""
    names = list(names)
    latest = max((int(name) for name in names if "-" not in name), default=-1)
    return [name for name in names if _hour(name) > latest or name == str(latest)]


class Totals:
    """This replica's records, and the reader of every replica's."""

    def __init__(self, redis: Redis, blobs: Blobs, replica: str) -> None:
        self._redis, self._blobs, self._replica = redis, blobs, replica
        self._own: dict[TotalsKey, dict[str, _OwnRecord]] = {}

    def add(self, key: TotalsKey, name: str, row: Sequence[float], now: float) -> None:
        records, own_name = self._own.setdefault(key, {}), f"{int(now // HOUR)}-{self._replica}"
        own = records.get(own_name) or records.setdefault(own_name, _OwnRecord(now))
        own.expires_at = now + key.keep_seconds
        own.record.version += 1
        _add_row(own.record.table, name, row)

    async def read(self, wanted: Sequence[TotalsKey]) -> list[Table]:
        """Returns each key's sums over all replicas, with what this one has yet to publish."""
        return list(map(self.with_own, wanted, await self.stored(wanted)))

    def with_own(self, key: TotalsKey, stored: dict[str, Record]) -> Table:
        """Returns the sum of the stored records, with this replica's own brought up to date."""
        records = stored | {name: own.record for name, own in self._own.get(key, {}).items()}
        return merge(records[name].table for name in _counted(records))

    async def stored(self, wanted: Sequence[TotalsKey]) -> list[dict[str, Record]]:
        """Returns each key's records by name."""
        reads = [("HGETALL", key.redis) for key in wanted]
        info, *replies = await self._redis.commands([("INFO", "replication"), *reads])
        hashes = dict(zip(wanted, map(pairs, replies), strict=True))
        restored = await self._restore_lost(
            {k: h.get(_RESTORED_ON) for k, h in hashes.items()}, info
        )
        return [restored.get(key) or _records(hashes[key]) for key in wanted]

    async def restore(self, wanted: Sequence[TotalsKey]) -> None:
        """Prepares many keys for `read`, with one listing of the blob store at most."""
        reads = [("HGET", key.redis, _RESTORED_ON) for key in wanted]
        info, *marks = await self._redis.commands([("INFO", "replication"), *reads])
        await self._restore_lost(dict(zip(wanted, marks, strict=True)), info)

    async def publish(self, now: float, at_once: bool = False) -> None:
        """Writes the records that have changed to Redis."""
        self._forget_finished(now)
        due = [
            (key, name, own)
            for key, name, own in self._each_own()
            if own.published_version < own.record.version and (at_once or now >= own.publish_at)
        ]

        async def send(entry: tuple[TotalsKey, str, _OwnRecord]) -> None:
            key, name, own = entry
            version = own.record.version
            await self._publish(key, {name: own.record})
            own.published_version = version
            own.publish_at = now + len(own.record.table) // _ROWS_PER_SECOND

        await for_each(due, send, len(due))

    def publish_again(self) -> None:
        """Makes the next `publish` write every record, for a Redis that has lost them."""
        for _, _, own in self._each_own():
            own.published_version = 0

    async def save(self) -> None:
        """Writes the long-lived records that have changed to the blob store."""
        for key, name, own in self._each_own():
            if key.is_durable and own.saved_version < (version := own.record.version):
                await self._blobs.put(key.blob(name), msgspec.json.encode(own.record))
                # Redis may have been restored from the older blob, so publish the record again.
                own.saved_version, own.published_version = version, 0

    async def put(self, key: TotalsKey, name: str, record: Record) -> None:
        """Writes a record that is not this replica's own to both stores."""
        if key.is_durable:
            await self._blobs.put(key.blob(name), msgspec.json.encode(record))
        await self._publish(key, {name: record})

    async def compact(self, now: float) -> None:
        """Sums old records into one for each key, and deletes the blobs of expired keys."""
        async with try_lock(self._redis, "totals") as ours:
            for key, written_at in (await self._list_blobs() if ours else {}).items():
                if max(written_at.values()) + key.keep_seconds < now:
                    await self._blobs.delete_folder(key.folder)
                else:
                    await self._compact(key, written_at, now)

    async def _compact(self, key: TotalsKey, written_at: dict[str, float], now: float) -> None:
        counted = _counted(written_at)
        old = [name for name in counted if _hour(name) <= now // HOUR - _OPEN_HOURS]
        if len(counted) < len(written_at):
            # Replaced blobs stay for a while, since a reader may have listed them already.
            if written_at[min(counted, key=_hour)] + COMPACT_SECONDS / 2 < now:
                for name in written_at.keys() - counted:
                    await self._blobs.delete(key.blob(name))
        elif len(old) > 1:
            records, last = await self._restore(key, written_at), max(map(_hour, old))
            summed = [name for name in records if _hour(name) <= last]
            total = Record(0, merge(records[name].table for name in _counted(summed)))
            total = await self._blobs.settle(key.blob(str(last)), total)
            await self._publish(key, {str(last): total})
            await self._redis.command("HDEL", key.redis, *set(summed) - {str(last)})

    async def _restore_lost(
        self, marks: dict[TotalsKey, bytes | None], info: bytes
    ) -> dict[TotalsKey, dict[str, Record]]:
        """Restores the keys that Redis has evicted, or that it took over from another process."""
        process, restored = info_field(info, "master_replid"), {}
        if lost := [k for k, mark in marks.items() if k.is_durable and mark != process.encode()]:
            listed = await self._list_blobs()

            async def restore(key: TotalsKey) -> None:
                restored[key] = await self._restore(key, listed.get(key, {}), process)

            await for_each(lost, restore, _BLOBS_AT_ONCE)
        return restored

    async def _restore(
        self, key: TotalsKey, names: Iterable[str], process: str | None = None
    ) -> dict[str, Record]:
        """Loads a key's blobs into Redis. Returns the later copy of each record."""
        records = {}

        async def load(name: str) -> None:
            if record := await self._blobs.get_record(key.blob(name), Record):
                records[name] = record

        await for_each(_counted(names), skipping_damaged(load), _BLOBS_AT_ONCE)
        await self._publish(key, records, process)
        return records | _records(pairs(await self._redis.command("HGETALL", key.redis)))

    async def _publish(
        self, key: TotalsKey, records: dict[str, Record], restored_on: str | None = None
    ) -> None:
        await self._redis.run(
            _PUBLISH,
            {"totals": key.redis},
            records={name: msgspec.json.encode(each).decode() for name, each in records.items()},
            restored_on=restored_on,
            seconds=key.keep_seconds,
        )

    async def _list_blobs(self) -> dict[TotalsKey, dict[str, float]]:
        """Returns the time at which each record was saved, by key and record name."""
        found: dict[TotalsKey, dict[str, float]] = defaultdict(dict)
        for path, written_at in (await self._blobs.names(keys.TOTALS_BLOBS)).items():
            if parsed := keys.parse_totals_blob(path):
                found[parsed[0]][parsed[1]] = written_at
        return found

    def _each_own(self) -> list[tuple[TotalsKey, str, _OwnRecord]]:
        return [(key, *item) for key, records in self._own.items() for item in records.items()]

    def _forget_finished(self, now: float) -> None:
        """Drops expired records, and those of past hours that both stores have."""
        for key, name, own in self._each_own():
            is_stored = own.published_version == own.saved_version == own.record.version
            if own.expires_at < now or (is_stored and _hour(name) < now // HOUR - 1):
                del self._own[key][name]
                if not self._own[key]:
                    del self._own[key]
