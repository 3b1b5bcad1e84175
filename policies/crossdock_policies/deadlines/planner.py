"""Plans jobs against their deadlines at least cost.

Each pool is treated as a stream of lines per second. Jobs claim those streams in deadline order,
first where the capacity is already paid for and then, only as far as a deadline needs, where it
costs money.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from crossdock_policies import tuning
from crossdock_policies.deadlines.demand import Forecast, JobState
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.fleet.reach import Reach, ReachOf


class TenantLimits(Protocol):
    def exceeded(self, tenant: str, now: float) -> tuple[str, float] | None: ...
    def per_minute(self, tenant: str) -> int | None: ...


class _Supply(NamedTuple):
    pool: PoolState
    own: bool
    lines_per_second: float
    line_seconds: float
    measured: bool


@dataclass(slots=True)
class Outlook:
    job: JobState
    urgent: bool = False
    metered_pools: dict[int, set[str]] = field(default_factory=dict)
    forecast: Forecast = field(default_factory=Forecast)
    pools: set[str] = field(default_factory=set)
    seconds_alone: float = 0.0
    """If no other job ran."""
    seconds_in_order: float = 0.0
    """If jobs ran in deadline order."""
    measured: bool = True
    at_risk: bool = False
    hopeless: bool = False
    waiting: str | None = None


class DeadlinePlan:
    def __init__(
        self, jobs: Iterable[JobState], reach_of: ReachOf, limits: TenantLimits, now: float
    ) -> None:
        self.needed_endpoints: dict[str, float] = defaultdict(float)
        self._reach_of, self._limits, self._now = reach_of, limits, now
        self._booked: dict[str, float] = defaultdict(float)
        """For each pool, the seconds that earlier deadlines take."""
        self._promised_seconds: dict[str, float] = defaultdict(float)
        self._endpoint_seconds: dict[str, float] = defaultdict(float)
        outlooks = [self._book(job) for job in sorted(jobs, key=lambda job: job.demand.deadline)]
        _mark_urgent(outlooks)
        self._forecast(outlooks)
        self.outlooks = {outlook.job.demand.id: outlook for outlook in outlooks}

    def _book(self, job: JobState) -> Outlook:
        outlook = Outlook(job)
        if job.demand.paused:
            outlook.waiting = "the job is paused"
            return outlook
        window = max(job.demand.deadline - self._now, 1e-3)
        for index, part in enumerate(job.demand.parts):
            if part.lines_left > 0:
                self._book_part(outlook, index, window)
        if exceeded := self._limits.exceeded(job.demand.tenant, self._now):
            outlook.waiting = outlook.waiting or exceeded[0]
        if per_minute := self._limits.per_minute(job.demand.tenant):
            tokens = sum(
                part.lines_left * (part.prompt_tokens + job.output_tokens(index))
                for index, part in enumerate(job.demand.parts)
            )
            least = (tokens / per_minute - 1) * 60
            outlook.seconds_in_order = max(outlook.seconds_in_order, least)
            outlook.seconds_alone = max(outlook.seconds_alone, least)
        return outlook

    def _book_part(self, outlook: Outlook, index: int, window: float) -> None:
        job = outlook.job
        lines = job.demand.parts[index].lines_left
        reach = self._reach_of(job.demand.kind_of(job.demand.parts[index]))
        supplies = _supplies(job, index, reach)
        self._note_need(lines, supplies, window)
        chosen = [s for s in supplies if s.lines_per_second and not s.pool.metered]
        metered = [s for s in supplies if s.lines_per_second and s.pool.metered]
        down = [s for s in supplies if s.own and not s.pool.metered and not s.lines_per_second]
        if down and _seconds(lines, metered, self._booked) < window * tuning.WAIT_FOR_REPAIR_BELOW:
            metered = []  # there is still time to wait for the pool that is already paid for
        seconds = _seconds(lines, chosen, self._booked)
        while metered and seconds > window * tuning.PAY_ABOVE:
            outlook.at_risk |= bool(chosen)
            chosen.append(metered.pop(0))
            seconds = _seconds(lines, chosen, self._booked)
        free = [supply for supply in chosen if not supply.pool.metered]
        guessing = free and not any(supply.measured for supply in free)
        if not (guessing and self._now - job.known_since < window * tuning.MEASURE_FIRST_BELOW):
            outlook.metered_pools[index] = {s.pool.name for s in chosen if s.pool.metered}
        if not chosen:
            outlook.waiting = outlook.waiting or _why_waiting(reach)
            return
        outlook.pools.update(supply.pool.name for supply in chosen)
        outlook.measured &= any(supply.measured for supply in chosen)
        outlook.seconds_alone += _seconds(lines, chosen, defaultdict(float))
        outlook.seconds_in_order = max(outlook.seconds_in_order, seconds)
        # Near a deadline the estimate is as coarse as one slow line and one progress report.
        uncertainty = max(job.longest_line, _tail(chosen)) + tuning.REPORT_SECONDS
        outlook.at_risk |= seconds + uncertainty > window * tuning.URGENT_ABOVE
        if seconds - uncertainty > window * (
            tuning.HOPELESS_ABOVE if job.longest_line else tuning.SURELY_LATE_ABOVE
        ):
            outlook.hopeless = True
            return
        flowing = seconds - _tail(chosen)
        for supply in chosen:
            self._booked[supply.pool.name] = max(self._booked[supply.pool.name], flowing)

    def _note_need(self, lines: float, supplies: list[_Supply], window: float) -> None:
        """Count the endpoints that own pools need for the lines that backfill will not take."""
        window *= tuning.PAY_ABOVE
        for supply in sorted(supplies, key=lambda s: (s.pool.metered, s.own)):
            pool = supply.pool
            if lines <= 1e-6:
                return
            if supply.own:
                self._endpoint_seconds[pool.name] += (
                    lines * supply.line_seconds / pool.settings.max_concurrency
                )
                needed = self._endpoint_seconds[pool.name] / max(window, supply.line_seconds)
                least = 0.0 if pool.up else 1.0
                self.needed_endpoints[pool.name] = max(
                    self.needed_endpoints[pool.name], needed, least
                )
            if supply.lines_per_second:
                seconds = min(
                    lines / supply.lines_per_second, window - self._promised_seconds[pool.name]
                )
                self._promised_seconds[pool.name] += max(0.0, seconds)
                lines -= max(0.0, seconds) * supply.lines_per_second
            elif supply.own and not pool.groups:
                return  # scaling this pool up comes before scaling a dearer one

    def _forecast(self, outlooks: list[Outlook]) -> None:
        by_pools: dict[frozenset[str], list[Outlook]] = defaultdict(list)
        for outlook in outlooks:
            if outlook.waiting:
                outlook.forecast = Forecast(waiting=outlook.waiting)
            else:
                by_pools[frozenset(outlook.pools)].append(outlook)
        for rivals in by_pools.values():
            # Jobs that are not urgent share what the urgent ones leave, so the small end first.
            ahead = sum(outlook.seconds_alone for outlook in rivals if outlook.urgent)
            sharing = sorted((o for o in rivals if not o.urgent), key=lambda o: o.seconds_alone)
            for position, outlook in enumerate(sharing):
                alone = outlook.seconds_alone
                shared = min(
                    ahead + alone * (len(sharing) - position),
                    alone * tuning.FAIR_START_EVERY * len(sharing),
                )
                ahead += alone
                window = outlook.job.demand.deadline - self._now
                if outlook.seconds_in_order <= window:  # it would turn urgent before it was late
                    shared = min(shared, window)
                self._set_forecast(outlook, shared)
            for outlook in rivals:
                if outlook.urgent:
                    self._set_forecast(outlook, outlook.seconds_in_order)

    def _set_forecast(self, outlook: Outlook, seconds: float) -> None:
        window = outlook.job.demand.deadline - self._now
        if outlook.measured:
            outlook.forecast = Forecast(self._now + seconds, seconds <= window)
        elif outlook.seconds_in_order > window * tuning.SURELY_LATE_ABOVE:
            outlook.forecast = Forecast(on_time=False)


def _supplies(job: JobState, index: int, reach: Reach) -> list[_Supply]:
    """What each of the reach's pools could give the job, cheapest first."""
    supplies = []
    model = job.demand.parts[index].model
    for pool in sorted(reach.pools, key=lambda p: p.cost_rank(model)):
        endpoints = sum(group.up for group in reach.groups if group.pool is pool)
        spare = pool.spare
        if job.demand.eval and pool.slots:
            spare = min(spare, pool.batch_allowance(unpreemptible=True) / pool.slots)
        slots = endpoints * pool.settings.max_concurrency * max(spare, 1e-4)
        seconds, measured = job.line_seconds(index, pool)
        supplies.append(_Supply(pool, pool in reach.own_pools, slots / seconds, seconds, measured))
    return supplies


