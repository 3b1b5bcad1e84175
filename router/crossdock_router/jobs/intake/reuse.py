"""Matches a new job's requests with an earlier job's results, in flat memory.

The router writes the earlier results to a file, and the check of the new file indexes them on disk.
"""

import hashlib
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Earlier(msgspec.Struct, array_like=True, gc=False):
    """A line of the file: a request that succeeded, and its result."""

    route: str
    model: str
    """The model that the request's name stood for."""
    body: msgspec.Raw
    result: msgspec.Raw


class Source(NamedTuple):
    """The file of earlier results, and the aliases of today's policy."""

    path: str
    aliases: Mapping[str, str]


def _digest(route: str, model: str, body: bytes | msgspec.Raw) -> bytes:
    """White space and the order of a request's fields do not count. A schema's order does."""
    fields = msgspec.json.encode([route, model, sorted(_decode_fields(body).items())])
    return hashlib.sha256(msgspec.json.format(fields, indent=-1)).digest()


class EarlierResults:
    """Gives out each earlier result once, so a request that stands three times gets three."""

    def __init__(self, source: Source) -> None:
        self._aliases, self._file = source.aliases, Path(source.path).open("rb")  # noqa: SIM115
        self._index = sqlite3.connect(f"{source.path}.index")
        self._index.execute("PRAGMA synchronous = OFF")
        self._index.execute("CREATE TABLE results (digest BLOB, start INTEGER)")
        start = 0
        for text in self._file:
            each = msgspec.json.decode(text, type=Earlier)
            digest = _digest(each.route, each.model, each.body)
            self._index.execute("INSERT INTO results VALUES (?, ?)", (digest, start))
            start += len(text)
        self._index.execute("CREATE INDEX by_digest ON results (digest, start)")
        self._index.commit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._index.close()
        self._file.close()

    def take(self, route: str, named_model: str, body: bytes) -> msgspec.Raw | None:
        try:
            digest = _digest(route, self._aliases.get(named_model, named_model), body)
        except RecursionError:  # Such a line fails by itself when it runs.
            return None
        query = "SELECT rowid, start FROM results WHERE digest = ? ORDER BY start LIMIT 1"
        if (found := self._index.execute(query, (digest,)).fetchone()) is None:
            return None
        self._index.execute("DELETE FROM results WHERE rowid = ?", found[:1])
        self._file.seek(found[1])
        return msgspec.json.decode(self._file.readline(), type=Earlier).result

    def put_back(self) -> None:
        self._index.rollback()
