"""Follows the active jobs, and leases their lines when the scheduler has slots for them."""

import asyncio
import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import structlog

from crossdock_policies.deadlines.demand import Forecast
from crossdock_policies.tuning import LINES_PER_FEED
from crossdock_router.background import Alarm, Background
from crossdock_router.errors import StoreUnavailable
from crossdock_router.fleet.slots import Slots
from crossdock_router.jobs.bounds import demand_of
from crossdock_router.jobs.intake.checker import Checker
from crossdock_router.jobs.run.chores import Chores
from crossdock_router.jobs.run.holds import Holds
from crossdock_router.jobs.run.lease import Lease, LeaseContext
from crossdock_router.jobs.run.lines import Lines
from crossdock_router.jobs.run.open_jobs import OpenJobs
from crossdock_router.jobs.run.spending import Spending
from crossdock_router.jobs.storage.inputs import Input
from crossdock_router.jobs.storage.partials import Partials
from crossdock_router.jobs.storage.queue import Queue
from crossdock_router.jobs.storage.records import RANGE_LINES, Job, Part
from crossdock_router.jobs.storage.segments import LineResult, Segments
from crossdock_router.jobs.upkeep.closer import Closer
from crossdock_router.policy.live import LivePolicy
from crossdock_router.settings import Settings
from crossdock_router.store import clock
from crossdock_router.store.blobs import Blobs, Damaged
from crossdock_router.store.pairing import Pairing

log = structlog.get_logger()

FOLLOW_SECONDS = 0.5
_RANGES_AT_ONCE = 8
_JOBS_AT_ONCE = 128
_GATHER_SECONDS = 0.05  # With many jobs, a pause lets their changes be read together.
_SAME_MOMENT_SECONDS = 0.001
_COPIES_AT_ONCE = 16  # Ranges of reused results, of each job.
# The longest that other jobs wait for one job's input to be read.
_TURN_SECONDS = 0.25

_Ask = tuple[Job, int, int]
"""A job, one of its parts, and how many ranges."""


