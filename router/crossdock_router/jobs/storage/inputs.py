"""Reads a job's packed lines, one range at a time."""

import asyncio
import re

import msgspec

from crossdock_router.jobs.storage.records import INDEX_ENTRY, Job, Line
from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs, Damaged

_decode_lines = msgspec.json.Decoder(Line).decode_lines
_LINE = re.compile(rb'^\[(\d+),("(?:[^"\\]|\\.)*+"),(.*)\]$', re.MULTILINE)


class Input:
    """A reader of one job's input blob."""

    def __init__(self, blobs: Blobs, job: Job) -> None:
        self._blobs, self._job = blobs, job
        self._index: bytes | None = None
        self.lock = asyncio.Lock()
        """Leases hold this while they read, so that ranges start in order."""

    async def lines(self, range_number: int) -> list[Line]:
        path, plan = keys.job_blob(self._job.id, "input"), self._job.plan
        assert plan is not None
        if sum(part.ranges for part in plan.parts) == 1:
            start, data = 0, await self._get(path)
            if data.count(b"\n") != plan.total:
                raise Damaged(f"The blob {path} is cut short.")
        else:
            start, length = await self._locate(range_number)
            data = await self._blobs.get_range(path, start, length)
        try:
            return _decode_lines(data)
        except RecursionError:  # one body is nested too deeply, and its line must fail alone
            found = _LINE.findall(data)
            return [Line(int(n), msgspec.json.decode(id_), msgspec.Raw(b)) for n, id_, b in found]
        except msgspec.DecodeError:
            raise Damaged(f"The blob {path} is damaged near byte {start}.") from None

    async def _locate(self, range_number: int) -> tuple[int, int]:
        path = keys.job_blob(self._job.id, "index")
        self._index = self._index or await self._get(path)
        if len(self._index) < (range_number + 1) * INDEX_ENTRY.size:
            raise Damaged(f"The blob {path} is cut short.")
        return INDEX_ENTRY.unpack_from(self._index, range_number * INDEX_ENTRY.size)

    async def _get(self, path: str) -> bytes:
        if (data := await self._blobs.get(path)) is None:
            raise Damaged(f"The blob store has lost the input of job {self._job.id}.")
        return data
