"""Works off a leased range. Results are recorded as they come, so a slow line holds up none."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from crossdock_router.background import Alarm
from crossdock_router.calls.partial import Partial
from crossdock_router.errors import StoreUnavailable
from crossdock_router.jobs.run import groups
from crossdock_router.jobs.run.lines import Lines, Prepared
from crossdock_router.jobs.storage.inputs import Input
from crossdock_router.jobs.storage.partials import Partials
from crossdock_router.jobs.storage.queue import LEASE_SECONDS, Grant, Queue
from crossdock_router.jobs.storage.records import Job, Line
from crossdock_router.jobs.storage.segments import LineResult, Segment, Segments

_RECORD_SECONDS = 0.5
SAVE_SECONDS = 10.0
# A range that cannot start here may be able to on another replica.
_IDLE_SECONDS = 20.0
SLOW_SECONDS = 3.0
"""A read or a write that takes longer holds its job back, as one that failed does."""
_LINE_OVERHEAD_BYTES = 4096


@dataclass(eq=False)
class Lease:
    _job: Job
    _grant: Grant
    _queue: Queue
    _segments: Segments
    _partials: Partials
    _lines: Lines
    _on_line: Callable[[], None]

    def __post_init__(self) -> None:
        self.job_id = self._job.id
        self._failure: str | None = None
        self._recording_since: float | None = None
        self._alarm = Alarm()
        self._unrecorded: set[int] = set()
        self._running: dict[Prepared, asyncio.Task[None]] = {}
        self._finished: dict[int, LineResult] = {}
        self._sequence = self._grant.segments
        self._uncommitted: Segment | None = None
        self._winding_down = False
        self._dropped: list[Prepared] = []
        self._saved_tokens = 0
        self._renewed = self._active = self._saved_at = time.monotonic()

    @property
    def stall(self) -> str | None:
        """Why it holds results that it has not recorded."""
        since = self._recording_since
        slow = since is not None and time.monotonic() - since > SLOW_SECONDS
        return self._failure or ("The store does not answer." if slow else None)

    @property
    def bytes_held(self) -> int:
        sizes = [len(outcome.result.text) for outcome in self._finished.values()]
        sizes += [len(prepared.request.body) for prepared in self._running]
        return sum(sizes) + _LINE_OVERHEAD_BYTES * len(sizes)

    async def start(self, source: Input) -> None:
        number = self._grant.range_number
        read, saved = await asyncio.gather(
            source.lines(number), self._partials.read(self.job_id, number)
        )
        self._saved_tokens = sum(partial.tokens for partial in saved.values())
        lines = {line.number: line for line in read}
        for sequence in range(self._sequence):
            for result in (await self._segments.read(self.job_id, number, sequence)).results:
                del lines[result.number]
        self._unrecorded = set(lines)
        self._begin(list(groups.groups_of(self._job, self._grant.part, [*lines.values()])), saved)

    def wind_down(self) -> None:
        """Lets running lines finish, and gives the others back."""
        self._winding_down = True
        self._drop([prepared for prepared in self._running if prepared.claim.slot is None])

    def abandon(self) -> None:
        """The job has stopped, so no line will be resumed."""
        self.abort()
        self._dropped.clear()

    def abort(self) -> None:
        self._winding_down = True
        self._drop(list(self._running))

    async def work(self) -> None:
        try:
            while self._running or self._finished or self._uncommitted:
                await self._alarm.sleep(_RECORD_SECONDS)
                if self._winding_down or self._idle():
                    self.wind_down()
                with contextlib.suppress(StoreUnavailable):
                    await self._renew()
                self._recording_since = time.monotonic()
                try:
                    await self._record()
                    self._failure = None
                except StoreUnavailable as error:
                    self._failure = str(error)
                self._recording_since = None
                if time.monotonic() - self._saved_at >= SAVE_SECONDS:
                    await self._save_partials()
            await self._save_partials()
            if self._unrecorded:
                self._note_failures()
                await self._queue.release(self._grant)
        finally:
            self.abort()

    def _begin(self, grouped: Sequence[list[Line]], saved: Mapping[int, Partial]) -> None:
        grant = self._grant
        ready, ended = self._lines.prepare(self._job, grant.part, grouped, saved, grant.attempts)
        self._finished.update((each.result.number, each) for each in ended)
        for prepared in ready:
            self._running[prepared] = asyncio.create_task(self._run(prepared))

    async def _run(self, prepared: Prepared) -> None:
        results = await self._lines.run(self._job, prepared)
        self._running.pop(prepared, None)
        if results is None and not self._winding_down:
            self._begin([[line] for line in prepared.lines], {})
        for each in results or ():
            self._finished[each.result.number] = each
            self._on_line()
        self._active = time.monotonic()
        if not self._running:
            self._alarm.ring()

    def _idle(self) -> bool:
        if any(prepared.claim.slot for prepared in self._running):
            self._active = time.monotonic()
        return time.monotonic() - self._active > _IDLE_SECONDS

    def _drop(self, dropped: list[Prepared]) -> None:
        self._dropped += dropped
        for prepared in dropped:
            self._running.pop(prepared).cancel()
        if dropped and not self._running:
            self._alarm.ring()

    def _unfinished(self) -> dict[int, Prepared]:
        """By line number."""
        requests = ((each.lines[0].number, each) for each in (*self._dropped, *self._running))
        return {number: each for number, each in requests if number in self._unrecorded}

    def _note_failures(self) -> None:
        """The counts go to Redis with the grant, and so outlive this lease."""
        unfinished = self._unfinished().items()
        self._grant.attempts.update((n, each.failures) for n, each in unfinished if each.failures)

    async def _renew(self) -> None:
        if self._running and time.monotonic() - self._renewed >= LEASE_SECONDS / 4:
            self._note_failures()
            if not await self._queue.renew(self._grant):
                self.abort()
            self._renewed = time.monotonic()

    async def _save_partials(self) -> None:
        """Also removes what is saved, once no line needs it."""
        partials = {
            number: partial
            for number, each in self._unfinished().items()
            if (partial := each.history.partial) and partial.tokens and not each.claim.eval
        }
        tokens = sum(partial.tokens for partial in partials.values())
        if tokens != self._saved_tokens:
            await self._partials.save(self.job_id, self._grant.range_number, partials)
        self._saved_tokens, self._saved_at = tokens, time.monotonic()

    async def _record(self) -> None:
        await self._commit()
        if outcomes := list(self._finished.values()):
            last = len(outcomes) == len(self._unrecorded)
            self._uncommitted = segment = await self._segments.write(
                self._grant, self._sequence, last, outcomes
            )
            self._sequence += 1
            # If a former holder wrote this number first, its results stand and ours go.
            recorded = {result.number for result in segment.results}
            self._unrecorded.difference_update(recorded)
            self._drop([p for p in self._running if any(n.number in recorded for n in p.lines)])
            for number in recorded:
                self._finished.pop(number, None)
            await self._commit()
            if self._finished and not self._running:
                self._alarm.ring()

    async def _commit(self) -> None:
        if segment := self._uncommitted:
            number = self._grant.range_number
            if not await self._segments.commit(self.job_id, number, self._sequence - 1, segment):
                self.abort()
                self._finished.clear()
            self._uncommitted = None
