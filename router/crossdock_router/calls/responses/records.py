"""The stored form of a response: a record, and the parts that hold its conversation's text.

A turn's input part has only the items that its parent turn's input lacks, and points to the
parent's part. Long settings are a part too, which turns share for as long as they do not change.
Nothing is ever rewritten. A response keeps its parts by a pin, an empty blob beside them. The
names of pins and parts say what each needs, so a listing shows which parts can go.
"""

import hashlib
import math
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from crossdock_router.store import keys

Json = dict[str, Any]

_SETTINGS = ("instructions", "tools", "text")  # They are long, and the same in every turn.
_INLINE_SETTINGS_BYTES = 1024
_INLINE_BODY_BYTES = 32 * 1024  # A record is read before its reader has reserved any memory.
_LINKS = 16
"""The earlier parts that a record or a part names, so that a reader can fetch them together."""
_MAX_NEW_ITEMS = 256
"""A conversation that is sent again with more new items than this is not recognised."""
_MIN_SHARED_BYTES = 1024
_RECORD_BYTES = 4096  # What a response counts besides its text, so that empty ones are limited too.


class Record(msgspec.Struct):
    """What is stored under a response's id."""

    id: str
    run: str
    expires_at: float
    conversation: str
    """The folder of its parts."""
    body: Json | str
    """The response object without its settings, or the name of the part that holds it."""
    settings: Json | str
    settings_digest: str
    inputs: list[str]
    """The last parts of its input, oldest first."""
    input_digest: str
    input_items: int
    input_size: tuple[int, int]
    """The input's bytes, and about how many JSON values it has."""
    response_size: tuple[int, int]

    @property
    def pin(self) -> "Pin":
        pieces = (self.inputs[-1], self.settings, self.body)
        needs = tuple(Part.parse(name).id for name in pieces if isinstance(name, str))
        size = _RECORD_BYTES + len(msgspec.json.encode(self))
        return Pin(self.id, math.ceil(self.expires_at), size, needs)


class Pin(NamedTuple):
    """The name of an empty blob that keeps a response's parts until it expires."""

    response_id: str
    expires_at: int
    size: int
    needs: tuple[str, ...]

    @property
    def name(self) -> str:
        return ".".join(map(str, ("pin", *self[:3], *self.needs)))


class Part(NamedTuple):
    """The name of a blob of text. `parent` is the id of the part before it, if there is one."""

    id: str
    size: int
    parent: str

    @property
    def name(self) -> str:
        return f"part.{self.id}.{self.size}.{self.parent}"

    @classmethod
    def parse(cls, name: str) -> "Part":
        _, part_id, size, parent = name.split(".")
        return cls(part_id, int(size), parent)


class Listing:
    """The pins and parts in one conversation's folder."""

    def __init__(self, names: Collection[str]) -> None:
        fields = [name.split(".") for name in names if name.startswith("pin.")]
        self.pins = [Pin(f[1], int(f[2]), int(f[3]), tuple(f[4:])) for f in fields]
        self.parts = [Part.parse(name) for name in names if name.startswith("part.")]

    @property
    def size(self) -> int:
        return sum(pin.size for pin in self.pins) + sum(part.size for part in self.parts)

    def unneeded(self) -> set[Part]:
        left = {part.id: part for part in self.parts}
        for pin in self.pins:
            for part_id in pin.needs:
                while part := left.pop(part_id, None):
                    part_id = part.parent
        return set(left.values())


@dataclass(slots=True)
class Stored:
    """A stored response, with the conversation that led to it."""

    response: Json
    input: list[Json]
    """All that the model was given, earlier turns included."""
    run: str
    """The first response of its chain."""
    record: Record | None = None


class Turn(NamedTuple):
    """What storing one response adds: its record, and each new part's content by name."""

    record: Record
    parts: dict[str, bytes]
    parent_id: str | None


class Draft:
    """A whole response as bytes, from which a `Turn` can be made with or without a parent."""

    def __init__(self, stored: Stored, expires_at: float) -> None:
        body = dict(stored.response)
        settings = {name: body.pop(name) for name in _SETTINGS if name in body}
        self.id: str = body["id"]
        self._run, self._expires_at = stored.run, expires_at
        self._body, self._settings = msgspec.json.encode(body), msgspec.json.encode(settings)
        self._items = [msgspec.json.encode(item) for item in stored.input]
        self._input_size = _size(b"".join(self._items))
        self.size = _RECORD_BYTES + self._input_size[0] + len(self._body) + len(self._settings)
        *self.prefix_digests, self._digest = _digests(self._items)
        """The `input_digest` of each turn that this one may repeat and go on from."""

    def turn(self, parent: Record | None) -> Turn:
        """The input of `parent` must be the start of this response's input."""
        parts: dict[str, bytes] = {}

        def add_part(content: bytes, after: str = "0") -> str:
            name = Part(os.urandom(8).hex(), len(content), after).name
            parts[name] = content
            return name

        def inline_or_part(content: bytes, max_inline_bytes: int) -> Json | str:
            is_long = len(content) > max_inline_bytes
            return add_part(content) if is_long else msgspec.json.decode(content, type=Json)

        earlier, shared = (parent.inputs, parent.input_items) if parent else ([], 0)
        lines = b"\n".join([msgspec.json.encode(earlier), *self._items[shared:]])
        tip = add_part(lines, Part.parse(earlier[-1]).id) if earlier else add_part(lines)
        settings_digest = hashlib.sha256(self._settings).hexdigest()[:32]
        record = Record(
            id=self.id,
            run=self._run,
            expires_at=self._expires_at,
            conversation=parent.conversation if parent else keys.new_id(),
            body=inline_or_part(self._body, _INLINE_BODY_BYTES),
            settings=parent.settings
            if parent and parent.settings_digest == settings_digest
            else inline_or_part(self._settings, _INLINE_SETTINGS_BYTES),
            settings_digest=settings_digest,
            inputs=[*earlier, tip][-_LINKS:],
            input_digest=self._digest,
            input_items=len(self._items),
            input_size=self._input_size,
            response_size=_size(self._body + self._settings),
        )
        return Turn(record, parts, parent.id if parent else None)


def read_input_part(content: bytes) -> tuple[list[str], list[Json]]:
    """Returns the names of the parts just before this one, and its items."""
    earlier, *items = map(msgspec.json.decode, content.split(b"\n"))
    return earlier, items


def _size(json: bytes) -> tuple[int, int]:
    return len(json), sum(map(json.count, b",[{"))


def _digests(items: list[bytes]) -> Iterator[str]:
    """Yields the digests of the longest prefixes of the items, and lastly of them all."""
    digest, size = hashlib.sha256(), 0
    for number, item in enumerate(items):
        if size >= _MIN_SHARED_BYTES and len(items) - number <= _MAX_NEW_ITEMS:
            yield digest.hexdigest()[:32]
        digest.update(item)
        size += len(item)
    yield digest.hexdigest()[:32]
