"""Plans jobs against their deadlines at least cost.

Each pool is treated as a stream of lines per second. A tenant's jobs claim its fair share of
those streams in deadline order, first where the capacity is already paid for and then, only as far
as a deadline needs, where it costs money. A pool that an autoscaler follows also gives the streams
of endpoints yet to start.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from crossdock_policies import tuning
from crossdock_policies.deadlines.demand import Forecast, JobState
from crossdock_policies.deadlines.growth import Growth
from crossdock_policies.deadlines.rivals import fair_shares
from crossdock_policies.deadlines.scaling import Need, Scaling
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.fleet.reach import Reach, ReachOf
from crossdock_policies.policy.durations import format_duration
from crossdock_policies.policy.schema import Policy


class TenantLimits(Protocol):
    """The tenants' token limits, which can delay their jobs."""

    def exceeded(self, tenant: str, now: float) -> tuple[str, float] | None: ...
    def per_minute(self, tenant: str) -> int | None: ...


class _Supply(NamedTuple):
    pool: PoolState
    own: bool
    endpoints: float
    """The healthy endpoints, less the share that chat uses."""
    coming: list[tuple[float, float]]
    """(Seconds until ready, endpoints) for the endpoints that are starting."""
    line_seconds: float
    measured: bool
    tenant: str | None = None
    """Set if tenants share the pool by weight. Other pools are booked in deadline order."""
    fraction: float = 1.0

    @property
    def account(self) -> "_Account":
        return self.pool.name, self.tenant

    def streams(self) -> list[tuple[float, float]]:
        """Returns (start in seconds, lines per second) for present and future endpoints."""
        each = self.fraction * self.pool.settings.max_concurrency / self.line_seconds
        return [(at, count * each) for at, count in ((0.0, self.endpoints), *self.coming) if count]


_Account = tuple[str, str | None]


@dataclass(slots=True)
class Outlook:
    """The plan's result for one job."""

    job: JobState
    urgent: bool = False
    metered_pools: dict[int, set[str]] = field(default_factory=dict)
    forecast: Forecast = field(default_factory=Forecast)
    pools: set[str] = field(default_factory=set)
    seconds_alone: float = 0.0
    """The time that the job would take if no other job of its tenant ran."""
    seconds_in_order: float = 0.0
    """The time that the job would take if jobs ran in deadline order."""
    measured: bool = True
    at_risk: bool = False
    hopeless: bool = False
    waiting: str | None = None
    waiting_part: int | None = None
    supplies: list[_Supply] = field(default_factory=list)
    """The pools that could run its slowest part."""
    is_rate_limited: bool = False
    starting: str | None = None
    """Why the job waits, while every endpoint that could run it is still starting."""
    slack: float = math.inf
    """How long it could wait for slots before it would be at risk."""
    longest_hold: float = 0.0


