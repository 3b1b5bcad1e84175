"""Runs the lines of one leased range, and records their results as they come."""

import asyncio
import contextlib
import enum
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from crossdock_router.background import Alarm
from crossdock_router.calls.partial import Partial
from crossdock_router.errors import StoreUnavailable
from crossdock_router.jobs.run import groups
from crossdock_router.jobs.run.lines import Lines, Prepared
from crossdock_router.jobs.storage.inputs import Input
from crossdock_router.jobs.storage.partials import Partials
from crossdock_router.jobs.storage.queue import Grant, Queue
from crossdock_router.jobs.storage.records import Job, Line
from crossdock_router.jobs.storage.segments import LineResult, Segment, Segments
from crossdock_router.timings import Timings

_RECORD_SECONDS = 0.5
_IDLE_SECONDS = 20.0
"""A range that gets no slot here for this long is released, since another replica may have one."""
_STALL_SECONDS = 60.0
"""A lease whose results cannot be written for this long may expire, so another replica can try."""
_LINE_OVERHEAD_BYTES = 4096


@dataclass(frozen=True)
class LeaseContext:
    """What all leases of a replica share."""

    queue: Queue
    segments: Segments
    partials: Partials
    lines: Lines
    timings: Timings
    on_line_finished: Callable[[str, LineResult], None]
    on_job_changed: Callable[[Job | None], None]


class _State(enum.Enum):
    RUNNING = enum.auto()  # The line waits for a slot, or has one.
    FINISHED = enum.auto()  # The line has a result that is not recorded yet.
    RETURNED = enum.auto()  # The line is left to the range's next holder.


@dataclass(slots=True)
class _HeldLine:
    state: _State
    prepared: Prepared | None = None
    task: asyncio.Task[None] | None = None
    result: LineResult | None = None


_state_of, _result_of = attrgetter("state"), attrgetter("result")


