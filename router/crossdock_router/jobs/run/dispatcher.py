"""Follows the active jobs, and leases their lines when the scheduler has room for them."""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import structlog

from crossdock_policies.deadlines.demand import Forecast
from crossdock_router.background import Alarm, Background
from crossdock_router.errors import StoreUnavailable
from crossdock_router.fleet.slots import Slots
from crossdock_router.jobs.bounds import demand_of
from crossdock_router.jobs.intake.checker import Checker
from crossdock_router.jobs.run.chores import Chores
from crossdock_router.jobs.run.holds import Holds
from crossdock_router.jobs.run.lease import Lease
from crossdock_router.jobs.run.lines import Lines
from crossdock_router.jobs.run.open_jobs import OpenJobs
from crossdock_router.jobs.storage.inputs import Input
from crossdock_router.jobs.storage.partials import Partials
from crossdock_router.jobs.storage.queue import LEASE_SECONDS, Grant, Queue
from crossdock_router.jobs.storage.records import INDEX_ENTRY, RANGE_LINES, Job
from crossdock_router.jobs.storage.segments import Segments
from crossdock_router.jobs.upkeep.closer import Closer
from crossdock_router.policy.live import LivePolicy
from crossdock_router.store.blobs import Blobs, Damaged
from crossdock_router.store.pairing import Pairing

log = structlog.get_logger()

FOLLOW_SECONDS = 0.5
FEED_SECONDS = 0.2
_RANGES_AT_ONCE = 8
_JOBS_AT_ONCE = 128
_GATHER_SECONDS = 0.05  # with many jobs, so that their changes are read together
_LINES_PER_FEED = 8
# How long other jobs wait for one job's input to be read.
_TURN_SECONDS = 0.25

