"""Reads a job's packed lines, one range at a time."""

import re

import msgspec

from crossdock_router.jobs.storage.records import INDEX_ENTRY, Line
from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs, Damaged

_decode_lines = msgspec.json.Decoder(Line).decode_lines
_LINE = re.compile(rb'^\[(\d+),("(?:[^"\\]|\\.)*+"),(.*)\]$', re.MULTILINE)


class Input:
    def __init__(self, blobs: Blobs, job_id: str, index: bytes | None = None) -> None:
        self._blobs = blobs
        self._job_id = job_id
        self._index = index

    async def lines(self, range_number: int) -> list[Line]:
        if self._index is None:
            self._index = await self._blobs.get(keys.job_blob(self._job_id, "index"))
            if self._index is None:
                raise Damaged(f"The blob store has lost the input of job {self._job_id}.")
        if len(self._index) < (range_number + 1) * INDEX_ENTRY.size:
            raise Damaged(f"The blob {keys.job_blob(self._job_id, 'index')} is cut short.")
        start, length = INDEX_ENTRY.unpack_from(self._index, range_number * INDEX_ENTRY.size)
        path = keys.job_blob(self._job_id, "input")
        data = await self._blobs.get_range(path, start, length)
        try:
            return _decode_lines(data)
        except RecursionError:  # one body is nested too deeply, and its line must fail alone
            found = _LINE.findall(data)
            return [Line(int(n), msgspec.json.decode(id_), msgspec.Raw(b)) for n, id_, b in found]
        except msgspec.DecodeError:
            raise Damaged(f"The blob {path} is damaged near byte {start}.") from None
