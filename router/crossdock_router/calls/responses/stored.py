"""Stored responses. The blob store holds them, and Redis has a copy of the recently used ones.

A call waits only for Redis, which is enough for its next turn to work on any replica. A reader that
misses the copy reads the blob store, and waits there for a response that is still being written.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import msgspec
import structlog

from crossdock_router.calls.responses.archive import ResponseArchive, read_record
from crossdock_router.calls.responses.backlog import POLL_SECONDS, Backlog
from crossdock_router.calls.responses.cache import ResponseCache
from crossdock_router.calls.responses.records import (
    Draft,
    Json,
    Part,
    Record,
    Stored,
    Turn,
    read_input_part,
)
from crossdock_router.errors import StoreUnavailable
from crossdock_router.policy.live import LivePolicy
from crossdock_router.store import clock, keys
from crossdock_router.store.blobs import Damaged

log = structlog.get_logger()

SWEEP_SECONDS = 2.0
_SAVE_SECONDS = 1.0
"""How long a caller with an answer waits for it to be stored."""
_WARN_EVERY_SECONDS = 10

_Found = TypeVar("_Found")
Reserve = Callable[[int, int], None]
"""Reserves memory for JSON of so many bytes and values, or else raises."""


class OlderResponses(Protocol):
    """The responses that an earlier release has stored, until they have been converted."""

    async def find(self, tenant: str, response_id: str, reserve: Reserve) -> Stored | None: ...

    async def delete(self, tenant: str, response_id: str) -> bool: ...


@dataclass(eq=False)
class StoredResponses:
    """Saves, finds and deletes the responses of the Responses API."""

    _live: LivePolicy
    _cache: ResponseCache
    _archive: ResponseArchive
    _backlog: Backlog
    _older: OlderResponses
    _write_wait_seconds: float

    def __post_init__(self) -> None:
        self._quiet_until = 0.0

    @property
    def enabled(self) -> bool:
        return self._live.current.policy.responses.keep != "off"

    async def save(self, tenant: str, stored: Stored, previous: Record | None) -> bool:
        """Returns False if Redis is away or a limit is reached, which must not fail the call."""
        keep = self._live.current.policy.responses.keep
        if keep == "off" or not self._cache.is_up:
            return False
        owner, draft, is_saved = keys.owner(tenant), Draft(stored, clock.now() + keep), False
        size = 2 * draft.size  # The backlog holds the draft, and the parts that are made from it.
        if not self._backlog.reserve(owner, size):
            self._warn(tenant, "Too many of its responses are waiting for the blob store.")
            return False
        try:
            async with asyncio.timeout(_SAVE_SECONDS):
                turn = draft.turn(previous or await self._repeated_turn(owner, draft))
                is_saved = await self._announce(tenant, turn)
        except (StoreUnavailable, TimeoutError):
            pass
        finally:
            if is_saved:
                self._backlog.start(owner, size, draft, turn)
            else:
                self._backlog.release(owner, size)
        return is_saved

    async def adopt(self, tenant: str, stored: Stored, expires_at: float) -> None:
        """Writes a response that was stored elsewhere, whatever the limits, and waits for that."""
        owner, draft = keys.owner(tenant), Draft(stored, expires_at)
        if await self._archive.record(owner, draft.id) is None:
            turn = draft.turn(await self._repeated_turn(owner, draft))
            with contextlib.suppress(StoreUnavailable):  # Redis may be full of what is to move.
                await self._announce(tenant, turn)
            await self._backlog.write(owner, draft, turn)

    async def find(
        self, tenant: str, response_id: str, reserve: Reserve, with_input: bool = True
    ) -> Stored | None:
        owner, reserved = keys.owner(tenant), False

        async def load(record: Record) -> Stored | None:
            nonlocal reserved
            if not reserved:
                sizes = [record.response_size, record.input_size if with_input else (0, 0)]
                reserve(*map(sum, zip(*sizes, strict=True)))
                reserved = True
            return await self._load(owner, record, with_input)

        if not _is_response_id(response_id):
            return None
        # An older copy goes only once it has been converted, so looking there first misses nothing.
        older = await self._older.find(tenant, response_id, reserve)
        return older or await self._with_record(owner, response_id, load)

    async def delete(self, tenant: str, response_id: str) -> bool:
        owner = keys.owner(tenant)

        async def remove(record: Record) -> bool:
            await self._archive.delete(owner, record)
            return True

        if not _is_response_id(response_id):
            return False
        had_older = await self._older.delete(tenant, response_id)
        return await self._with_record(owner, response_id, remove) or had_older

    async def sweep(self) -> None:
        keep = self._live.current.policy.responses.keep
        await self._archive.sweep(keys.HOUR if keep == "off" else keep)

    async def _announce(self, tenant: str, turn: Turn) -> bool:
        record = turn.record
        entries = {record.id: msgspec.json.encode(record), record.input_digest: record.id.encode()}
        size = record.pin.size + sum(map(len, turn.parts.values()))
        if not (has_room := await self._cache.add(tenant, record.id, entries | turn.parts, size)):
            self._warn(tenant, "It has reached its limit of stored bytes.")
        return has_room

    async def _repeated_turn(self, owner: str, draft: Draft) -> Record | None:
        """Returns a recent turn whose whole input the caller has sent again."""
        if draft.prefix_digests:
            _, ids = await self._cache.get(owner, draft.prefix_digests, is_use=False)
            if latest := next(filter(None, reversed(ids)), None):
                _, (data,) = await self._cache.get(owner, [latest.decode()], is_use=False)
                return read_record(data)
        return None

    async def _with_record(
        self, owner: str, response_id: str, use: Callable[[Record], Awaitable[_Found | None]]
    ) -> _Found | None:
        """Returns what `use` makes of the record. `use` gives None if a part is missing."""
        give_up = time.monotonic() + self._write_wait_seconds
        is_settled = False
        while True:
            record = None
            if not is_settled:
                with contextlib.suppress(StoreUnavailable):
                    _, (data,) = await self._cache.get(owner, [response_id])
                    record = read_record(data)
            record = record or await self._archive.record(owner, response_id)
            if record and record.expires_at <= clock.now():
                return None
            if record and (found := await use(record)):
                return found
            if is_settled:
                if record and await self._archive.record(owner, response_id):
                    raise Damaged(f"The blob store has lost a part of {response_id}.")
                return None
            # The write may have ended just now, so the blob store has the last word.
            while await self._backlog.is_pending(owner, response_id):
                if await self._archive.record(owner, response_id):
                    break
                if time.monotonic() > give_up:
                    raise StoreUnavailable(f"{response_id} has not reached the blob store yet.")
                await asyncio.sleep(POLL_SECONDS)
            is_settled = True

    async def _load(self, owner: str, record: Record, with_input: bool) -> Stored | None:
        response: Json = {}
        for piece in (record.body, record.settings):
            if not isinstance(piece, str):
                response |= piece
            elif contents := await self._parts(owner, record, [piece]):
                response |= msgspec.json.decode(contents[0])
            else:
                return None
        turns: list[list[Json]] = []
        names = record.inputs if with_input else []
        while names:
            if not (contents := await self._parts(owner, record, names)):
                return None
            for content in reversed(contents):
                names, items = read_input_part(content)
                turns.append(items)
        items = [item for turn in reversed(turns) for item in turn]
        return Stored(response, items, record.run, record)

    async def _parts(self, owner: str, record: Record, names: Sequence[str]) -> list[bytes] | None:
        drops, found = b"", list[bytes | None]([None] * len(names))
        if self._cache.is_up:
            with contextlib.suppress(StoreUnavailable):
                size = sum(Part.parse(name).size for name in names)
                drops, found = await self._cache.get(owner, names, size)
        contents = {name: data for name, data in zip(names, found, strict=True) if data}
        if missed := [name for name in names if name not in contents]:
            reads = (self._archive.part(owner, record.conversation, name) for name in missed)
            for name, data in zip(missed, await asyncio.gather(*reads), strict=True):
                if data is None or len(data) != Part.parse(name).size:
                    return None
                contents[name] = data
            if drops:
                with contextlib.suppress(StoreUnavailable):
                    await self._cache.fill(owner, {name: contents[name] for name in missed}, drops)
        return [contents[name] for name in names]

    def _warn(self, tenant: str, cause: str) -> None:
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + _WARN_EVERY_SECONDS
            log.warning("response_not_stored", tenant=tenant, cause=cause)


def _is_response_id(text: str) -> bool:
    return text.startswith("resp_") and keys.is_id(text.removeprefix("resp_"))