_Ask = tuple[Job, int, int]
"""A job, one of its parts, and how many ranges."""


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
        self.jobs = OpenJobs(self._queue, self._pairing)
        self.has_followed = False
        self.follow_alarm, self.feed_alarm = Alarm(), Alarm()
        self._inputs: dict[str, Input] = {}
        self._leases: dict[Lease, asyncio.Task[None]] = {}
        self._leases_of: dict[str, set[Lease]] = {}
        self._holds = Holds()
        self._chores = Chores(
            self.jobs,
            self._checker,
            self._closer,
            self._holds,
            self._background,
            self.follow_alarm.ring,
        )
        self._forecasts: tuple[float, dict[str, Forecast]] = (0.0, {})
        self._finished_lines = 0
        self._stopping = False
        self._policy = self._live.current

    def forecast(self, job_id: str) -> Forecast:
        job = self.jobs.get(job_id)
        if job is None:
            return Forecast()
        cause = None if job.paused else self._holds.cause(job_id)
        if cause or job.status != "in_progress":
            return Forecast(waiting=cause)
        return self._recent_forecasts().get(self._slots.planned_as(job_id), Forecast())

    def count_late_and_waiting(self) -> tuple[int, int]:
        if self._holds.store_is_full:
            return 0, len(self.jobs)
        troubled, counts = self._holds.troubled() & self.jobs.keys(), self._slots.planned_jobs()
        for name in map(self._slots.planned_as, troubled):
            counts[name] = counts.get(name, 1) - 1
        forecasts = [(f, counts.get(name, 0)) for name, f in self._recent_forecasts().items()]
        late = sum(count for forecast, count in forecasts if forecast.on_time is False)
        return late, len(troubled) + sum(count for forecast, count in forecasts if forecast.waiting)

    def _recent_forecasts(self) -> dict[str, Forecast]:
        if abs(time.time() - self._forecasts[0]) > FOLLOW_SECONDS:
            forecasts = self._slots.forecasts()
            if missing := self._slots.snapshot().missing_plugins:
                cause = f"the policy's plug-in {missing[0]} cannot be loaded"
                forecasts = dict.fromkeys(forecasts, Forecast(waiting=cause))
            self._forecasts = time.time(), forecasts
        return self._forecasts[1]

    async def follow(self) -> None:
        """Catches up with what any replica did to any job."""
        news = await self.jobs.news()
        for number, (job_id, job) in enumerate(news.items(), 1):
            if job:
                self._update(job)
                self._chores.consider(job)
            else:
                self.jobs.drop(job_id)
                self._withdraw(job_id)
            if number % _JOBS_AT_ONCE == 0:
                await asyncio.sleep(0)  # at a start, all of them are news
        for lease, task in self._leases.items():
            if lease.job_id not in self.jobs and lease.stall:
                task.cancel()  # nothing would take its results now
        self.has_followed = True
        for job in self.jobs.newly_overdue():
            self._chores.consider(job)
        self._chores.retry()
        if news:
            self.feed_alarm.ring()
            if len(self.jobs) > _JOBS_AT_ONCE:
                await asyncio.sleep(_GATHER_SECONDS)

    async def feed(self) -> None:
        self._follow_policy()
        for job_id in self._holds.review(self.jobs, self._leases):
            if job := self.jobs.get(job_id):
                self._update(job)
                self._forecasts = 0.0, {}
        for asks in self._asks() if self.jobs and not self._holds.store_is_full else ():
            if not self._stopping and await self._lease(asks):
                await asyncio.sleep(0)  # its lines arrive, which changes what is wanted
                self.feed_alarm.ring()
                return

    def _asks(self) -> Iterator[list[_Ask]]:
        """Best first. Small jobs that are wanted whole go together, to save round trips."""
        together: list[_Ask] = []
        for job_id, part, count in self._slots.wanted_lines():
            job = self.jobs.get(job_id)
            if job is None or job.plan is None or job_id in self._holds.reading_since:
                continue
            ask = job, part, min(_RANGES_AT_ONCE, math.ceil(count / RANGE_LINES))
            if len(job.plan.parts) == 1 and job.total <= min(count, RANGE_LINES):
                together.append(ask)
                if len(together) == _JOBS_AT_ONCE:
                    break
            elif together:
                break
            else:
                yield [ask]
        if together:
            yield together

    async def drain(self, seconds: float) -> None:
        """Gives running lines a while to finish, and then every lease back."""
        self._stopping = self._chores.stopping = True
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
        known = self.jobs.get(job.id)
        self.jobs.put(job)
        # Redis can forget a plan, until the job's check reads it back.
        if job.stop or (known and known.plan and not job.plan):
            self._withdraw(job.id)
        elif job.plan:
            # To the scheduler a held job is paused, so that its room goes to the others.
            paused = job.paused or job.id in self._holds.held
            self._slots.job_changed(
                msgspec.structs.replace(demand_of(job, self._live.current), paused=paused)
            )
            for lease in self._leases_of.get(job.id, ()) if job.paused else ():
                lease.wind_down()

    def _withdraw(self, job_id: str) -> None:
        self._inputs.pop(job_id, None)
        for lease in self._leases_of.get(job_id, ()):
            lease.abandon()
        self._slots.job_removed(job_id)

    async def _lease(self, asks: list[_Ask]) -> bool:
        openings = []
        for (job, part, ranges), grants in zip(asks, await self._queue.lease(asks), strict=True):
            if (latest := self.jobs.get(job.id)) and latest.ranges:
                counts = list(latest.ranges)
                free, held = counts[part]
                counts[part] = max(0, free - ranges) if len(grants) == ranges else 0, held + ranges
                self._update(dataclasses.replace(latest, ranges=counts))
            if grants:
                self._holds.reading_since[job.id] = time.monotonic()
                openings.append(self._background.start(self._open(job, grants)))
        if openings:
            await asyncio.wait(openings, timeout=_TURN_SECONDS)
        return bool(openings)

    async def _open(self, job: Job, grants: list[Grant]) -> None:
        assert job.plan is not None
        if job.plan.input_bytes and sum(part.ranges for part in job.plan.parts) == 1:
            source = Input(self._blobs, job.id, INDEX_ENTRY.pack(0, job.plan.input_bytes))
        else:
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
            self._line_finished,
        )
        try:
            async with asyncio.timeout(LEASE_SECONDS):
                await lease.start(source)
        except TimeoutError:
            raise StoreUnavailable("The blob store does not answer.") from None
        self._holds.clear(job.id)
        self._leases_of.setdefault(job.id, set()).add(lease)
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
            self._leases_of[lease.job_id].remove(lease)
            if not self._leases_of[lease.job_id]:
                del self._leases_of[lease.job_id]
                self.follow_alarm.ring()

    def _line_finished(self) -> None:
        self._finished_lines += 1
        if self._finished_lines % _LINES_PER_FEED == 0:
            self.feed_alarm.ring()
