"""The active jobs and their current plan."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import count

import msgspec

from crossdock_policies import capacity, tuning
from crossdock_policies.claim import Claim
from crossdock_policies.deadlines.bundles import Bundle, likeness
from crossdock_policies.deadlines.demand import Forecast, JobDemand, JobPlan, JobState
from crossdock_policies.deadlines.line_times import LineTimes
from crossdock_policies.deadlines.planner import DeadlinePlan, LimitExceeded
from crossdock_policies.deadlines.scaling import Scaling
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.fleet.reach import ReachOf


def _terms(demand: JobDemand) -> tuple[object, ...]:
    return demand.deadline, demand.paused, demand.pool, [part.allowed for part in demand.parts]


class ActiveJobs:
    """The jobs that have not ended, and the deadline plan that was last made for them."""

    def __init__(self, fleet: Fleet, reach_of: ReachOf, exceeded: LimitExceeded) -> None:
        self._fleet = fleet
        self._reach_of = reach_of
        self.active: dict[str, JobState] = {}
        """The units of planning. Each is one job, or a bundle of similar jobs."""
        self._bundles: dict[Hashable, Bundle] = {}
        self._bundle_of: dict[str, Bundle] = {}
        self._apart: Counter[str] = Counter()
        self._serial = count()
        self.scaling = Scaling(fleet)
        self._exceeded = exceeded
        self._plan: DeadlinePlan | None = None
        self._planned_at = -math.inf
        self._outdated = False
        """A job or the fleet has changed in a way that changes decisions."""

    def update(self, demand: JobDemand, now: float) -> bool:
        """Stores a job's new state. Returns whether more than its progress has changed."""
        self._plan = None
        if job := self.active.get(demand.id):
            changed, job.demand = _terms(job.demand) != _terms(demand), demand
            self._outdated |= changed
            return changed
        bundle = self._bundle_of.get(demand.id)
        if bundle and _terms(bundle.members[demand.id]) == _terms(demand):
            bundle.put(demand)
            return False
        if bundle:
            self.remove(demand.id)
        self._add(demand, now)
        return True

    def _add(self, demand: JobDemand, now: float) -> None:
        key = likeness(demand, self._reach_of, now)
        if key not in self._bundles:
            self._outdated = True
            if self._apart[demand.tenant] < capacity.MAX_JOBS_PER_TENANT:
                self._apart[demand.tenant] += 1
                self.active[demand.id] = JobState(demand, now)
                return
            name = f"bundle {next(self._serial)}"
            self._bundles[key] = Bundle(name, key, demand, now)
            self.active[name] = self._bundles[key].state
        self._bundle_of[demand.id] = self._bundles[key]
        self._bundles[key].put(demand)

    def remove(self, job_id: str) -> None:
        if bundle := self._bundle_of.pop(job_id, None):
            bundle.remove(job_id)
            if bundle.members:
                return
            del self._bundles[bundle.key], self.active[bundle.state.demand.id]
        elif job := self.active.pop(job_id, None):
            self._apart[job.demand.tenant] -= 1
        self.outdate()

    def state_of(self, job_id: str | None) -> JobState | None:
        """Returns the job's state, or that of its bundle."""
        bundle = self._bundle_of.get(job_id or "")
        return bundle.state if bundle else self.active.get(job_id or "")

    def sizes(self) -> dict[str, int]:
        """Returns the number of jobs that each entry of `active` stands for."""
        bundled = {b.state.demand.id: len(b.members) for b in self._bundles.values()}
        return dict.fromkeys(self.active, 1) | bundled

    def unbundled(self, wanted: Iterable[tuple[str, int, int]]) -> Iterator[tuple[str, int, int]]:
        bundles = {bundle.state.demand.id: bundle for bundle in self._bundles.values()}
        for name, part, lines in wanted:
            if name in bundles:
                yield from bundles[name].to_lease(part, lines)
            else:
                yield name, part, lines

    def outdate(self) -> None:
        self._outdated, self._plan = True, None

    def of(self, claim: Claim) -> JobState | None:
        """Returns a line's job. An unknown job gets a stand-in with no deadline."""
        if claim.job is None:
            return None
        return self.state_of(claim.job) or JobState(
            JobDemand(claim.job, claim.tenant, math.inf, claim.eval, claim.pool, False, ())
        )

    def line_ended(
        self, claim: Claim, pool: PoolState, seconds: float, prompt_tokens: int, output_tokens: int
    ) -> None:
        if job := self.state_of(claim.job):
            seconds, prompt_tokens = seconds / claim.lines, prompt_tokens // claim.lines
            job.record(claim.part, pool.name, seconds, prompt_tokens, output_tokens)
            for times in (
                job.times.setdefault((claim.part, pool.name), LineTimes()),
                self.scaling.of(pool).lines.setdefault(claim.model, LineTimes()),
            ):
                times.add(seconds, prompt_tokens, output_tokens, pool.slots)

    def catch_up(self, now: float) -> None:
        if self._outdated and len(self.active) <= capacity.MAX_JOBS_PLANNED_AT_ONCE:
            self._replan(now)

    def tick(self, now: float) -> None:
        if self._outdated or (self.active and abs(now - self._planned_at) >= tuning.PLAN_SECONDS):
            self._replan(now)

    def plan(self, now: float) -> DeadlinePlan:
        if self._plan is None or abs(now - self._planned_at) >= tuning.PLAN_SECONDS:
            return self._replan(now)
        return self._plan

    def check(self, demand: JobDemand, now: float, forecast: bool) -> JobPlan:
        """Checks that a new job could run.

        With `forecast`, it also plans the job beside the others.
        """
        reaches = [self._reach_of(demand.kind_of(part)) for part in demand.parts]
        for reach in reaches:
            if reach.refusal is not None:
                return JobPlan(reach.refusal, None, Forecast())
        if demand.eval and demand.pool is None and reaches:
            pool = self._pool_for_eval(demand, [reach.own_pools[0].name for reach in reaches])
            if pool is None:
                message = "an eval job runs on one pool, and none serves all of this job's models"
                return JobPlan(("unknown_model", message), None, Forecast())
            demand = msgspec.structs.replace(demand, pool=pool)
        if not forecast:
            return JobPlan(None, demand.pool, Forecast())
        jobs = self.active | {demand.id: JobState(demand, now)}
        plan = self._plan_for(jobs.values(), now)
        return JobPlan(None, demand.pool, plan.outlooks[demand.id].forecast())

    def _pool_for_eval(self, demand: JobDemand, first_choices: list[str]) -> str | None:
        """Returns the first pool that serves all of the job, preferring one whose context fits."""
        able: dict[str, bool] = {}
        for pool in dict.fromkeys(first_choices + self._fleet.lanes.batch.pools):
            kinds = [msgspec.structs.replace(demand, pool=pool).kind_of(p) for p in demand.parts]
            if not any(self._reach_of(kind).refusal for kind in kinds):
                able[pool] = all(
                    self._fleet.prompt_sizes.needed(kind)
                    <= self._reach_of(kind).contexts[-1].tokens
                    for kind in kinds
                )
        return max(able, key=able.__getitem__, default=None)

    def _plan_for(self, jobs: Iterable[JobState], now: float) -> DeadlinePlan:
        policy = self._fleet.policy
        return DeadlinePlan(jobs, self._reach_of, self._exceeded, self.scaling, policy, now)

    def _replan(self, now: float) -> DeadlinePlan:
        plan = self._plan = self._plan_for(self.active.values(), now)
        self._planned_at, self._outdated = now, False
        for outlook in plan.outlooks.values():
            outlook.job.urgent, outlook.job.metered_pools = outlook.urgent, outlook.metered_pools
            outlook.job.is_on_fallback = outlook.is_on_fallback
            if not (outlook.urgent and outlook.at_risk):
                outlook.job.at_risk_since = None
            elif outlook.job.at_risk_since is None:
                outlook.job.at_risk_since = now
        at_risk = {pool for o in plan.outlooks.values() if o.at_risk for pool in o.pools}
        for name, pool in self._fleet.pools.items():
            pool.deadline_at_risk = name in at_risk
        return plan
