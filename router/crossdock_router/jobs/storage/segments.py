"""Result segments: immutable blobs that each hold some of one range's results.

A range's segments are numbered from zero, and a number can be written only once. So the blob
store alone decides which result a line has, even if Redis forgets a commit or a lease's former
holder wakes up. Redis counts the segments, and readers take those that it has counted.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from crossdock_backends.usage import Tokens
from crossdock_router.background import for_each
from crossdock_router.jobs.storage.queue import Grant, Queue
from crossdock_router.jobs.storage.records import (
    NANO,
    RANGE_COMPLETE,
    Job,
    Line,
    SegmentHeader,
    escape_separators,
    id_bytes,
)
from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs, Damaged

_READS_AT_ONCE = 16


class Result(NamedTuple):
    """One line's result, as it appears in an output or error file."""

    number: int
    ok: bool
    text: bytes  # the output line, without its line end


class LineResult(msgspec.Struct, gc=False):
    """A result, with what the job's totals need."""

    result: Result
    custom_id: str
    pool: str
    tokens: Tokens
    usd: float | None
    added_usd: float
    unpriced_pool: str
    """The pool whose missing price leaves `usd` unknown."""
    truncated: bool
    error_code: str
    ended_at: float = 0.0
    is_reused: bool = False


class Segment(NamedTuple):
    """The content of one segment blob."""

    header: SegmentHeader
    results: list[Result]


def output_line(job_id: str, line: Line, response: Any, error: Any, ours: Any) -> bytes:
    result = {
        "id": line_id(job_id, line.number),
        "custom_id": line.custom_id,
        "response": response,
        "error": error,
        "crossdock": ours,
    }
    return escape_separators(msgspec.json.encode(result))


def line_id(job_id: str, number: int) -> str:
    return f"batch_req_{job_id}{number:08x}"


def _totals(part: int, results: Sequence[LineResult]) -> dict[str, int]:
    def column(field: str) -> Iterator[Any]:
        return map(attrgetter(field), results)

    totals = Counter[str]()
    for kind, field in (("pool", "pool"), ("error", "error_code"), ("unpriced", "unpriced_pool")):
        totals.update({f"{kind}:{name}": n for name, n in Counter(column(field)).items() if name})
    for kind, ok in (("completed", True), ("failed", False)):
        if sizes := [len(each.result.text) + 1 for each in results if each.result.ok is ok]:
            totals[kind], totals[f"{kind}_bytes"] = len(sizes), sum(sizes)
    for kind in Tokens._fields:
        totals[f"{kind}_tokens"] = sum(column(f"tokens.{kind}"))
    if prices := [each.usd for each in results if each.usd is not None]:
        totals["priced"], totals["nano_usd"] = len(prices), round(sum(prices) * NANO)
        # Earlier releases did not tell the two kinds of cost apart, so these lines are counted.
        totals["split"] = len(prices)
        totals["nano_added"] = round(sum(column("added_usd")) * NANO)
    if truncated := sum(column("truncated")):
        totals["truncated"] = truncated
    if reused := sum(column("is_reused")):
        totals["reused"] = reused
    totals["id_bytes"] = sum(map(id_bytes, column("custom_id")))
    totals[f"done:{part}"] = len(results)
    return totals


def encode_segment(segment: Segment) -> bytes:
    texts = (result.text for result in segment.results)
    return b"\n".join([msgspec.json.encode(segment.header), *texts, b""])


def _decode(data: bytes) -> Segment:
    first, *texts, _ = data.split(b"\n")
    header = msgspec.json.decode(first, type=SegmentHeader)
    return Segment(header, [Result(*line, t) for line, t in zip(header.lines, texts, strict=True)])


@dataclass(eq=False)
class Segments:
    """The reader and writer of result segments, which also has Redis count them."""

    _queue: Queue
    _blobs: Blobs

    async def read(self, job_id: str, range_number: int, sequence: int) -> Segment:
        path = keys.job_segment(job_id, range_number, sequence)
        data = await self._blobs.get(path)
        if data is None:
            raise Damaged(f"The blob store has lost {path}.")
        try:
            return _decode(data)
        except (ValueError, msgspec.DecodeError):
            raise Damaged(f"The blob {path} is not a whole segment.") from None

    async def write(
        self, grant: Grant, sequence: int, last: bool, results: Sequence[LineResult]
    ) -> Segment:
        """Returns the segment that has this number, which is another's if that came first."""
        lines = [(each.result.number, each.result.ok) for each in results]
        header = SegmentHeader(keys.FORMAT, grant.part, last, lines, _totals(grant.part, results))
        segment = Segment(header, [each.result for each in results])
        path = keys.job_segment(grant.job_id, grant.range_number, sequence)
        earlier = await self._blobs.create(path, encode_segment(segment))
        return segment if earlier is None else _decode(earlier)

    async def commit(
        self, job_id: str, range_number: int, sequence: int, segment: Segment
    ) -> Job | None:
        """Counts the segment and any earlier one that Redis lacks.

        Returns the job's new state, or None if the job takes no more results.
        """
        due = sequence
        while True:
            current = segment if due == sequence else await self.read(job_id, range_number, due)
            job, due = await self._queue.commit(
                job_id, current.header, range_number=range_number, sequence=due
            )
            if job is None or job.end:
                return None
            if due > sequence:
                return job

    async def commit_all(self, job_id: str) -> None:
        """Counts every segment in the blob store that Redis has not."""

        async def commit_up_to(entry: tuple[int, range]) -> None:
            number, last = entry[0], entry[1][-1]
            await self.commit(job_id, number, last, await self.read(job_id, number, last))

        uncounted = await self.uncounted(job_id, await self._queue.progress(job_id))
        await for_each(uncounted.items(), commit_up_to, _READS_AT_ONCE)

    async def tally(
        self, job_id: str, progress: bytes, totals: Mapping[str, int]
    ) -> tuple[bytes, dict[str, int]]:
        """Adds the segments that a progress and its totals lack, without asking Redis."""
        uncounted = await self.uncounted(job_id, progress)
        states = bytearray(progress.ljust(max(uncounted, default=-1) + 1, b"\0"))
        sums = Counter(totals)

        async def add(entry: tuple[int, range]) -> None:
            number, sequences = entry
            for sequence in sequences:
                header = (await self.read(job_id, number, sequence)).header
                sums.update(header.totals)
                states[number] = sequence + 1 + RANGE_COMPLETE * header.last

        await for_each(uncounted.items(), add, _READS_AT_ONCE)
        return bytes(states), dict(sums)

    async def uncounted(self, job_id: str, progress: bytes) -> dict[int, range]:
        """Returns the numbers of the stored segments that lie beyond `progress`, by range."""
        stored: dict[int, int] = {}
        async for page in self._blobs.pages(keys.job_segments(job_id)):
            for name in page:
                range_text, _, sequence = name.partition("-")
                if range_text.isdigit() and sequence.isdigit():
                    number = int(range_text)
                    stored[number] = max(int(sequence) + 1, stored.get(number, 0))
        return {
            number: range(counted, count)
            for number, count in stored.items()
            if (counted := segment_count(progress, number)) < count
        }


def segment_count(progress: bytes, range_number: int) -> int:
    return progress[range_number] % RANGE_COMPLETE if range_number < len(progress) else 0
