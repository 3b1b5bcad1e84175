"""Follows the active jobs, and leases their lines when the scheduler has room for them."""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import structlog

from crossdock_policies.deadlines.demand import Forecast
from crossdock_router.background import Alarm, Background
from crossdock_router.errors import StoreUnavailable
from crossdock_router.fleet.slots import Slots
from crossdock_router.jobs.intake.checker import Checker, demand_of
from crossdock_router.jobs.run.lease import Lease
from crossdock_router.jobs.run.lines import Lines
from crossdock_router.jobs.storage.inputs import Input
from crossdock_router.jobs.storage.queue import Queue
from crossdock_router.jobs.storage.records import RANGE_LINES, Job
from crossdock_router.jobs.storage.segments import Segments
from crossdock_router.jobs.upkeep.closer import Closer
from crossdock_router.store.blobs import Blobs, Damaged
from crossdock_router.store.pairing import Pairing

log = structlog.get_logger()

FOLLOW_SECONDS = 0.5
FEED_SECONDS = 0.2
_RANGES_AT_ONCE = 8
_LINES_PER_FEED = 8


@dataclass(eq=False)
class Dispatcher:
    _queue: Queue
    _segments: Segments
    _blobs: Blobs
    _pairing: Pairing
    _lines: Lines
    _checker: Checker
    _closer: Closer
    _slots: Slots
    _background: Background

    def __post_init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self.has_followed = False
        self.follow_alarm, self.feed_alarm = Alarm(), Alarm()
        self._marks: dict[str, bytes] = {}
        self._inputs: dict[str, Input] = {}
        self._leases: dict[Lease, asyncio.Task[None]] = {}
        self._chores: set[str] = set()
        self._forecasts: tuple[float, dict[str, Forecast]] = (0.0, {})
        self._finished_lines = 0
        self._stopping = False

    def forecast(self, job_id: str) -> Forecast:
        now = time.time()
        if job_id in self.jobs and abs(now - self._forecasts[0]) > FOLLOW_SECONDS:
            self._forecasts = now, self._slots.forecasts()
        return self._forecasts[1].get(job_id, Forecast()) if job_id in self.jobs else Forecast()

    async def follow(self) -> None:
        """Catches up with what any replica did to any job."""
        marks = await self._queue.active()
        if marks:
            await self._pairing.check()
        # A lease expires without changing the mark.
        stale = [i for i in marks if marks[i] != self._marks.get(i) or self.jobs[i].leased]
        for job_id, job in zip(stale, await self._queue.get_many(stale), strict=True):
            if job is None or job.end:
                del marks[job_id]
            else:
                self._update(job)
        for job_id in self.jobs.keys() - marks.keys():
            del self.jobs[job_id]
            self._withdraw(job_id)
        self._marks, self.has_followed = marks, True
        for job in self.jobs.values():
            if job.plan is None and job.stop is None:
                self._start_chore(job, self._checker.check_stored)
            elif self._closer.is_due(job):
                self._start_chore(job, self._closer.close)
        if stale:
            self.feed_alarm.ring()

    async def feed(self) -> None:
        # Taking more while results cannot be recorded would only fill memory.
        if not self.jobs or any(lease.stalled for lease in self._leases):
            return
        for job_id, part, count in self._slots.wanted_lines():
            if (
                not self._stopping
                and job_id in self.jobs
                and await self._lease(job_id, part, count)
            ):
                await asyncio.sleep(0)  # its lines arrive, which changes what is wanted
                self.feed_alarm.ring()
                return

    async def drain(self, seconds: float) -> None:
        """Gives running lines a while to finish, and then every lease back."""
        self._stopping = True
        for end, patience in ((Lease.wind_down, seconds), (Lease.abort, 4)):
            for lease in self._leases:
                end(lease)
            if self._leases:
                await asyncio.wait(self._leases.values(), timeout=patience)

    def _update(self, job: Job) -> None:
        self.jobs[job.id] = job
        if job.stop:
            self._withdraw(job.id)
        elif job.plan:
            self._slots.job_changed(demand_of(job))
            for lease in self._leases if job.paused else ():
                if lease.job_id == job.id:
                    lease.wind_down()

    def _withdraw(self, job_id: str) -> None:
        self._inputs.pop(job_id, None)
        for lease in self._leases:
            if lease.job_id == job_id:
                lease.abort()
        self._slots.job_removed(job_id)

    def _start_chore(self, job: Job, chore: Callable[[Job], Awaitable[bool]]) -> None:
        async def run() -> None:
            try:
                if await chore(job):
                    self.follow_alarm.ring()
            finally:
                self._chores.discard(job.id)

        if job.id not in self._chores and not self._stopping:
            self._chores.add(job.id)
            self._background.start(run())

    async def _lease(self, job_id: str, part: int, count: int) -> bool:
        job = self.jobs[job_id]
        assert job.plan is not None
        ranges = min(_RANGES_AT_ONCE, math.ceil(count / RANGE_LINES))
        grants = await self._queue.lease(job_id, part, job.plan.parts[part], ranges)
        if (latest := self.jobs.get(job_id)) and latest.ranges:
            counts = list(latest.ranges)
            free, held = counts[part]
            counts[part] = (max(0, free - ranges) if len(grants) == ranges else 0, held + ranges)
            self._update(dataclasses.replace(latest, ranges=counts))
        source = self._inputs.setdefault(job_id, Input(self._blobs, job_id))
        started = False
        for grant in grants:
            lease = Lease(
                job,
                grant,
                self._queue,
                self._segments,
                self._lines,
                self._slots,
                self._line_finished,
            )
            try:
                await lease.start(source)
            except Damaged as error:
                # The lease expires and is tried again. Other jobs must not wait for that.
                log.error("blob_damaged", job=job.public_id, cause=str(error))
                continue
            started = True
            self._leases[lease] = self._background.start(self._work(lease))
            latest = self.jobs.get(job_id)
            if latest is None or latest.stop or latest.paused or self._stopping:
                lease.abort()
        return started

    async def _work(self, lease: Lease) -> None:
        try:
            with contextlib.suppress(StoreUnavailable):  # a lease that is not given back expires
                await lease.work()
        finally:
            del self._leases[lease]
            if not any(other.job_id == lease.job_id for other in self._leases):
                self.follow_alarm.ring()

    def _line_finished(self) -> None:
        self._finished_lines += 1
        if self._finished_lines % _LINES_PER_FEED == 0:
            self.feed_alarm.ring()
