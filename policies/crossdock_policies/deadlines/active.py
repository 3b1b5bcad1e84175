"""The active jobs and their current plan."""

import math

import msgspec

from crossdock_policies import tuning
from crossdock_policies.deadlines.demand import Forecast, JobDemand, JobPlan, JobState
from crossdock_policies.deadlines.line_times import LineTimes
from crossdock_policies.deadlines.planner import DeadlinePlan, TenantLimits
from crossdock_policies.deadlines.scaling import Scaling
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.fleet.reach import ReachOf
from crossdock_policies.work import Work


class ActiveJobs:
    def __init__(self, fleet: Fleet, reach_of: ReachOf, limits: TenantLimits) -> None:
        self._fleet = fleet
        self._reach_of = reach_of
        self.active: dict[str, JobState] = {}
        self.scaling = Scaling(fleet)
        self._limits = limits
        self._plan: DeadlinePlan | None = None
        self._planned_at = -math.inf
        self._outdated = False
        """A job or the fleet has changed in a way that changes decisions."""

    def update(self, demand: JobDemand, now: float) -> bool:
        """Take a job's new state, and say whether more than its progress has changed."""
        job = self.active.get(demand.id)
        changed = job is None or (
            (job.demand.deadline, job.demand.paused, job.demand.pool)
            != (demand.deadline, demand.paused, demand.pool)
        )
        job = self.active[demand.id] = job or JobState(demand, now)
        job.demand = demand
        self._outdated |= changed
        self._plan = None
        return changed

    def remove(self, job_id: str) -> None:
        self.active.pop(job_id, None)
        self.outdate()

    def outdate(self) -> None:
        self._outdated, self._plan = True, None

    def of(self, work: Work) -> JobState | None:
        """The job of a line. One that nobody has described gets a stand-in with no deadline."""
        if work.job is None:
            return None
        return self.active.get(work.job) or JobState(
            JobDemand(work.job, work.tenant, math.inf, work.eval, work.pool, False, ())
        )

    def line_ended(
        self, work: Work, pool: PoolState, seconds: float, prompt_tokens: int, output_tokens: int
    ) -> None:
        if job := self.active.get(work.job or ""):
            job.record(work.part, pool.name, seconds, output_tokens)
            for times in (
                job.times.setdefault((work.part, pool.name), LineTimes()),
                self.scaling.of(pool).lines.setdefault(work.model, LineTimes()),
            ):
                times.add(seconds, prompt_tokens, output_tokens, pool.slots)

    def catch_up(self, now: float) -> None:
        if self._outdated and len(self.active) <= tuning.MOST_JOBS_PLANNED_AT_ONCE:
            self._replan(now)

    def tick(self, now: float) -> None:
        if self._outdated or (self.active and abs(now - self._planned_at) >= tuning.PLAN_SECONDS):
            self._replan(now)

    def plan(self, now: float) -> DeadlinePlan:
        if self._plan is None or abs(now - self._planned_at) >= tuning.PLAN_SECONDS:
            return self._replan(now)
        return self._plan

    def check(self, demand: JobDemand, now: float) -> JobPlan:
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
        jobs = self.active | {demand.id: JobState(demand, now)}
        plan = DeadlinePlan(jobs.values(), self._reach_of, self._limits, self.scaling, now)
        return JobPlan(None, demand.pool, plan.outlooks[demand.id].forecast)

    def _pool_for_eval(self, demand: JobDemand, first_choices: list[str]) -> str | None:
        """The first that serves all of the job, and has as large a context as its lines need."""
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

    def _replan(self, now: float) -> DeadlinePlan:
        plan = self._plan = DeadlinePlan(
            self.active.values(), self._reach_of, self._limits, self.scaling, now
        )
        self._planned_at, self._outdated = now, False
        for outlook in plan.outlooks.values():
            outlook.job.urgent, outlook.job.metered_pools = outlook.urgent, outlook.metered_pools
            if not (outlook.urgent and outlook.at_risk):
                outlook.job.at_risk_since = None
            elif outlook.job.at_risk_since is None:
                outlook.job.at_risk_since = now
        at_risk = {pool for o in plan.outlooks.values() if o.at_risk for pool in o.pools}
        for name, pool in self._fleet.pools.items():
            pool.deadline_at_risk = name in at_risk
        return plan
