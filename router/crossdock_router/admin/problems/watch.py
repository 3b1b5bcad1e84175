"""Gathers the problems, and remembers since when each has stood.

Some problems are one replica's own finding, such as an endpoint that it cannot reach. Those go to
the others with its heartbeat. The rest come from shared data, so every replica finds them itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.metrics_core import Metric

from crossdock.v1.admin_pb2 import Problem
from crossdock_router.accounting.usage import TenantUsage
from crossdock_router.admin.operations import Operations
from crossdock_router.admin.problems.calls import (
    WINDOW_SECONDS,
    FailingCalls,
    callers_giving_up,
    slow_calls,
)
from crossdock_router.admin.problems.fleet import cluster_problems, drained_lanes, fleet_problems
from crossdock_router.admin.problems.jobs import ended_job_problems, job_problems, webhook_problems
from crossdock_router.admin.problems.replicas import lost_replicas, skewed_clock, union
from crossdock_router.fleet.endpoints import Endpoints
from crossdock_router.fleet.replicas import Replicas
from crossdock_router.fleet.scaler import Scaler
from crossdock_router.jobs.run.dispatcher import Dispatcher
from crossdock_router.jobs.storage.bad_ends import BadEnd, recent_bad_ends
from crossdock_router.jobs.upkeep.webhooks import Webhooks
from crossdock_router.policy.file import PolicyFile
from crossdock_router.policy.live import LivePolicy
from crossdock_router.store import clock
from crossdock_router.store.redis import Redis
from crossdock_router.store.totals import merge
from crossdock_router.telemetry.metrics import Metrics, gauge
from crossdock_router.telemetry.timeline import Health, Timeline, health_of

CHECK_SECONDS = 1.0
READ_SECONDS = 2.0
KINDS = (
    "pool_down",
    "lane_drained",
    "calls_failing",
    "callers_give_up",
    "redis_down",
    "replica_lost",
    "endpoint_stalled",
    "endpoint_out",
    "first_token_slow",
    "jobs_expired",
    "jobs_failed",
    "jobs_waiting",
    "jobs_late",
    "endpoints_overdue",
    "endpoints_unavailable",
    "kubernetes_failing",
    "budget_spent",
    "webhook_failing",
    "plugin_failing",
    "policy_rejected",
    "policy_behind",
    "clock_skewed",
)
"""The kinds of problem, most severe first."""


@dataclass(eq=False)
class Problems:
    """The whole fleet's problems, checked once a second."""

    _live: LivePolicy
    _operations: Operations
    _endpoints: Endpoints
    _replicas: Replicas
    _dispatcher: Dispatcher
    _redis: Redis
    _usage: TenantUsage
    _metrics: Metrics
    _timeline: Timeline
    _policy_file: PolicyFile
    _scaler: Scaler
    _webhooks: Webhooks

    def __post_init__(self) -> None:
        self._own: list[Problem] = []
        self._shared: list[Problem] = []
        self._failing = FailingCalls()
        self._health = Health()
        self._bad_ends: list[BadEnd] = []

    @property
    def current(self) -> list[Problem]:
        # Without Redis, what the other replicas last said grows stale.
        others = self._replicas.others.values() if self._redis.up else ()
        by_replica = {state.name: list(map(Problem.FromString, state.problems)) for state in others}
        found = [*union(by_replica | {self._replicas.name: self._own}), *self._shared]
        # A replica of a later release may have kinds that this one does not know.
        ranks = {kind: rank for rank, kind in enumerate(KINDS)}
        return sorted(found, key=lambda problem: ranks.get(problem.kind, len(KINDS)))

    async def check(self) -> None:
        """Updates the list. It reads no store, so a store that hangs cannot hide a problem."""
        since = {(each.kind, each.subject): each.since for each in (*self._own, *self._shared)}
        self._own, self._shared = list(self._find_own()), list(self._find_shared())
        for problem in (*self._own, *self._shared):
            problem.since = since.get((problem.kind, problem.subject), clock.now())
        self._replicas.own_problems = [problem.SerializeToString() for problem in self._own]

    async def read_stores(self) -> None:
        intervals = await self._timeline.intervals(WINDOW_SECONDS)
        self._health = health_of(merge(intervals.values()))
        self._bad_ends = await recent_bad_ends(self._redis)

    def collect(self) -> Iterator[Metric]:
        current = self.current
        counts = {(kind,): sum(p.kind == kind for p in current) for kind in KINDS}
        yield gauge("problems", "What `crossdock problems` lists.", ["kind"], counts)
        down = {(p.subject,): 1 for p in current if p.kind == "pool_down"}
        yield gauge("pool_down", "The pools of the problem pool_down.", ["pool"], down)
        used = {(b.tenant, b.key): b.used / b.limit for b in self._usage.budgets()}
        yield gauge("budget_used", "The share of a monthly limit.", ["tenant", "limit"], used)

    def _find_own(self) -> Iterator[Problem]:
        yield from fleet_problems(self._operations.pools(), self._endpoints)
        yield from cluster_problems(self._scaler)
        yield from webhook_problems(self._webhooks)
        yield from self._failing.problems(self._metrics.outcomes())
        yield from self._of_policy()
        yield from skewed_clock()

    def _find_shared(self) -> Iterator[Problem]:
        policy = self._live.current.policy
        yield from drained_lanes(policy, self._endpoints)
        yield from self._of_budgets()
        if self._redis.up:
            yield from slow_calls(self._health, policy.lanes.interactive.ttft_p95)
            yield from callers_giving_up(self._health)
            yield from lost_replicas(self._replicas)
            yield from job_problems(self._dispatcher)
            yield from ended_job_problems(self._bad_ends)
        else:
            yield Problem(
                kind="redis_down",
                severity="warning",
                summary="Redis does not answer",
                cause=f"This replica's last call to {self._redis.address} failed",
                affects="Jobs and reports wait. Chat goes on",
                next_step="Start Redis, or repair the connection to it. Jobs go on by themselves.",
            )

    def _of_budgets(self) -> Iterator[Problem]:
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

    def _of_policy(self) -> Iterator[Problem]:
        if rejected := self._policy_file.rejected:
            more = f" (and {len(rejected) - 1:,} more errors)" if len(rejected) > 1 else ""
            yield Problem(
                kind="policy_rejected",
                severity="warning",
                summary="The policy file was rejected",
                cause=rejected[0][:500] + more,
                affects=f"Version {self._live.current.version} stays live. "
                "A replica that starts with this file may fail",
                next_step="Run `crossdock policy check` on the file, and correct it.",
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
                summary="An old policy is still in use",
                cause=f"The replica has version {mine}, and has not taken up version {announced}",
                affects="Its callers are routed by the old rules",
                next_step="Read its log. It may lack a key or a plug-in that the policy names.",
            )
