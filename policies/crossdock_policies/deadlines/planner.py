"""Plans jobs against their deadlines at least cost.

Each pool is treated as a stream of lines per second. A tenant's jobs claim its fair share of
those streams in deadline order, first where the capacity is already paid for and then, only as far
as a deadline needs, where it costs money. A pool that an autoscaler follows also gives the streams
of endpoints yet to start. Spot pools are planned apart, in `spot.py`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from crossdock_policies import tuning
from crossdock_policies.deadlines.demand import JobState, PlanStep
from crossdock_policies.deadlines.growth import Growth
from crossdock_policies.deadlines.outlook import Outlook, why_starting, why_waiting
from crossdock_policies.deadlines.rivals import fair_shares
from crossdock_policies.deadlines.scaling import Need, Scaling
from crossdock_policies.deadlines.spot import SpotPlan
from crossdock_policies.deadlines.supply import Account, Supply, Unmet, seconds_for, tail_seconds
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.fleet.reach import Reach, ReachOf
from crossdock_policies.policy.schema import Policy

LimitExceeded = Callable[[str, float], tuple[str, float] | None]
"""For a tenant and a time: the limit that it has reached, and the seconds until that lifts."""


class DeadlinePlan:
    """One plan for all jobs: which are urgent, which may use metered pools, and when each ends."""

    def __init__(
        self,
        jobs: Iterable[JobState],
        reach_of: ReachOf,
        exceeded: LimitExceeded,
        scaling: Scaling,
        policy: Policy,
        now: float,
    ) -> None:
        self._growth = {name: Growth(scale, now) for name, scale in scaling.autoscaled(now).items()}
        self.needs = defaultdict(Need, {name: g.need for name, g in self._growth.items()})
        self._reach_of, self._exceeded, self._scaling, self._now = reach_of, exceeded, scaling, now
        self._tenants = policy.tenants
        self._booked: dict[Account, float] = defaultdict(float)
        """For each pool, the seconds that earlier deadlines take."""
        self._booked_with_spot: dict[Account, float] = defaultdict(float)
        self._promised_seconds: dict[str, float] = defaultdict(float)
        self._endpoint_seconds: dict[str, float] = defaultdict(float)
        jobs = sorted(jobs, key=lambda job: job.demand.deadline)
        idle = {name for name in {j.demand.tenant for j in jobs} if exceeded(name, now)}
        self._shares = fair_shares(jobs, reach_of, policy, idle)
        # This comes first, because a job also gains from the endpoints that later jobs request.
        left = (
            self._use_paid_pools(*part, share.lines_due) for part, share in self._shares.items()
        )
        unmet = [each for each in left if each]
        self._spot = SpotPlan(unmet, self._growth, now)
        for each in unmet:
            deferral = self._spot.deferrals.get((each.job, each.part))
            if deferral is None:
                self._add_needs(each.job, each.part, each.lines, each.doubtful, each.others)
            elif deferral.is_sampled and (growth := self._growth.get(deferral.supply.pool.name)):
                growth.ask_for(1)  # The job's first lines are timed on this endpoint.
        outlooks = [self._book(job) for job in jobs]
        _mark_urgent(outlooks)
        _share_turns(outlooks, now)
        self.outlooks = {outlook.job.demand.id: outlook for outlook in outlooks}

    def _book(self, job: JobState) -> Outlook:
        outlook = Outlook(job, self._now)
        if job.demand.paused:
            outlook.waiting = "the job is paused"
            return outlook
        window = max(job.demand.deadline - self._now, 1e-3)
        for index, part in enumerate(job.demand.parts):
            if part.lines_left > 0:
                self._book_part(outlook, index, window)
        if exceeded := self._exceeded(job.demand.tenant, self._now):
            outlook.waiting = outlook.waiting or exceeded[0]
        tenant = self._tenants.get(job.demand.tenant)
        if tenant and (per_minute := tenant.tokens_per_minute):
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
        rented = self._spot.pools.get((job, index), ())
        spot = [s for s in supplies if s.pool.name in rented]
        certain = self._choose(
            outlook, index, [s for s in supplies if not s.pool.settings.is_spot], window
        )
        chosen = certain + [s for s in spot if s.endpoints or s.coming]
        seconds = seconds_for(lines, certain, self._booked)
        if spot:
            outlook.metered_pools.setdefault(index, set()).update(rented)
            outlook.rents_spot, outlook.needs_spot = True, outlook.needs_spot or seconds > window
            outlook.is_on_fallback |= (job, index) not in self._spot.deferrals
            _book_until(self._booked, certain, min(seconds, window))
            seconds = seconds_for(lines, chosen, self._booked_with_spot)
        self._note_steps(outlook, index, [*certain, *spot])
        if not chosen:
            if outlook.waiting is None:
                outlook.waiting = self._why_no_endpoint(reach.pools) or why_waiting(reach)
                outlook.waiting_part = index
            return
        if not any(supply.endpoints for supply in chosen):
            held_up = self._why_no_endpoint(supply.pool for supply in certain)
            # To wait for spot capacity, or for the fallback, is the plan and not a delay.
            outlook.starting = held_up or (None if spot else why_starting(chosen))
        outlook.pools.update(supply.pool.name for supply in chosen)
        outlook.measured &= any(supply.measured for supply in chosen)
        outlook.seconds_alone += seconds_for(lines, chosen, defaultdict(float))
        if seconds > outlook.seconds_in_order:
            outlook.seconds_in_order, outlook.supplies = seconds, supplies
        # Near a deadline the estimate is as coarse as one slow line and one progress report.
        uncertainty = max(job.longest_line, tail_seconds(chosen)) + 2 * tuning.PLAN_SECONDS
        outlook.slack = min(outlook.slack, window * tuning.URGENT_ABOVE - seconds - uncertainty)
        outlook.at_risk |= outlook.slack < 0
        outlook.longest_hold = max(outlook.longest_hold, job.longest_hold(index, chosen[0].pool))
        if seconds - uncertainty > window * (
            tuning.HOPELESS_ABOVE if job.longest_line else tuning.SURELY_LATE_ABOVE
        ):
            outlook.hopeless = True
            return
        _book_until(self._booked_with_spot, chosen, seconds)
        if not spot:
            _book_until(self._booked, chosen, seconds)

    def _choose(
        self, outlook: Outlook, index: int, supplies: list[Supply], window: float
    ) -> list[Supply]:
        """Returns the pools that are paid for, and the metered ones that the deadline needs."""
        job, lines = outlook.job, outlook.job.demand.parts[index].lines_left
        able = [s for s in supplies if s.endpoints or s.coming]
        chosen = [s for s in able if not s.pool.metered]
        if deferral := self._spot.deferrals.get((job, index)):
            outlook.metered_pools[index] = (
                {deferral.supply.pool.name} if deferral.is_sampled else set()
            )
            return [*chosen, deferral.supply]
        metered = [s for s in able if s.pool.metered]
        down = [s for s in supplies if s.own and not s.pool.metered and s not in able]
        if (
            down
            and seconds_for(lines, metered, self._booked) < window * tuning.WAIT_FOR_REPAIR_BELOW
        ):
            metered = []  # there is still time to wait for the pool that is already paid for
        while metered and seconds_for(lines, chosen, self._booked) > _safe_seconds(window, chosen):
            outlook.at_risk |= bool(chosen)
            chosen.append(metered.pop(0))
        free = [supply for supply in chosen if not supply.pool.metered]
        guessing = free and not any(supply.measured for supply in free)
        if not (guessing and self._now - job.known_since < window * tuning.MEASURE_FIRST_BELOW):
            outlook.metered_pools[index] = {s.pool.name for s in chosen if s.pool.metered}
        return chosen

    def _note_steps(self, outlook: Outlook, index: int, supplies: list[Supply]) -> None:
        deferral = self._spot.deferrals.get((outlook.job, index))
        for supply in supplies:
            name, settings = supply.pool.name, supply.pool.settings
            count = math.ceil(supply.endpoints + sum(each for _, each in supply.coming))
            is_deferred = deferral is not None and deferral.supply is supply
            starts_at = self._now + deferral.seconds if deferral and is_deferred else None
            billing = "per_token" if settings.usd_per_million_tokens else settings.billing
            outlook.steps.setdefault(name, PlanStep(name, billing, count, starts_at))

    def _why_no_endpoint(self, pools: Iterable[PoolState]) -> str | None:
        growths = (self._growth[pool.name] for pool in pools if pool.name in self._growth)
        return next(filter(None, (growth.why_no_endpoint for growth in growths)), None)

    def _use_paid_pools(self, job: JobState, index: int, lines: float) -> Unmet | None:
        reach = self._reach_of(job.demand.kind_of(job.demand.parts[index]))
        supplies = sorted(self._supplies(job, index, reach), key=lambda supply: supply.own)
        paid = [supply for supply in supplies if not supply.pool.metered]
        spot = [s for s in supplies if s.pool.metered and s.pool.settings.is_spot]
        others = [s for s in supplies if s.pool.metered and not s.pool.settings.is_spot]
        lines, doubtful = self._add_needs(job, index, lines, 0.0, paid)
        return Unmet(job, index, lines, doubtful, spot, others) if lines > 1e-6 else None

    def _add_needs(
        self, job: JobState, index: int, lines: float, doubtful: float, supplies: list[Supply]
    ) -> tuple[float, float]:
        """Adds the endpoints that these pools need for the lines. Returns the lines left over."""
        window = max(job.demand.deadline - self._now, 1e-3) * tuning.PAY_ABOVE
        reach = self._reach_of(job.demand.kind_of(job.demand.parts[index]))
        for supply in supplies:
            pool, slots = supply.pool, supply.pool.settings.max_concurrency
            if lines <= 1e-6:
                break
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
                return 0.0, 0.0  # scaling this pool up comes before scaling a more expensive one
        return lines, doubtful

    def _growth_for(self, pool: PoolState, reach: Reach) -> Growth | None:
        """More endpoints do not help a job whose model or revision the pool fails to serve."""
        growth = self._growth.get(pool.name)
        if growth is None or pool not in reach.own_pools:
            return None
        lacks_revision = reach.kind.revision and (pool.up or not pool.may_have(reach.kind.revision))
        is_out = pool.outage(reach.kind) or lacks_revision
        failing = is_out and not any(group.pool is pool for group in reach.groups)
        return None if failing else growth

    def _supplies(self, job: JobState, index: int, reach: Reach) -> list[Supply]:
        """Returns the capacity that each eligible pool could give the job, cheapest first."""
        supplies = []
        model = job.demand.parts[index].model
        for pool in sorted(reach.pools, key=lambda p: p.cost_rank(model)):
            spare = pool.spare
            if pool.serves_chat and pool.up and not pool.metered:
                # Slots that are idle tonight are not those that a job has in the morning.
                chat = self._scaling.of(pool).chat_until(job.demand.deadline, self._now)
                spare = min(spare, 1 - chat / pool.up)
            if job.demand.eval and pool.slots:
                spare = min(spare, pool.batch_allowance(protected=True) / pool.slots)
            up = sum(group.up for group in reach.groups if group.pool is pool) * max(spare, 1e-4)
            if growth := self._growth_for(pool, reach):
                coming, (seconds, _, measured) = growth.coming(job), growth.line_seconds(job, index)
            else:
                coming, (seconds, measured) = [], job.line_seconds(index, pool)
            supplies.append(Supply(pool, pool in reach.own_pools, up, coming, seconds, measured))
        return supplies


def _share_turns(outlooks: list[Outlook], now: float) -> None:
    """Works out the time that each job takes if it is not urgent, and so takes turns."""
    by_pools: dict[tuple[str, frozenset[str]], list[Outlook]] = defaultdict(list)
    for outlook in outlooks:
        if not outlook.waiting:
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
            window = outlook.job.demand.deadline - now
            if outlook.seconds_in_order <= window:  # it would turn urgent before it was late
                shared = min(shared, window)
            outlook.seconds_in_turns = shared


def _safe_seconds(window: float, supplies: list[Supply]) -> float:
    """Returns the time that a job may take. The margin applies to running time, not to start-up."""
    if starts := [at for supply in supplies for at, _ in supply.coming]:
        wait = min(window, max(starts))
        return wait + (window - wait) * tuning.GROW_ABOVE
    return window * tuning.PAY_ABOVE


def _book_until(booked: dict[Account, float], supplies: list[Supply], seconds: float) -> None:
    flowing = seconds - tail_seconds(supplies)
    for supply in supplies:
        booked[supply.account] = max(booked[supply.account], flowing)


def _mark_urgent(outlooks: list[Outlook]) -> None:
    """Marks the jobs at risk as urgent, with their tenant's earlier jobs on the same pools.

    Jobs on spot capacity run in deadline order too, because that puts the fallback off longest.
    """
    contended: dict[str, set[str]] = defaultdict(set)
    blocked: dict[str, float] = defaultdict(float)  # by the lines of jobs that are due later
    for outlook in reversed(outlooks):
        outlook.at_risk |= outlook.slack < min((blocked[p] for p in outlook.pools), default=0.0)
        for pool in outlook.pools:
            blocked[pool] = max(blocked[pool], outlook.longest_hold)
        own = contended[outlook.job.demand.tenant]
        if not outlook.hopeless and (outlook.at_risk or outlook.rents_spot or outlook.pools & own):
            outlook.urgent = True
            own |= outlook.pools
