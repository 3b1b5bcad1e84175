"""Follows the active jobs, and leases their lines when the scheduler has room for them."""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec
import structlog

from crossdock_policies.deadlines.demand import Forecast
from crossdock_router.background import Alarm, Background
from crossdock_router.errors import StoreUnavailable
from crossdock_router.fleet.slots import Slots
from crossdock_router.jobs.bounds import demand_of
from crossdock_router.jobs.intake.checker import Checker
from crossdock_router.jobs.run.holds import Holds
from crossdock_router.jobs.run.lease import Lease
from crossdock_router.jobs.run.lines import Lines
from crossdock_router.jobs.storage.inputs import Input
from crossdock_router.jobs.storage.partials import Partials
from crossdock_router.jobs.storage.queue import LEASE_SECONDS, Grant, Queue
from crossdock_router.jobs.storage.records import RANGE_LINES, Job
from crossdock_router.jobs.storage.segments import Segments
from crossdock_router.jobs.upkeep.closer import Closer
from crossdock_router.policy.live import LivePolicy
from crossdock_router.store.blobs import Blobs, Damaged
from crossdock_router.store.pairing import Pairing

log = structlog.get_logger()

FOLLOW_SECONDS = 0.5
FEED_SECONDS = 0.2
_RANGES_AT_ONCE = 8
_LINES_PER_FEED = 8
# How long other jobs wait for one job's input to be read.
_TURN_SECONDS = 0.25


@dataclass(eq=False)
class Dispatcher:
    _live: LivePolicy
    _queue: Queue
    _segments: Segments
    _partials: Partials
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
        self._holds = Holds()
        self._chores: set[str] = set()
        self._forecasts: tuple[float, dict[str, Forecast]] = (0.0, {})
        self._finished_lines = 0
        self._stopping = False
        self._policy = self._live.current

    def forecast(self, job_id: str) -> Forecast:
        job, now = self.jobs.get(job_id), time.time()
        if job is None:
            return Forecast()
        cause = None if job.paused else self._holds.cause(job_id)
        if cause or job.status != "in_progress":
            return Forecast(waiting=cause)
        if abs(now - self._forecasts[0]) > FOLLOW_SECONDS:
            forecasts = self._slots.forecasts()
            if missing := self._slots.snapshot().missing_plugins:
                cause = f"the policy's plug-in {missing[0]} cannot be loaded"
                forecasts = dict.fromkeys(forecasts, Forecast(waiting=cause))
            self._forecasts = now, forecasts
        return self._forecasts[1].get(job_id, Forecast())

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
        for lease, task in self._leases.items():
            if lease.stall and lease.job_id not in marks:
                task.cancel()  # nothing would take its results now
        self._marks, self.has_followed = marks, True
        for job in self.jobs.values():
            if job.plan is None and job.stop is None:
                self._start_chore(job, self._checker.check_stored)
            elif self._closer.is_due(job):
                self._start_chore(job, self._closer.close)
        if stale:
            self.feed_alarm.ring()

    async def feed(self) -> None:
        self._follow_policy()
        for job_id in self._holds.review(self.jobs, self._leases) & self.jobs.keys():
            self._update(self.jobs[job_id])
            self._forecasts = 0.0, {}
        if not self.jobs:
            return
        for job_id, part, count in self._slots.wanted_lines():
            if (
                not self._stopping
                and job_id in self.jobs
                and job_id not in self._holds.reading_since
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

    def _follow_policy(self) -> None:
        """Lines are bound as they are leased, so new bounds take every lease back."""
        old, self._policy = self._policy, self._live.current
        rules_changed = old.classifier.bindings != self._policy.classifier.bindings
        if rules_changed or old.policy.tenants.keys() - self._policy.policy.tenants.keys():
            for lease in self._leases:
                lease.abort()
            for job in list(self.jobs.values()):
                self._update(job)

    def _update(self, job: Job) -> None:
        known, self.jobs[job.id] = self.jobs.get(job.id), job
        # Redis can forget a plan, until the job's check reads it back.
        if job.stop or (known and known.plan and not job.plan):
            self._withdraw(job.id)
        elif job.plan:
            # To the scheduler a held job is paused, so that its room goes to the others.
            paused = job.paused or job.id in self._holds.held
            self._slots.job_changed(
                msgspec.structs.replace(demand_of(job, self._live.current), paused=paused)
            )
            for lease in self._leases if job.paused else ():
                if lease.job_id == job.id:
                    lease.wind_down()

    def _withdraw(self, job_id: str) -> None:
        self._inputs.pop(job_id, None)
        for lease in self._leases:
            if lease.job_id == job_id:
                lease.abandon()
        self._slots.job_removed(job_id)

    def _start_chore(self, job: Job, chore: Callable[[Job], Awaitable[bool]]) -> None:
        async def run() -> None:
            try:
                if await chore(job):
                    self._holds.clear(job.id)
                    self.follow_alarm.ring()
            except StoreUnavailable as error:
                self._holds.failed(job.id, str(error))
            finally:
                self._chores.discard(job.id)

        if job.id not in self._chores and not self._stopping:
            self._chores.add(job.id)
            self._background.start(run())

    async def _lease(self, job_id: str, part: int, count: int) -> bool:
        job = self.jobs[job_id]
        if job.plan is None:
            return False
        ranges = min(_RANGES_AT_ONCE, math.ceil(count / RANGE_LINES))
        grants = await self._queue.lease(job_id, part, job.plan.parts[part], ranges)
        if (latest := self.jobs.get(job_id)) and latest.ranges:
            counts = list(latest.ranges)
            free, held = counts[part]
            counts[part] = (max(0, free - ranges) if len(grants) == ranges else 0, held + ranges)
            self._update(dataclasses.replace(latest, ranges=counts))
        if not grants:
            return False
        self._holds.reading_since[job_id] = time.monotonic()
        opening = self._background.start(self._open(job, grants))
        await asyncio.wait([opening], timeout=_TURN_SECONDS)
        return True

    async def _open(self, job: Job, grants: list[Grant]) -> None:
        source = self._inputs.setdefault(job.id, Input(self._blobs, job.id))
        try:
            for position, grant in enumerate(grants):
                self._holds.reading_since[job.id] = time.monotonic()
                try:
                    await self._start(job, grant, source)
                except StoreUnavailable as error:
                    self._holds.failed(job.id, f"its input cannot be read. {error}")
                    self._inputs.pop(job.id, None)  # its index may be what is damaged
                    if not isinstance(error, Damaged):
                        for unread in grants[position:]:
                            await self._queue.release(unread)
                        return
                    # This lease is left to expire, so that the job's other ranges go first.
                    log.error("blob_damaged", job=job.public_id, cause=str(error))
        finally:
            del self._holds.reading_since[job.id]

    async def _start(self, job: Job, grant: Grant, source: Input) -> None:
        lease = Lease(
            job,
            grant,
            self._queue,
            self._segments,
            self._partials,
            self._lines,
            self._slots,
            self._line_finished,
        )
        try:
            async with asyncio.timeout(LEASE_SECONDS):
                await lease.start(source)
        except TimeoutError:
            raise StoreUnavailable("The blob store does not answer.") from None
        self._holds.clear(job.id)
        self._leases[lease] = self._background.start(self._work(lease))
        latest = self.jobs.get(job.id)
        if latest is None or latest.stop or latest.paused or self._stopping:
            lease.abort()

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