class DeadlinePlan:
    """One plan for all jobs: which are urgent, which may use metered pools, and when each ends."""

    def __init__(
        self,
        jobs: Iterable[JobState],
        reach_of: ReachOf,
        limits: TenantLimits,
        scaling: Scaling,
        policy: Policy,
        now: float,
    ) -> None:
        self._growth = {name: Growth(scale, now) for name, scale in scaling.autoscaled(now).items()}
        self.needs = defaultdict(Need, {name: g.need for name, g in self._growth.items()})
        self._reach_of, self._limits, self._now = reach_of, limits, now
        self._booked: dict[_Account, float] = defaultdict(float)
        """For each pool, the seconds that earlier deadlines take."""
        self._promised_seconds: dict[str, float] = defaultdict(float)
        self._endpoint_seconds: dict[str, float] = defaultdict(float)
        jobs = sorted(jobs, key=lambda job: job.demand.deadline)
        idle = {name for name in {j.demand.tenant for j in jobs} if limits.exceeded(name, now)}
        self._shares = fair_shares(jobs, reach_of, policy, idle)
        # This comes first, because a job also gains from the endpoints that later jobs request.
        for (job, index), share in self._shares.items():
            self._note_need(job, index, share.lines_due)
        outlooks = [self._book(job) for job in jobs]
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
            outlook.is_rate_limited = least > window
            outlook.seconds_in_order = max(outlook.seconds_in_order, least)
            outlook.seconds_alone = max(outlook.seconds_alone, least)
        return outlook

    def _book_part(self, outlook: Outlook, index: int, window: float) -> None:
        job = outlook.job
        lines = job.demand.parts[index].lines_left
        reach = self._reach_of(job.demand.kind_of(job.demand.parts[index]))
        share = self._shares[job, index]
        supplies = [
            supply._replace(tenant=job.demand.tenant, fraction=share.fraction)
            if supply.pool is share.pool or not supply.pool.metered
            else supply
            for supply in self._supplies(job, index, reach)
        ]
        able = [s for s in supplies if s.endpoints or s.coming]
        chosen = [s for s in able if not s.pool.metered]
        metered = [s for s in able if s.pool.metered]
        down = [s for s in supplies if s.own and not s.pool.metered and s not in able]
        if down and _seconds(lines, metered, self._booked) < window * tuning.WAIT_FOR_REPAIR_BELOW:
            metered = []  # there is still time to wait for the pool that is already paid for
        seconds = _seconds(lines, chosen, self._booked)
        while metered and seconds > _safe_seconds(window, chosen):
            outlook.at_risk |= bool(chosen)
            chosen.append(metered.pop(0))
            seconds = _seconds(lines, chosen, self._booked)
        free = [supply for supply in chosen if not supply.pool.metered]
        guessing = free and not any(supply.measured for supply in free)
        if not (guessing and self._now - job.known_since < window * tuning.MEASURE_FIRST_BELOW):
            outlook.metered_pools[index] = {s.pool.name for s in chosen if s.pool.metered}
        if not chosen:
            if outlook.waiting is None:
                outlook.waiting = self._why_no_endpoint(reach.pools) or _why_waiting(reach)
                outlook.waiting_part = index
            return
        if not any(supply.endpoints for supply in chosen):
            held_up = self._why_no_endpoint(supply.pool for supply in chosen)
            outlook.starting = held_up or _why_starting(chosen)
        outlook.pools.update(supply.pool.name for supply in chosen)
        outlook.measured &= any(supply.measured for supply in chosen)
        outlook.seconds_alone += _seconds(lines, chosen, defaultdict(float))
        if seconds > outlook.seconds_in_order:
            outlook.seconds_in_order, outlook.supplies = seconds, supplies
        # Near a deadline the estimate is as coarse as one slow line and one progress report.
        uncertainty = max(job.longest_line, _tail(chosen)) + 2 * tuning.PLAN_SECONDS
        outlook.slack = min(outlook.slack, window * tuning.URGENT_ABOVE - seconds - uncertainty)
        outlook.at_risk |= outlook.slack < 0
        outlook.longest_hold = max(outlook.longest_hold, job.longest_hold(index, chosen[0].pool))
        if seconds - uncertainty > window * (
            tuning.HOPELESS_ABOVE if job.longest_line else tuning.SURELY_LATE_ABOVE
        ):
            outlook.hopeless = True
            return
        flowing = seconds - _tail(chosen)
        for supply in chosen:
            self._booked[supply.account] = max(self._booked[supply.account], flowing)

    def _why_no_endpoint(self, pools: Iterable[PoolState]) -> str | None:
        growths = (self._growth[pool.name] for pool in pools if pool.name in self._growth)
        return next(filter(None, (growth.why_no_endpoint for growth in growths)), None)

    def _note_need(self, job: JobState, index: int, lines: float) -> None:
        """Adds the endpoints that the lane's own pools need for the lines that backfill leaves."""
        window = max(job.demand.deadline - self._now, 1e-3) * tuning.PAY_ABOVE
        reach = self._reach_of(job.demand.kind_of(job.demand.parts[index]))
        doubtful = 0.0
        for supply in sorted(
            self._supplies(job, index, reach), key=lambda s: (s.pool.metered, s.own)
        ):
            pool, slots = supply.pool, supply.pool.settings.max_concurrency
            if lines <= 1e-6:
                return
            if growth := self._growth_for(pool, reach):
                lines = growth.add(job, index, lines, doubtful, supply.endpoints)
                continue
            if supply.own:
                self._endpoint_seconds[pool.name] += lines * supply.line_seconds / slots
                needed = self._endpoint_seconds[pool.name] / max(window, supply.line_seconds)
                need = self.needs[pool.name]
                need.endpoints = max(need.endpoints, needed, 0.0 if pool.up else 1.0)
            if rate := supply.endpoints * slots / supply.line_seconds:
                seconds = max(0.0, min(lines / rate, window - self._promised_seconds[pool.name]))
                self._promised_seconds[pool.name] += seconds
                lines -= seconds * rate
                doubtful += seconds * rate * (tuning.GROW_ABOVE / tuning.PAY_ABOVE - 1)
            elif supply.own and not pool.groups:
                return  # scaling this pool up comes before scaling a more expensive one

    def _growth_for(self, pool: PoolState, reach: Reach) -> Growth | None:
        """More endpoints do not help a job whose model fails on the pool."""
        growth = self._growth.get(pool.name)
        if growth is None or pool not in reach.own_pools:
            return None
        failing = pool.outage(reach.kind) and not any(g.pool is pool for g in reach.groups)
        return None if failing else growth

    def _supplies(self, job: JobState, index: int, reach: Reach) -> list[_Supply]:
        """Returns the capacity that each eligible pool could give the job, cheapest first."""
        supplies = []
        model = job.demand.parts[index].model
        for pool in sorted(reach.pools, key=lambda p: p.cost_rank(model)):
            spare = pool.spare
            if job.demand.eval and pool.slots:
                spare = min(spare, pool.batch_allowance(protected=True) / pool.slots)
            up = sum(group.up for group in reach.groups if group.pool is pool) * max(spare, 1e-4)
            if growth := self._growth_for(pool, reach):
                coming, (seconds, _, measured) = growth.coming(job), growth.line_seconds(job, index)
            else:
                coming, (seconds, measured) = [], job.line_seconds(index, pool)
            supplies.append(_Supply(pool, pool in reach.own_pools, up, coming, seconds, measured))
        return supplies

    def _forecast(self, outlooks: list[Outlook]) -> None:
        by_pools: dict[tuple[str, frozenset[str]], list[Outlook]] = defaultdict(list)
        for outlook in outlooks:
            if outlook.waiting:
                outlook.forecast = Forecast(None, None, outlook.waiting, outlook.waiting_part)
            else:
                by_pools[outlook.job.demand.tenant, frozenset(outlook.pools)].append(outlook)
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
        on_time: bool | None
        if outlook.measured:
            finish_at, on_time = self._now + seconds, seconds <= window
        else:
            is_late = outlook.seconds_in_order > window * tuning.SURELY_LATE_ABOVE
            finish_at, on_time = None, False if is_late else None
        why_late = _why_late(outlook, window) if on_time is False else ""
        outlook.forecast = Forecast(finish_at, on_time, outlook.starting, None, why_late)