def _seconds(lines: float, supplies: list[_Supply], booked: dict[str, float]) -> float:
    """When `lines` would be done, if each pool joins in once its earlier bookings end."""
    finish = math.inf
    rate = 0.0
    for supply in sorted(supplies, key=lambda supply: booked[supply.pool.name]):
        if booked[supply.pool.name] >= finish:
            break
        lines += supply.lines_per_second * booked[supply.pool.name]
        rate += supply.lines_per_second
        finish = lines / rate
    return finish + _tail(supplies)


def _tail(supplies: list[_Supply]) -> float:
    """The last line takes its own time, however many slots there are."""
    return min((supply.line_seconds for supply in supplies), default=0.0)


def _mark_urgent(outlooks: list[Outlook]) -> None:
    """A tight deadline holds only if the earlier ones on its pools also run in order."""
    contended: set[str] = set()
    for outlook in reversed(outlooks):
        if not outlook.hopeless and (outlook.at_risk or outlook.pools & contended):
            outlook.urgent = True
            contended |= outlook.pools


def _why_waiting(reach: Reach) -> str:
    if reach.refusal is not None:
        return reach.refusal[1]
    for pool in reach.pools:
        if outage := pool.outage(reach.kind.model):
            return f"pool {pool.name!r} is out for {reach.kind.model!r}: {outage.cause}"
    pool = reach.pools[0]
    if not pool.groups:
        return f"pool {pool.name!r} has no endpoints"
    return (
        f"pool {pool.name!r} has no healthy endpoint for {reach.kind.model!r} that is not draining"
    )
