"""Lines' partial answers, one blob for each range. They are hints: losing one costs only time."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from crossdock_router.calls.partial import Partial
from crossdock_router.errors import StoreUnavailable
from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs

_SAVE_TIMEOUT_SECONDS = 3.0


class _Saved(msgspec.Struct):
    format: int
    lines: dict[int, Partial]


@dataclass(eq=False)
class Partials:
    """The store of partial answers, from which the next holder of a range resumes."""

    _blobs: Blobs
    _max_bytes_per_range: int

    async def read(self, job_id: str, range_number: int) -> dict[int, Partial]:
        """Returns the range's partial answers by line number."""
        with contextlib.suppress(StoreUnavailable):
            saved = await self._blobs.get_record(keys.job_partial(job_id, range_number), _Saved)
            return saved.lines if saved else {}
        return {}

    async def save(self, job_id: str, range_number: int, partials: Mapping[int, Partial]) -> None:
        """Replaces what the range had. Past the limit, the longest answers are the ones kept."""
        lines, bytes_left = {}, self._max_bytes_per_range
        for number in sorted(partials, key=lambda number: -partials[number].tokens):
            if len(data := msgspec.json.encode(partials[number])) <= bytes_left:
                lines[number], bytes_left = msgspec.Raw(data), bytes_left - len(data)
        path = keys.job_partial(job_id, range_number)
        data = msgspec.json.encode({"format": keys.FORMAT, "lines": lines})
        with contextlib.suppress(StoreUnavailable, TimeoutError):
            async with asyncio.timeout(_SAVE_TIMEOUT_SECONDS):
                await (self._blobs.put(path, data) if lines else self._blobs.delete(path))