@dataclass(eq=False)
class Dispatcher:
    """The job runner. The router calls `follow`, `feed` and `renew` from a loop each."""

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
    _spending: Spending
    _background: Background
    _settings: Settings

    def __post_init__(self) -> None:
        self.jobs = OpenJobs(self._queue, self._pairing)
        self.has_followed = False
        self.follow_alarm, self.feed_alarm = Alarm(), Alarm()
        self._inputs: dict[str, Input] = {}
        self._leases: dict[Lease, asyncio.Task[None]] = {}
        self._leases_of: dict[str, set[Lease]] = {}
        self._holds = Holds(self._settings.limits.unrecorded_result_bytes)
        self._context = LeaseContext(
            self._queue,
            self._segments,
            self._partials,
            self._lines,
            self._settings.timings,
            self._line_finished,
            self._job_changed,
        )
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
        self._copying: set[str] = set()
        """The jobs that have reused results yet to record. Those need no slot."""
        self._stopping = False
        self._policy = self._live.current

    def forecast(self, job_id: str) -> Forecast:
        job = self.jobs.get(job_id)
        if job is None:
            return Forecast()
        cause = None if job.paused else self._holds.cause(job_id)
        if cause or job.status != "in_progress":
            return Forecast(waiting=cause)
        forecast = self._recent_forecasts().get(self._slots.planned_as(job_id), Forecast())
        if forecast.waiting_part is None or job.plan is None or len(job.plan.parts) == 1:
            return forecast
        lines = _lines_wait(job.plan.parts[forecast.waiting_part])
        return msgspec.structs.replace(forecast, waiting=f"{lines}, because {forecast.waiting}")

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
        if abs(clock.now() - self._forecasts[0]) > FOLLOW_SECONDS:
            forecasts = self._slots.forecasts()
            if missing := self._slots.snapshot().missing_plugins:
                cause = f"the policy's plug-in {missing[0]} cannot be loaded"
                forecasts = dict.fromkeys(forecasts, Forecast(waiting=cause))
            self._forecasts = clock.now(), forecasts
        return self._forecasts[1]

    async def follow(self) -> None:
        """Reads the changes that any replica has made to the open jobs."""
        news = await self.jobs.news(self._leases_of)
        for number, (job_id, job) in enumerate(news.items(), 1):
            if job:
                self._update(job)
                self._chores.consider(job.id)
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
            self._chores.consider(job.id)
        if news:
            self.feed_alarm.ring()
            if len(self.jobs) > _JOBS_AT_ONCE:
                await asyncio.sleep(_GATHER_SECONDS)

    async def feed(self) -> None:
        """Leases the lines that the scheduler wants next."""
        self._follow_policy()
        for job_id in (*self._holds.review(self.jobs, self._leases), *self._spending.lapsed()):
            if job := self.jobs.get(job_id):
                self._update(job)
                self._forecasts = 0.0, {}
        for asks in self._asks() if self.jobs and not self._holds.store_is_full else ():
            if not self._stopping and await self._lease(asks):
                await asyncio.sleep(0)  # its lines arrive, which changes what is wanted
                self.feed_alarm.ring()
                return

    async def renew(self) -> None:
        """Extends every lease. It waits only for Redis, so a slow blob store cannot delay it."""
        await asyncio.gather(*(lease.renew() for lease in self._leases))

    def _asks(self) -> Iterator[list[_Ask]]:
        """Yields what to lease, most urgent first. Small jobs go together, to save round trips."""
        together: list[_Ask] = []
        for job_id, part, count in self._slots.wanted_lines():
            job = self.jobs.get(job_id)
            is_reading = any(not lease.is_open for lease in self._leases_of.get(job_id, ()))
            if job is None or job.plan is None or is_reading:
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
        for job in filter(None, map(self.jobs.get, list(self._copying))):
            room = _COPIES_AT_ONCE - sum(lease.is_copy for lease in self._leases_of.get(job.id, ()))
            if room >= _COPIES_AT_ONCE // 2 and (parts := _parts_to_copy(job)):
                yield [(job, parts[0], room)]

    def stop(self) -> None:
        """Starts no more leases or chores."""
        self._stopping = self._chores.stopping = True

    async def drain(self, seconds: float) -> None:
        """Gives running lines this long to finish, and then releases every lease."""
        self.stop()
        for end, timeout in ((Lease.wind_down, seconds), (Lease.abort, 4)):
            for lease in self._leases:
                end(lease)
            if self._leases:
                await asyncio.wait(self._leases.values(), timeout=timeout)

    def _follow_policy(self) -> None:
        """Aborts every lease if the rules have changed, since a line gets its pools when leased."""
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
        has_lost_plan = known and known.plan and not job.plan
        if job.stop or has_lost_plan or (job.plan and not job.lines_left):
            self._withdraw(job.id)
        elif job.plan:
            # To the scheduler a held job is paused, so that its slots go to other jobs.
            paused = job.paused or job.id in self._holds.held or self._spending.holds(job)
            is_copying = not paused and _parts_to_copy(job)
            (self._copying.add if is_copying else self._copying.discard)(job.id)
            self._slots.job_changed(
                msgspec.structs.replace(demand_of(job, self._live.current), paused=paused)
            )
            for lease in self._leases_of.get(job.id, ()) if job.paused else ():
                lease.wind_down()

    def _withdraw(self, job_id: str) -> None:
        self._inputs.pop(job_id, None)
        self._copying.discard(job_id)
        for lease in self._leases_of.get(job_id, ()):
            lease.abandon()
        self._slots.job_removed(job_id)

    def _job_changed(self, job: Job | None) -> None:
        """Takes the state that a script has returned, unless `follow` has read a later one."""
        known = job and self.jobs.get(job.id)
        if job and known and not job.end and job.changed_at >= known.changed_at:
            self._update(job)
            self._chores.consider(job.id)

    async def _lease(self, asks: list[_Ask]) -> bool:
        """Returns whether any range was leased."""
        seconds, openings = self._settings.timings.lease, []
        replies = await asyncio.gather(
            *(self._queue.lease(job, part=part, count=n, seconds=seconds) for job, part, n in asks)
        )
        for (job, _, _), (state, grants) in zip(asks, replies, strict=True):
            self._job_changed(state)
            for grant in grants:
                lease = Lease(job, grant, self._context)
                openings.append(opened := asyncio.get_running_loop().create_future())
                self._leases_of.setdefault(job.id, set()).add(lease)
                self._leases[lease] = self._background.start(self._work(job, lease, opened))
                latest = self.jobs.get(job.id)
                if latest is None or latest.stop or latest.paused or self._stopping:
                    lease.abort()
        if openings:
            await asyncio.wait(openings, timeout=_TURN_SECONDS)
        return bool(openings)

    async def _work(self, job: Job, lease: Lease, opened: asyncio.Future[None]) -> None:
        try:
            await self._open(job, lease)
            opened.set_result(None)
            if lease.is_open:
                await lease.work()
        finally:
            del self._leases[lease]
            self._leases_of[job.id].remove(lease)
            if not self._leases_of[job.id]:
                del self._leases_of[job.id]
            if lease.is_copy:
                self.feed_alarm.ring()

    async def _open(self, job: Job, lease: Lease) -> None:
        source = self._inputs.get(job.id) or Input(self._blobs, job)
        if job.id in self.jobs:
            self._inputs[job.id] = source
        try:
            async with asyncio.timeout(self._settings.timings.lease):
                await lease.open(source)
            self._holds.clear(job.id)
        except (StoreUnavailable, TimeoutError) as error:
            cause = str(error) or "The store does not answer."
            self._holds.failed(job.id, f"its input cannot be read. {cause}")
            self._inputs.pop(job.id, None)  # The cached index may be what is damaged.
            if isinstance(error, Damaged):
                # This lease is left to expire, so that the job's other ranges go first.
                log.error("blob_damaged", job=job.public_id, cause=cause)
            else:
                with contextlib.suppress(StoreUnavailable):
                    self._job_changed(await self._queue.release(lease.grant))

    async def _count_spending(self, job: Job, usd: float, ended_at: float) -> None:
        if await self._spending.add(job, usd) and (latest := self.jobs.get(job.id)):
            self._update(latest)
            # The line that took this one's slot has only just begun.
            for lease in self._leases_of.get(job.id, ()):
                lease.wind_down(ended_at - _SAME_MOMENT_SECONDS)

    def _line_finished(self, job_id: str, result: LineResult) -> None:
        job = self.jobs.get(job_id)
        if job and result.usd and job.max_usd is not None:
            self._background.start(self._count_spending(job, result.usd, result.ended_at))
        self._finished_lines += 1
        if self._finished_lines % LINES_PER_FEED == 0:
            self.feed_alarm.ring()


def _parts_to_copy(job: Job) -> list[int]:
    parts = enumerate(job.plan.parts if job.plan else ())
    return [n for n, part in parts if part.is_reused and (not job.ranges or job.ranges[n][0])]


def _lines_wait(part: Part) -> str:
    """Names a part's lines, for a job whose other lines can run."""
    if part.lines == 1:
        return f"line {part.first_line:,} fits no pool that is in service"
    return f"line {part.first_line:,} and {part.lines - 1:,} more fit no pool that is in service"