class Lease:
    """A replica's hold on one range. Call `open` and then `work`, and `renew` from another task."""

    def __init__(self, job: Job, grant: Grant, context: LeaseContext) -> None:
        self.job_id, self.grant = job.id, grant
        self.is_open = False
        self.is_copy = bool(job.plan and job.plan.parts[grant.part].is_reused)
        self._job, self._context = job, context
        self._lines: dict[int, _HeldLine] = {}
        """The lines that have no recorded result, by number."""
        self._sequence = grant.segments
        self._uncommitted: Segment | None = None
        self._alarm = Alarm()
        self._winding_down = self._job_stopped = False
        self._saved_tokens = 0
        self._active_at = self._saved_at = time.monotonic()
        self._store_error: str | None = None
        self._store_busy_since: float | None = self._active_at

    @property
    def stall(self) -> str | None:
        """Why the lease cannot go on, if a store is failing or slow."""
        if not self._store_error and self._store_wait() <= self._context.timings.slow_store:
            return None
        what = "its results cannot be written" if self.is_open else "its input cannot be read"
        return f"{what}. {self._store_error or 'The store does not answer.'}"

    @property
    def bytes_held(self) -> int:
        lines = self._lines.values()
        size = sum(len(line.result.result.text) for line in lines if line.result)
        size += sum(len(prepared.request.body) for prepared in self._requests(_State.RUNNING))
        return size + _LINE_OVERHEAD_BYTES * len(lines)

    async def open(self, source: Input) -> None:
        """Reads the range, and starts the lines that have no result yet."""
        context, number = self._context, self.grant.range_number
        async with source.lock:
            lines = {line.number: line for line in await source.lines(number)}
        saved = {} if self.grant.is_first else await context.partials.read(self.job_id, number)
        for sequence in range(self._sequence):
            for result in (await context.segments.read(self.job_id, number, sequence)).results:
                del lines[result.number]
        self._saved_tokens = sum(partial.tokens for partial in saved.values())
        self._start(list(groups.groups_of(self._job, self.grant.part, [*lines.values()])), saved)
        self.is_open, self._store_busy_since = True, None
        if self._winding_down:
            self.abort()

    async def work(self) -> None:
        """Records results until no line is running, and then releases any lines that are left."""
        context = self._context
        try:
            while self._has(_State.RUNNING) or self._has(_State.FINISHED) or self._uncommitted:
                await self._alarm.sleep(_RECORD_SECONDS)
                if self._winding_down or self._is_idle():
                    self.wind_down()
                await self._try_to_record()
                if time.monotonic() - self._saved_at >= context.timings.save_partials:
                    await self._save_partials()
            await self._save_partials()
            if self._lines:
                self._note_failures()
                with contextlib.suppress(StoreUnavailable):  # The lease then expires.
                    context.on_job_changed(await context.queue.release(self.grant))
        finally:
            self.abort()

    async def renew(self) -> None:
        gives_up = self._job_stopped or self._store_wait() > _STALL_SECONDS
        if gives_up and not self._has(_State.RUNNING):
            return
        self._note_failures()
        if not await self._context.queue.renew(self.grant, seconds=self._context.timings.lease):
            self.abort()

    def wind_down(self, started_by: float = math.inf) -> None:
        """Lets the lines finish that had a slot by that time, and returns the others."""
        self._winding_down = True
        slots = ((each, each.claim.slot) for each in self._requests(_State.RUNNING))
        self._return([each for each, slot in slots if not slot or slot.started_at > started_by])

    def abort(self) -> None:
        """Returns every running line, with its partial answer."""
        self._winding_down = True
        self._return(self._requests(_State.RUNNING))

    def abandon(self) -> None:
        """Aborts the lease of a job that has stopped, and keeps no partial answer."""
        self._job_stopped = True
        self.abort()

    def _has(self, state: _State) -> bool:
        return state in map(_state_of, self._lines.values())

    def _requests(self, *states: _State) -> list[Prepared]:
        """Returns the requests of the lines in these states. Grouped lines share one request."""
        found = (line.prepared for line in self._lines.values() if line.state in states)
        return list(dict.fromkeys(filter(None, found)))

    def _store_wait(self) -> float:
        since = self._store_busy_since
        return 0.0 if since is None else time.monotonic() - since

    def _is_idle(self) -> bool:
        if any(line.prepared and line.prepared.claim.slot for line in self._lines.values()):
            self._active_at = time.monotonic()
        return time.monotonic() - self._active_at > _IDLE_SECONDS

    def _start(self, grouped: Sequence[list[Line]], saved: Mapping[int, Partial]) -> None:
        grant, lines = self.grant, self._context.lines
        ready, refused = lines.prepare(self._job, grant.part, grouped, saved, grant.attempts)
        for each in refused:
            self._lines[each.result.number] = _HeldLine(_State.FINISHED, result=each)
        if not ready:
            self._alarm.ring()
        for prepared in ready:
            task = asyncio.create_task(self._run(prepared))
            for line in prepared.lines:
                self._lines[line.number] = _HeldLine(_State.RUNNING, prepared, task)

    async def _run(self, prepared: Prepared) -> None:
        results = await self._context.lines.run(self._job, prepared)
        held = [line for line in prepared.lines if line.number in self._lines]
        if results is None:
            self._lines.update((line.number, _HeldLine(_State.RETURNED)) for line in held)
            if not self._winding_down:
                self._start([[line] for line in held], {})
        for each in results or ():
            if each.result.number in self._lines:
                self._lines[each.result.number] = _HeldLine(_State.FINISHED, result=each)
                self._context.on_line_finished(self.job_id, each)
        self._active_at = time.monotonic()
        if not self._has(_State.RUNNING):
            self._alarm.ring()

    def _return(self, requests: list[Prepared]) -> None:
        for prepared in requests:
            for line in prepared.lines:
                if (held := self._lines.get(line.number)) and held.task:
                    held.state = _State.RETURNED
                    held.task.cancel()
        if requests and not self._has(_State.RUNNING):
            self._alarm.ring()

    def _unfinished(self) -> dict[int, Prepared]:
        """Returns the requests that have no result, by the number of their first line."""
        requests = self._requests(_State.RUNNING, _State.RETURNED)
        return {prepared.lines[0].number: prepared for prepared in requests}

    def _note_failures(self) -> None:
        """Puts the lines' failure counts in the grant, which takes them to the next holder."""
        unfinished = self._unfinished().items()
        self.grant.attempts.update((n, each.failures) for n, each in unfinished if each.failures)

    async def _save_partials(self) -> None:
        """Stores the partial answers, or deletes the stored ones once no line needs them."""
        partials = {
            number: partial
            for number, each in ({} if self._job_stopped else self._unfinished()).items()
            if (partial := each.history.partial) and partial.tokens and not each.claim.eval
        }
        tokens = sum(partial.tokens for partial in partials.values())
        if tokens != self._saved_tokens:
            await self._context.partials.save(self.job_id, self.grant.range_number, partials)
        self._saved_tokens, self._saved_at = tokens, time.monotonic()

    async def _try_to_record(self) -> None:
        self._store_busy_since = self._store_busy_since or time.monotonic()
        try:
            await self._commit()
            await self._write_segment()
            await self._commit()
        except StoreUnavailable as error:
            self._store_error = str(error)
            return
        self._store_error = self._store_busy_since = None
        if self._has(_State.FINISHED) and not self._has(_State.RUNNING):
            self._alarm.ring()

    async def _write_segment(self) -> None:
        results: list[LineResult] = list(filter(None, map(_result_of, self._lines.values())))
        if not results:
            return
        is_last = len(results) == len(self._lines)
        segment = await self._context.segments.write(self.grant, self._sequence, is_last, results)
        self._uncommitted, self._sequence = segment, self._sequence + 1
        # If a former holder wrote this segment first, its results stand and replace ours.
        recorded = [self._lines.pop(result.number, None) for result in segment.results]
        for line in recorded:
            if line and line.task and line.prepared:
                line.task.cancel()
                self._return([line.prepared])

    async def _commit(self) -> None:
        if segment := self._uncommitted:
            number, sequence = self.grant.range_number, self._sequence - 1
            job = await self._context.segments.commit(self.job_id, number, sequence, segment)
            self._uncommitted = None
            self._context.on_job_changed(job)
            if job is None:
                self.abort()
                self._lines = {n: line for n, line in self._lines.items() if not line.result}
