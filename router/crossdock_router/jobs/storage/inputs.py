"""Reads a job's packed lines, one range at a time."""

import msgspec

from crossdock_router.jobs.storage.records import INDEX_ENTRY, Line
from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs, Damaged

_decode_lines = msgspec.json.Decoder(Line).decode_lines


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
        try:
            return _decode_lines(await self._blobs.get_range(path, start, length))
        except msgspec.DecodeError:
            raise Damaged(f"The blob {path} is damaged near byte {start}.") from None