def _safe_seconds(window: float, supplies: list[_Supply]) -> float:
    """Returns the time that a job may take. The margin applies to running time, not to start-up."""
    if starts := [at for supply in supplies for at, _ in supply.coming]:
        wait = min(window, max(starts))
        return wait + (window - wait) * tuning.GROW_ABOVE
    return window * tuning.PAY_ABOVE


def _seconds(lines: float, supplies: list[_Supply], booked: dict[_Account, float]) -> float:
    """Returns the seconds until `lines` are done, if each pool joins when its bookings end."""
    finish = math.inf
    rate = 0.0
    for begins, lines_per_second in sorted(
        (max(at, booked[s.account]), flow) for s in supplies for at, flow in s.streams()
    ):
        if begins >= finish:
            break
        lines += lines_per_second * begins
        rate += lines_per_second
        finish = lines / rate
    return finish + _tail(supplies)


def _tail(supplies: list[_Supply]) -> float:
    """The last line takes its own time, however many slots there are."""
    return min((supply.line_seconds for supply in supplies), default=0.0)


def _mark_urgent(outlooks: list[Outlook]) -> None:
    """Marks the jobs at risk as urgent, with their tenant's earlier jobs on the same pools."""
    contended: dict[str, set[str]] = defaultdict(set)
    blocked: dict[str, float] = defaultdict(float)  # by the lines of jobs that are due later
    for outlook in reversed(outlooks):
        outlook.at_risk |= outlook.slack < min((blocked[p] for p in outlook.pools), default=0.0)
        for pool in outlook.pools:
            blocked[pool] = max(blocked[pool], outlook.longest_hold)
        own = contended[outlook.job.demand.tenant]
        if not outlook.hopeless and (outlook.at_risk or outlook.pools & own):
            outlook.urgent = True
            own |= outlook.pools


def _why_starting(supplies: list[_Supply]) -> str:
    seconds, name = min((at, supply.pool.name) for supply in supplies for at, _ in supply.coming)
    when = f"in about {format_duration(round(seconds))}" if seconds >= 1 else "now"
    return f"pool {name!r} is starting, and its first endpoint is due {when}"


def _why_late(outlook: Outlook, window: float) -> str:
    """Names what takes the most capacity from the job, or else says that there is too little."""
    if outlook.is_rate_limited:
        return "its tenant's tokens_per_minute does not allow its lines in time"
    if outlook.seconds_alone <= window:
        return "jobs with earlier deadlines take its slots"
    lost: list[tuple[float, str]] = []
    for supply in outlook.supplies:
        pool, slots = supply.pool, supply.pool.settings.max_concurrency
        up, spare, count = pool.up, pool.spare, sum(1 for _ in pool.endpoints())
        name, others = f"pool {pool.name!r}", 1 - supply.fraction
        lost += [
            (
                slots * (count - up),
                f"{count - up} of {count} endpoints of {name} are out of service",
            ),
            (slots * up * (1 - spare), f"chat takes {1 - spare:.0%} of the slots of {name}"),
            (slots * up * spare * others, f"other tenants' jobs take {others:.0%} of {name}"),
        ]
    left = sum(s.endpoints * s.fraction * s.pool.settings.max_concurrency for s in outlook.supplies)
    taken = sum(slots for slots, _ in lost)
    # Losing a slot is the cause only if the job would be on time with all of them.
    if (taken and outlook.seconds_alone * left / (left + taken) <= window) or taken > left:
        return max(lost)[1]
    return "at their measured speed, its pools cannot run the remaining lines by the deadline"


def _why_waiting(reach: Reach) -> str:
    if reach.refusal is not None:
        return reach.refusal[1]
    for pool in reach.pools:
        if outage := pool.outage(reach.kind):
            return f"pool {pool.name!r} is ejected for {reach.kind.model!r}: {outage.cause}"
    pool = reach.pools[0]
    if not pool.groups:
        return f"pool {pool.name!r} has no endpoints"
    return (
        f"pool {pool.name!r} has no healthy endpoint for {reach.kind.model!r} that is not draining"
    )
