"""Reads a job's results in input order, in flat memory."""

import asyncio
from bisect import bisect_right
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

import msgspec

from crossdock_router.errors import RouterError, StoreUnavailable
from crossdock_router.jobs.storage.archive import Archive
from crossdock_router.jobs.storage.files import File
from crossdock_router.jobs.storage.inputs import Input
from crossdock_router.jobs.storage.queue import Queue
from crossdock_router.jobs.storage.records import RANGE_COMPLETE, End, Job, Line, Part
from crossdock_router.jobs.storage.segments import Result, Segments, output_line, segment_count
from crossdock_router.store.blobs import Blobs

_RANGES_AT_ONCE = 8
_POLL_SECONDS = 0.1
_NEVER_RAN = {
    "cancelled": ("batch_cancelled", "The job was cancelled before this line ran."),
    "expired": ("batch_expired", "The job's deadline passed before this line ran."),
}


def never_ran(job_id: str, line: Line, status: str) -> Result:
    code, message = _NEVER_RAN[status]
    text = output_line(job_id, line, None, {"code": code, "message": message}, {"attempts": 0})
    return Result(line.number, False, text)


def _error_file_bytes(job: Job, end: End) -> int:
    size = end.totals.get("failed_bytes", 0)
    missing = job.total - end.totals.get("completed", 0) - end.totals.get("failed", 0)
    if job.plan and missing:
        empty = never_ran(job.id, Line(0, "", msgspec.Raw()), end.status).text
        size += missing * (len(empty) - len('""') + len("\n"))
        size += job.plan.id_bytes - end.totals.get("id_bytes", 0)
    return size


def reading_bytes(job: Job) -> int:
    """Returns about how much memory a reader of the job's results takes, with its copies."""
    totals = job.end.totals if job.end else job.totals
    size = totals.get("completed_bytes", 0) + totals.get("failed_bytes", 0)
    ranges = sum(part.ranges for part in job.plan.parts) if job.plan else 0
    return 3 * size * _RANGES_AT_ONCE // max(ranges, _RANGES_AT_ONCE)


def result_files(job: Job, end: End) -> Iterator[File]:
    """Yields the records of an ended job's output file and error file, if it has them."""
    life = job.submission.output_seconds
    for file_id, successes in ((end.output_file_id, True), (end.error_file_id, False)):
        if file_id is not None:
            yield File(
                id=file_id,
                tenant=job.submission.tenant,
                created_at=end.at,
                filename=f"{job.public_id}_{'output' if successes else 'error'}.jsonl",
                purpose="batch_output",
                size=end.totals["completed_bytes"] if successes else _error_file_bytes(job, end),
                expires_at=end.at + life if life else None,
                job=job.id,
                successes=successes,
            )


@dataclass(eq=False)
class Results:
    """The reader of a job's results."""

    _queue: Queue
    _segments: Segments
    _blobs: Blobs
    _archive: Archive
    _end_wait_seconds: float

    async def read(self, job: Job) -> AsyncIterator[list[Result]]:
        """Yields the results so far. A job that has ended has one for every line."""
        if job.plan is None:
            return
        progress, status = await self._progress(job)
        source = Input(self._blobs, job)
        streams = [self._part(job, part, progress, status, source) for part in job.plan.parts]
        waiting: dict[AsyncIterator[list[Result]], list[Result]] = {s: [] for s in streams}
        while True:
            for stream in [stream for stream, results in waiting.items() if not results]:
                if more := await anext(stream, None):
                    waiting[stream] = more
                else:
                    del waiting[stream]
            if not waiting:
                return
            # No part can still bring a line before the earliest of their last lines.
            safe = min(results[-1].number for results in waiting.values())
            ready: list[Result] = []
            for results in waiting.values():
                count = bisect_right(results, safe, key=lambda result: result.number)
                ready += results[:count]
                del results[:count]
            yield sorted(ready)

    async def with_lines(self, job: Job) -> AsyncIterator[list[tuple[Part, Line, Result]]]:
        """Yields the results of a job that has ended, each with its request."""
        parts, source = job.plan.parts if job.plan else [], Input(self._blobs, job)
        spans = [part.spans() for part in parts]
        loaded: list[dict[int, Line]] = [{} for _ in parts]
        async for results in self.read(job):
            paired = []
            for result in results:
                # Every line comes by in order, so each part needs only its next span.
                for part, lines, coming in zip(parts, loaded, spans, strict=True):
                    for number in () if lines else next(coming, ()):
                        lines |= {line.number: line for line in await source.lines(number)}
                    if line := lines.pop(result.number, None):
                        paired.append((part, line, result))
                        break
                else:
                    raise StoreUnavailable(f"The input of {job.public_id} lacks a line.")
            yield paired

    async def content(self, job: Job, file: File) -> AsyncIterator[bytes]:
        """Yields the bytes of the job's output file or error file."""
        async for results in self.read(job):
            yield b"".join(r.text + b"\n" for r in results if r.ok == file.successes)

    async def _progress(self, job: Job) -> tuple[bytes, str | None]:
        # Redis first: the job may end, and its progress leave Redis, between the two reads.
        progress = b"" if job.end else await self._queue.progress(job.id)
        for _ in range(1 + int(self._end_wait_seconds / _POLL_SECONDS)):
            if end := await self._archive.end(job.id):
                return end.progress, end.status
            if job.end:
                raise RouterError("not_found", f"The results of {job.public_id} have been removed.")
            if not await self._archive.is_sealed(job.id):
                return progress, None
            # A segment written after the seal may be left out of the end, so none is shown.
            await asyncio.sleep(_POLL_SECONDS)
        raise StoreUnavailable(f"{job.public_id} is ending. Ask for its results again shortly.")

    async def _part(
        self, job: Job, part: Part, progress: bytes, status: str | None, source: Input
    ) -> AsyncIterator[list[Result]]:
        async def read_range(number: int) -> list[Result]:
            results = []
            for sequence in range(segment_count(progress, number)):
                results += (await self._segments.read(job.id, number, sequence)).results
            if status and not (number < len(progress) and progress[number] & RANGE_COMPLETE):
                done = {result.number for result in results}
                lines = [line for line in await source.lines(number) if line.number not in done]
                results += [never_ran(job.id, line, status) for line in lines]
            return results

        step = max(1, _RANGES_AT_ONCE // len(job.plan.parts)) if job.plan else 1
        wanted: list[int] = []
        for span in part.spans():
            wanted += [number for number in span if status or segment_count(progress, number)]
            if len(wanted) >= step or span.stop == part.first_range + part.ranges:
                results: list[Result] = []
                for start in range(0, len(wanted), step):
                    for some in await asyncio.gather(
                        *map(read_range, wanted[start : start + step])
                    ):
                        results += some
                if results:
                    yield sorted(results)
                wanted = []
