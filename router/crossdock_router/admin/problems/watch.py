"""Gathers the problems, and remembers since when each has stood."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.metrics_core import Metric

from crossdock.v1.admin_pb2 import Problem
from crossdock_policies.policy.durations import format_duration
from crossdock_router.accounting.usage import TenantUsage
from crossdock_router.admin.operations import Operations
from crossdock_router.admin.problems.calls import WINDOW_SECONDS, FailingCalls, slow_calls
from crossdock_router.admin.problems.fleet import fleet_problems
from crossdock_router.admin.problems.jobs import job_problems
from crossdock_router.fleet.endpoints import Endpoints
from crossdock_router.fleet.replicas import Replicas
from crossdock_router.jobs.run.dispatcher import Dispatcher
from crossdock_router.policy.live import LivePolicy
from crossdock_router.store import clock
from crossdock_router.store.redis import Redis
from crossdock_router.store.totals import merge
from crossdock_router.telemetry.metrics import Metrics, gauge
from crossdock_router.telemetry.timeline import Health, Timeline, health_of
from crossdock_router.timings import Timings

CHECK_SECONDS = 1.0
LATENCY_SECONDS = 3.0
_SKEW_SECONDS = 30
KINDS = (
    "pool_down",
    "calls_failing",
    "redis_down",
    "endpoint_stalled",
    "endpoint_out",
    "first_token_slow",
    "jobs_waiting",
    "jobs_late",
    "endpoints_overdue",
    "budget_spent",
    "plugin_failing",
    "policy_behind",
    "clock_skewed",
)
"""The kinds of problem, most severe first."""


@dataclass(eq=False)
class Problems:
    """The current list of problems, checked once a second."""

    _live: LivePolicy
    _operations: Operations
    _endpoints: Endpoints
    _replicas: Replicas
    _dispatcher: Dispatcher
    _redis: Redis
    _usage: TenantUsage
    _metrics: Metrics
    _timeline: Timeline
    _timings: Timings

    def __post_init__(self) -> None:
        self.current: list[Problem] = []
        self._failing = FailingCalls()
        self._health = Health()

    async def check(self) -> None:
        """Updates the list. It reads no store, so a store that hangs cannot hide a problem."""
        since = {(problem.kind, problem.subject): problem.since for problem in self.current}
        found = list(self._find())
        for problem in found:
            problem.since = since.get((problem.kind, problem.subject), clock.now())
        self.current = sorted(found, key=lambda problem: KINDS.index(problem.kind))

    async def read_latency(self) -> None:
        if self._live.current.policy.lanes.interactive.ttft_p95:
            intervals = await self._timeline.intervals(WINDOW_SECONDS)
            self._health = health_of(merge(intervals.values()))

    def collect(self) -> Iterator[Metric]:
        counts = {(kind,): sum(p.kind == kind for p in self.current) for kind in KINDS}
        yield gauge("problems", "What `crossdock problems` lists.", ["kind"], counts)
        down = {(p.subject,): 1 for p in self.current if p.kind == "pool_down"}
        yield gauge("pool_down", "The pools of the problem pool_down.", ["pool"], down)
        used = {(b.tenant, b.key): b.used / b.limit for b in self._usage.budgets()}
        yield gauge("budget_used", "The share of a monthly limit.", ["tenant", "limit"], used)

    def _find(self) -> Iterator[Problem]:
        pools, endpoints = self._operations.pools(), self._endpoints.all()
        yield from fleet_problems(pools, endpoints, self._timings.stalled_stream)
        yield from self._failing.problems(self._metrics.outcomes())
        yield from self._of_policy()
        yield from self._of_clocks()
        if self._redis.up:
            yield from slow_calls(
                self._health, self._live.current.policy.lanes.interactive.ttft_p95
            )
            yield from job_problems(self._dispatcher)
        else:
            yield Problem(
                kind="redis_down",
                severity="warning",
                summary="Redis does not answer",
                cause=f"This replica's last call to {self._redis.address} failed",
                affects="Jobs and reports wait. Chat goes on",
                next_step="Start Redis, or repair the connection to it. Jobs go on by themselves.",
            )

    def _of_clocks(self) -> Iterator[Problem]:
        states = self._replicas.states()
        if skews := [s.clock_skew for s in states if abs(s.clock_skew) > _SKEW_SECONDS]:
            worst = max(skews, key=abs)
            yield Problem(
                kind="clock_skewed",
                severity="warning",
                summary=f"The clock of {len(skews)} of {len(states)} replicas differs from Redis's",
                cause=f"One is {format_duration(round(abs(worst)))} "
                + ("ahead" if worst > 0 else "behind"),
                affects="The times in their logs. Deadlines and limits go by Redis's clock",
                next_step="Repair time synchronization on those machines, or on Redis's.",
            )

    def _of_policy(self) -> Iterator[Problem]:
        for budget in self._usage.budgets():
            if budget.used >= budget.limit:
                yield Problem(
                    kind="budget_spent",
                    severity="warning",
                    subject=f"{budget.tenant} {budget.key}",
                    summary=f"Tenant {budget.tenant} has spent its budget",
                    cause=f"It has reached its {budget.key} of {budget.limit:,.10g}",
                    affects="Its calls are refused and its jobs wait, until the month ends",
                    next_step=f"Raise its {budget.key} in the policy, if it should go on.",
                )
        for error in self._operations.plugin_errors():
            yield Problem(
                kind="plugin_failing",
                severity="warning",
                subject=error.plugin,
                summary=f"Plug-in {error.plugin} has failed under this policy",
                cause=error.latest,
                affects=f"{error.count:,} decisions so far",
                next_step="Fix the plug-in or remove it, and apply the policy again.",
            )
        mine, announced = self._live.current.version, self._replicas.announced_version
        if mine < announced:
            yield Problem(
                kind="policy_behind",
                severity="warning",
                summary="This replica runs an old policy",
                cause=f"It has version {mine}, and has not taken up version {announced}",
                affects="Its callers are routed by the old rules",
                next_step="Read its log. It may lack a key or a plug-in that the policy names.",
            )
