"""Stored responses, in Redis.

An item is stored under a hash of itself and of all that came before it. So a turn adds only its new
items, whether the caller names the previous response or sends the whole conversation again.
"""

import asyncio
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from crossdock_router.errors import RouterError, StoreUnavailable
from crossdock_router.policy.live import LivePolicy
from crossdock_router.store import keys
from crossdock_router.store.redis import Redis, Script

Json = dict[str, Any]

_SAVE_SECONDS = 1.0
"""How long a caller with an answer waits for it to be stored."""
_RECORD_FORMAT = 1
_HASH_CHARS = 32
_START = "0" * _HASH_CHARS
_SETTINGS = ("instructions", "tools", "text")  # long, and the same in every turn

# Keeps the items that are there for at least as long again, and lists the others.
_KEEP = Script("""
local missing, keep = {}, arg.keep_ms
for n, item in ipairs(key.items) do
    local left = redis.call('PTTL', item)
    if left == -2 then table.insert(missing, n - 1)
    elseif left < keep then redis.call('PEXPIRE', item, keep) end
end
return missing
""")
_READ_BACKWARDS = Script(f"""
local items, name = {{}}, arg.last
while name ~= '{_START}' do
    local entry = redis.call('GET', arg.prefix .. name)
    if not entry then return false end
    name = string.sub(entry, 1, {_HASH_CHARS})
    table.insert(items, string.sub(entry, {_HASH_CHARS + 1}))
end
return items
""")


class _Record(msgspec.Struct):
    format: int
    response: Json
    """The response object without its output and its settings, which are stored as items."""
    settings: str
    last_item: str
    outputs: int
    run: str


@dataclass(slots=True)
class Stored:
    """A stored response, with the conversation that led to it."""

    response: Json
    input: list[Json]
    """All that the model was given, earlier turns included."""
    run: str
    """The first response of its chain."""


@dataclass(eq=False)
class StoredResponses:
    """Saves, finds and deletes the responses of the Responses API."""

    _live: LivePolicy
    _redis: Redis

    @property
    def enabled(self) -> bool:
        return self._live.current.policy.responses.keep != "off"

    async def save(self, tenant: str, stored: Stored) -> bool:
        """False if Redis is away, which must not fail a call that has its answer."""
        keep = self._live.current.policy.responses.keep
        if keep == "off" or not self._redis.up:
            return False
        try:
            async with asyncio.timeout(_SAVE_SECONDS):
                await self._save(tenant, stored, max(1, int(keep * 1000)))
        except (StoreUnavailable, TimeoutError):
            return False
        return True

    async def find(self, tenant: str, response_id: str) -> Stored | None:
        data = await self._redis.command("GET", keys.response(tenant, response_id))
        if data is None:
            return None
        record = msgspec.json.decode(data, type=_Record)
        if record.format > _RECORD_FORMAT:
            raise RouterError("unavailable", f"A newer Crossdock stored {response_id}.")
        items, settings = await asyncio.gather(
            self._items(tenant, record.last_item), self._items(tenant, record.settings)
        )
        if items is None or settings is None:
            return None
        given = len(items) - record.outputs
        response = record.response | settings[0] | {"output": items[given:]}
        return Stored(response, items[:given], record.run)

    async def delete(self, tenant: str, response_id: str) -> bool:
        """Later turns may share its items, so those are left to expire."""
        return bool(await self._redis.command("DEL", keys.response(tenant, response_id)))

    async def _save(self, tenant: str, stored: Stored, keep_ms: int) -> None:
        response = dict(stored.response)
        output = response.pop("output", None) or []
        settings = _chain([{name: response.pop(name) for name in _SETTINGS if name in response}])
        items = _chain([*stored.input, *output])
        tips = next(iter(settings)), next(reversed(items), _START)
        record = _Record(_RECORD_FORMAT, response, *tips, len(output), stored.run)
        prefix, entries = keys.response_items(tenant), list((settings | items).items())
        # Items outlast their record, however long this takes.
        items_ms = keep_ms + int(_SAVE_SECONDS * 1000)
        missing = await self._redis.run(
            _KEEP, {"items": [prefix + name for name, _ in entries]}, keep_ms=items_ms
        )
        writes = [("SET", prefix + entries[n][0], entries[n][1], "PX", items_ms) for n in missing]
        key = keys.response(tenant, response["id"])
        await self._redis.commands(
            [*writes, ("SET", key, msgspec.json.encode(record), "PX", keep_ms)]
        )

    async def _items(self, tenant: str, last: str) -> list[Json] | None:
        found = await self._redis.run(
            _READ_BACKWARDS, {}, prefix=keys.response_items(tenant), last=last
        )
        return None if found is None else [msgspec.json.decode(item) for item in reversed(found)]


def _chain(items: Iterable[Json]) -> dict[str, bytes]:
    """Each entry by its name. An entry is the name of the one before it, and then its item."""
    entries, name = {}, _START
    for item in items:
        entry = name.encode() + msgspec.json.encode(item)
        name = hashlib.sha256(entry).hexdigest()[:_HASH_CHARS]
        entries[name] = entry
    return entries
