"""Stored responses in the blob store: writes them, and removes text that no response needs.

A writer and a remover need no lock, because of the order of their steps. A writer stores its pin
and parts, and only then checks that its parent's record is still there. A remover deletes a record,
then its pin, and then only the parts that two listings in a row show to be unneeded.
"""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import msgspec

from crossdock_router.background import for_each
from crossdock_router.calls.responses.cache import ResponseCache, pending_mark
from crossdock_router.calls.responses.records import Listing, Pin, Record, Turn
from crossdock_router.errors import StoreUnavailable
from crossdock_router.store import clock, keys
from crossdock_router.store.blobs import Blobs, Damaged
from crossdock_router.store.locks import try_lock
from crossdock_router.store.pairing import Pairing
from crossdock_router.store.redis import Redis

_AT_ONCE = 16
_MAX_SWEEP_INTERVAL = 600
_SECONDS_PER_BLOB = 0.001  # With very many responses, sweeps grow further apart.
_TOMBSTONE = b"deleted"


def read_record(data: bytes | None) -> Record | None:
    try:
        return msgspec.json.decode(data, type=Record) if data and data != _TOMBSTONE else None
    except msgspec.DecodeError as error:
        raise Damaged(f"The record of a stored response is damaged: {error}.") from None


@dataclass(eq=False)
class ResponseArchive:
    """The blobs of stored responses. An owner is a tenant's hashed name."""

    _redis: Redis
    _blobs: Blobs
    _pairing: Pairing
    _cache: ResponseCache

    async def record(self, owner: str, response_id: str) -> Record | None:
        return read_record(await self._blobs.get(keys.response_record(owner, response_id)))

    async def part(self, owner: str, conversation: str, name: str) -> bytes | None:
        return await self._blobs.get(f"{keys.conversation(owner, conversation)}/{name}")

    async def write_parts(self, owner: str, turn: Turn) -> None:
        folder = keys.conversation(owner, turn.record.conversation)
        await self._put_pin(owner, turn.record, turn.record.pin)
        for name, content in turn.parts.items():
            await self._blobs.put(f"{folder}/{name}", content)

    async def commit(self, owner: str, record: Record) -> Record | None:
        """Returns the record that is stored, which is None if a delete has come first."""
        path = keys.response_record(owner, record.id)
        earlier = await self._blobs.create(path, msgspec.json.encode(record))
        return record if earlier is None else read_record(earlier)

    async def abandon(self, owner: str, turn: Turn) -> None:
        """Removes a turn whose record was not the one to be stored."""
        await self._unpin(owner, turn.record.conversation, [turn.record.pin])
        await self._cache.drop(owner, [turn.record.id, *turn.parts])

    async def delete(self, owner: str, record: Record) -> None:
        path = keys.response_record(owner, record.id)
        stored = await self.record(owner, record.id)
        if stored is None:
            # A replica has yet to write it. A tombstone stops that, and expires by its own pin.
            await self._put_pin(owner, record, record.pin._replace(size=0, needs=()))
            stored = read_record(await self._blobs.create(path, _TOMBSTONE))
        if stored:
            # An expired pin makes the next sweep finish the work, should this replica fail.
            await self._put_pin(owner, stored, expired := Pin(stored.id, 0, 0, ()))
            await self._remove(owner, stored.conversation, [stored.pin, expired])
        names = [record.id, pending_mark(record.id), record.input_digest]
        if stored != record:  # Its writer may have been killed at any step.
            await self._unpin(owner, record.conversation, [record.pin])
            pieces = (*record.inputs, record.settings, record.body)
            names += [name for name in pieces if isinstance(name, str)]
        await self._cache.drop(owner, names)

    async def sweep(self, keep_seconds: float) -> None:
        """Removes expired responses and recounts each tenant's bytes, if that is due."""
        await self._cache.trim(keep_seconds)
        swept_at, blobs = map(
            float, (await self._redis.command("GET", keys.RESPONSES_SWEPT) or b"0 0").split()
        )
        interval = max(min(keep_seconds / 4, _MAX_SWEEP_INTERVAL), blobs * _SECONDS_PER_BLOB)
        if abs((started := clock.now()) - swept_at) < interval:
            return
        await self._pairing.check()
        async with try_lock(self._redis, "responses") as ours:
            if ours:
                # If Redis is emptied meanwhile, this goes too, and the count is made again.
                await self._redis.command("SET", keys.RESPONSES_SWEPT, "0 0")
                blobs = await self._sweep()
                await self._redis.command("SET", keys.RESPONSES_SWEPT, f"{started} {blobs}", "XX")

    async def _sweep(self) -> int:
        """Returns the number of blobs that it has seen."""
        counted = await self._redis.command("HGETALL", keys.RESPONSE_BYTES)
        errors = Counter(
            {o.decode(): -int(n) for o, n in zip(counted[::2], counted[1::2], strict=True)}
        )
        now, blobs = clock.at_the_earliest(), 0
        due: list[tuple[str, str, list[Pin]]] = []
        async for owner, conversation, listing in self._conversations():
            errors[owner] += listing.size
            blobs += len(listing.pins) + len(listing.parts)
            ids = {pin.response_id for pin in listing.pins if pin.expires_at <= now}
            expired = [pin for pin in listing.pins if pin.response_id in ids]
            if expired or listing.unneeded():
                due.append((owner, conversation, expired))
            if len(due) >= 64 * _AT_ONCE:
                await for_each(due, lambda each: self._remove(*each), _AT_ONCE)
                due = []
        if due:
            await for_each(due, lambda each: self._remove(*each), _AT_ONCE)
        await self._redis.commands(
            [("HINCRBY", keys.RESPONSE_BYTES, owner, n) for owner, n in errors.items() if n]
        )
        return blobs

    async def _conversations(self) -> AsyncIterator[tuple[str, str, Listing]]:
        """Yields one conversation at a time. Every store lists a folder's blobs together."""
        current, names = ("", ""), list[str]()
        async for page in self._blobs.pages(keys.CONVERSATION_BLOBS):
            for path in page:
                if path.count("/") == 2:
                    owner, conversation, name = path.split("/")
                    if names and (owner, conversation) != current:
                        yield *current, Listing(names)
                        names = []
                    current = owner, conversation
                    names.append(name)
        if names:
            yield *current, Listing(names)

    async def _put_pin(self, owner: str, record: Record, pin: Pin) -> None:
        await self._blobs.put(f"{keys.conversation(owner, record.conversation)}/{pin.name}", b"")

    async def _remove(self, owner: str, conversation: str, pins: Sequence[Pin]) -> None:
        records = {pin.response_id: keys.response_record(owner, pin.response_id) for pin in pins}
        await self._delete_blobs(owner, records)
        await self._unpin(owner, conversation, pins)

    async def _unpin(self, owner: str, conversation: str, pins: Sequence[Pin]) -> None:
        folder = keys.conversation(owner, conversation)
        for pin in sorted(pins, key=lambda pin: -pin.expires_at):
            await self._blobs.delete(f"{folder}/{pin.name}")
        # A listing can miss a pin that is written while it runs, but the next listing cannot.
        if parts := Listing(await self._blobs.names(folder)).unneeded():
            parts &= Listing(await self._blobs.names(folder)).unneeded()
        await self._delete_blobs(owner, {part.name: f"{folder}/{part.name}" for part in parts})
        self._blobs.delete_folder_if_empty(folder)
        freed = sum(pin.size for pin in pins) + sum(part.size for part in parts)
        with contextlib.suppress(StoreUnavailable):  # The next sweep corrects the count.
            await self._redis.command("HINCRBY", keys.RESPONSE_BYTES, owner, -freed)

    async def _delete_blobs(self, owner: str, paths: dict[str, str]) -> None:
        """Deletes blobs with their cached copies. `paths` has each blob by its name in Redis."""
        if paths:
            # The first drop leaves no copy if a later step fails. The second undoes a refill.
            await self._cache.drop(owner, list(paths))
            await for_each(paths.values(), self._blobs.delete, _AT_ONCE)
            await self._cache.drop(owner, list(paths))
