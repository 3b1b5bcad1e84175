"""The active jobs and their current plan."""

import math

import msgspec

from crossdock_policies.deadlines.demand import Forecast, Job, JobDemand, JobPlan
from crossdock_policies.deadlines.planner import Plan
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.reach import Routes
from crossdock_policies.scheduler.budgets import TokenLimits
from crossdock_policies.work import Work

_PLAN_SECONDS = 1.0
_MOST_JOBS_PLANNED_AT_ONCE = 64
"""With more, a change waits for the next tick, so that a flood of submits costs one plan."""


class Jobs:
    def __init__(self, fleet: Fleet, routes: Routes, limits: TokenLimits) -> None:
        self._fleet = fleet
        self._routes = routes
        self.active: dict[str, Job] = {}
        self._limits = limits
        self._plan: Plan | None = None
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
        job = self.active[demand.id] = job or Job(demand, now)
        job.demand = demand
        self._outdated |= changed
        self._plan = None
        return changed

    def remove(self, job_id: str) -> None:
        self.active.pop(job_id, None)
        self.outdate()

    def outdate(self) -> None:
        self._outdated, self._plan = True, None

    def of(self, work: Work) -> Job | None:
        """The job of a line. One that nobody has described gets a stand-in with no deadline."""
        if work.job is None:
            return None
        return self.active.get(work.job) or Job(
            JobDemand(work.job, work.tenant, math.inf, work.eval, work.pool, False, ())
        )

    def catch_up(self, now: float) -> None:
        if self._outdated and len(self.active) <= _MOST_JOBS_PLANNED_AT_ONCE:
            self._replan(now)

    def tick(self, now: float) -> None:
        if self._outdated or (self.active and abs(now - self._planned_at) >= _PLAN_SECONDS):
            self._replan(now)

    def plan(self, now: float) -> Plan:
        if self._plan is None or abs(now - self._planned_at) >= _PLAN_SECONDS:
            return self._replan(now)
        return self._plan

    def check(self, demand: JobDemand, now: float) -> JobPlan:
        routes = [self._routes.find(demand.route_key(part)) for part in demand.parts]
        for route in routes:
            if route.refusal is not None:
                return JobPlan(route.refusal, None, Forecast())
        if demand.eval and demand.pool is None and routes:
            pool = self._pool_for_eval(demand, [route.own_pools[0].name for route in routes])
            if pool is None:
                message = "an eval job runs on one pool, and none serves all of this job's models"
                return JobPlan(("unknown_model", message), None, Forecast())
            demand = msgspec.structs.replace(demand, pool=pool)
        jobs = self.active | {demand.id: Job(demand, now)}
        plan = Plan(jobs.values(), self._routes, self._limits, now)
        return JobPlan(None, demand.pool, plan.outlooks[demand.id].forecast)

    def _pool_for_eval(self, demand: JobDemand, first_choices: list[str]) -> str | None:
        for pool in dict.fromkeys(first_choices + self._routes.policy.lanes.batch.pools):
            pinned = msgspec.structs.replace(demand, pool=pool)
            if not any(self._routes.find(pinned.route_key(part)).refusal for part in demand.parts):
                return pool
        return None

    def _replan(self, now: float) -> Plan:
        plan = self._plan = Plan(self.active.values(), self._routes, self._limits, now)
        self._planned_at, self._outdated = now, False
        for outlook in plan.outlooks.values():
            outlook.job.urgent, outlook.job.metered_pools = outlook.urgent, outlook.metered_pools
        at_risk = (outlook for outlook in plan.outlooks.values() if outlook.tight)
        hurried = {pool for outlook in at_risk for pool in outlook.pools}
        for name, pool in self._fleet.pools.items():
            pool.hurried = name in hurried
        return plan
