"""What operators see and do, for the Admin service, the dashboard and /metrics."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

import structlog
from prometheus_client.metrics_core import Metric

from crossdock.v1 import admin_pb2
from crossdock_policies.deadlines.scaling import ScaleStatus
from crossdock_policies.policy.schema import Lane
from crossdock_policies.suggest import list_names
from crossdock_router.accounting.canary import beside_a_canary, compare_canaries
from crossdock_router.accounting.ledger import Entries, Ledger
from crossdock_router.accounting.report import build_report, check_groups
from crossdock_router.calls.recorder import Recorder
from crossdock_router.errors import RouterError, StoreUnavailable, invalid
from crossdock_router.fleet.endpoint import Endpoint, Fault
from crossdock_router.fleet.endpoints import Endpoints
from crossdock_router.fleet.replicas import Replicas
from crossdock_router.fleet.scale_steps import is_scheduled, unfinished_pods
from crossdock_router.fleet.slots import Slots
from crossdock_router.jobs.run.dispatcher import Dispatcher
from crossdock_router.policy.live import LivePolicy
from crossdock_router.store import clock
from crossdock_router.store.keys import HOUR, LEDGER_HOURS
from crossdock_router.store.redis import Redis
from crossdock_router.telemetry.metrics import Metrics, counter, gauge
from crossdock_router.telemetry.timeline import Timeline

log = structlog.get_logger()

_PLUGIN_LOG_SECONDS = 60.0
_SAVE_DRAIN_SECONDS = 2.0


@dataclass(eq=False)
class Operations:
    """The operator's view of pools, queues and costs, and the commands that change them."""

    _live: LivePolicy
    _slots: Slots
    _endpoints: Endpoints
    _replicas: Replicas
    _dispatcher: Dispatcher
    _redis: Redis
    _ledger: Ledger
    _recorder: Recorder
    _metrics: Metrics
    _timeline: Timeline

    def __post_init__(self) -> None:
        self._logged: dict[str, tuple[float, int, int]] = {}
        """By plug-in: when its errors were logged, under which policy version, and their count."""

    def plugin_errors(self) -> list[admin_pb2.PluginError]:
        view = self._slots.snapshot()
        return [
            admin_pb2.PluginError(plugin=name, count=view.plugin_error_counts[name], latest=latest)
            for name, latest in view.plugin_errors.items()
        ]

    async def log_plugin_errors(self) -> None:
        """A plug-in may raise on every request, so its errors are logged as a count."""
        live, now = self._live.current, time.monotonic()
        for error in self.plugin_errors() if live.policy.plugins else ():
            at, version, count = self._logged.get(error.plugin, (0.0, -1, 0))
            if version != live.version or (count != error.count and now - at > _PLUGIN_LOG_SECONDS):
                self._logged[error.plugin] = now, live.version, error.count
                log.error(
                    "plugin_failed", plugin=error.plugin, count=error.count, cause=error.latest
                )

    def pools(self) -> list[admin_pb2.Pool]:
        policy = self._live.current.policy
        members_of = self._endpoint_messages()
        lanes = policy.lanes
        roles = {
            "interactive": lanes.interactive.pools,
            "interactive spill": lanes.interactive.spill,
            "batch": lanes.batch.pools,
            "batch backfill": lanes.batch.backfill,
        }
        pools, scales = [], self._slots.snapshot().scales
        for lane in get_args(Lane):
            if canary := lanes.canary_of(lane):
                roles[f"{lane} canary"] = [canary.pool]
        for name, pool in policy.pools.items():
            members = members_of.get(name, [])
            pools.append(
                admin_pb2.Pool(
                    name=name,
                    accelerator=pool.accelerator,
                    chip=pool.chip or "",
                    engine=pool.engine,
                    billing=pool.billing,
                    roles=[role for role, names in roles.items() if name in names],
                    models=list(pool.models or ())
                    or sorted({m for member in members for m in member.models}),
                    draining=name in self._endpoints.drained,
                    endpoints=members,
                    running=sum(member.running for member in members),
                    capacity=pool.max_concurrency
                    * sum(member.healthy and not member.draining for member in members),
                    starting=scales[name].starting,
                    overdue=scales[name].overdue,
                    start_seconds=scales[name].start_seconds,
                    start_measured=scales[name].start_measured,
                    shortage=shortage.cause if (shortage := scales[name].shortage) else "",
                )
            )
        return pools

    def _endpoint_messages(self) -> dict[str, list[admin_pb2.Endpoint]]:
        """Returns each pool's endpoints, with the work and the faults of all replicas."""
        running, faults = Counter[str](), dict[str, Fault]()
        for state in self._replicas.states():
            running.update(state.running)
        # Faults that stop all work come last, so that they replace the lesser ones.
        seen = [
            (s.name, *each) for s in self._replicas.others.values() for each in s.faults.items()
        ]
        for replica, name, fault in sorted(seen, key=lambda each: not each[2].is_serving):
            faults[name] = fault._replace(
                cause=f"{fault.cause.rstrip('.')} (from replica {replica})"
            )
        by_pool: dict[str, list[admin_pb2.Endpoint]] = {}
        for endpoint in self._endpoints.all():
            message = _endpoint_message(endpoint, running[endpoint.name])
            drain = self._endpoints.why_drained(endpoint)
            is_leaving = drain is not None and drain != "operator"
            message.draining = is_leaving or endpoint.name in self._endpoints.drained
            if message.healthy and (theirs := faults.get(endpoint.name)):
                message.healthy = theirs.is_serving
                message.problem = (theirs.is_serving and message.problem) or theirs.cause
            by_pool.setdefault(endpoint.pool, []).append(message)
        return by_pool

    async def drain(self, pool: str, url: str, drain: bool) -> None:
        """Drains a pool, or with `url` one of its endpoints, or puts it back in service."""
        url = url.rstrip("/").removesuffix("/v1")
        name = f"{pool} {url}" if url else pool
        if name not in self._endpoints.drained:
            self._require_pool(pool)
            urls = [endpoint.url for endpoint in self._endpoints.all() if endpoint.pool == pool]
            if url and url not in urls:
                message = f"Pool {pool} has no endpoint {url[:200]!r}. It has: {list_names(urls)}."
                raise RouterError("not_found", message)
        # The first heartbeat refuses the change if Redis is away, and else brings the last one.
        await self._replicas.heartbeat()
        self._replicas.drains.set(name, drain)
        await self._replicas.heartbeat()
        with contextlib.suppress(StoreUnavailable, TimeoutError):  # Every replica will try again.
            async with asyncio.timeout(_SAVE_DRAIN_SECONDS):
                await self._replicas.drains.sync()

    def read_scale(self, pool: str) -> ScaleStatus:
        self._require_pool(pool)
        if not self._redis.up or not self._dispatcher.has_followed:
            # An autoscaler holds its count on an error, where a zero would stop the workers.
            raise StoreUnavailable("The work that jobs need is unknown until Redis answers.")
        return self._slots.read_scale(pool)

    def _require_pool(self, pool: str) -> None:
        known = self._live.current.policy.pools
        if pool not in known:
            message = f"There is no pool {pool[:80]!r}. The pools are: {', '.join(known)}."
            raise RouterError("unknown_pool", message)

    async def bill_uptime(self) -> None:
        billed = Counter(e.pool for e in self._endpoints.all() if e.healthy or not e.config.metered)
        pools = self._live.current.policy.pools
        for name, pool in pools.items():
            # A pod is paid for from when it has a node, also while it loads its model.
            if workload := self._endpoints.cluster.workload(pool):
                billed[name] = sum(map(is_scheduled, unfinished_pods(workload)))
        uptime = [(name, pool, billed[name]) for name, pool in pools.items()]
        self._ledger.record_uptime(uptime, self._replicas.count)

    async def report(self, since: float, by: Sequence[str]) -> admin_pb2.Report:
        groups, now = check_groups(by), clock.now()
        await self._catch_up()
        start, entries = await self._ledger.read(since, now)
        report = build_report(entries, groups, self._live.current.policy, start, now)
        if any(account.via == "canary" for account in entries):
            _, beside = await self._ledger.read(since, now, beside_a_canary)
            report.canaries.extend(compare_canaries(beside))
        return report

    async def tenants_report(
        self, tenant: str, since: float, by: Sequence[str]
    ) -> admin_pb2.Report:
        """Leaves out all that rests on other tenants' work: idle time, savings and canaries."""

        def own(entries: Entries) -> Entries:
            return {account: sums for account, sums in entries.items() if account.tenant == tenant}

        groups, now = check_groups(by), clock.now()
        await self._catch_up()
        start, entries = await self._ledger.read(since, now, own)
        report = build_report(entries, groups, self._live.current.policy, start, now)
        for part in (report, *report.rows):
            part.ClearField("savings_usd")
        report.method = "These are your own calls and lines, priced by slot time or by tokens."
        report.notes[:] = ["Some pools have no price."] * (not report.HasField("total_usd"))
        return report

    async def report_hour(self, hour: int, by: Sequence[str]) -> admin_pb2.Report:
        groups, now = check_groups(by), clock.now()
        if not 0 <= now // HOUR - hour <= LEDGER_HOURS:
            raise invalid("hour must be within the last eight days, counted from 1970.", "hour")
        if hour == now // HOUR:
            await self._catch_up()
        entries, policy = await self._ledger.read_hour(hour), self._live.current.policy
        return build_report(entries, groups, policy, hour * HOUR, min(now, (hour + 1) * HOUR))

    async def _catch_up(self) -> None:
        await self._recorder.catch_up()
        await self.bill_uptime()
        await self._recorder.flush()

    def queue_depths(self) -> tuple[int, int, int]:
        """Returns the fleet's waiting calls in each lane, and its job lines with no result."""
        states = self._replicas.states()
        return (
            sum(state.waiting.get("interactive", 0) for state in states),
            sum(state.waiting.get("batch", 0) for state in states),
            self._dispatcher.jobs.lines_left,
        )

    async def sample_queues(self) -> None:
        # Without Redis the other replicas' queues and the jobs are unknown, so the chart has a gap.
        if self._redis.up and self._dispatcher.has_followed:
            self._timeline.note_queues(self.queue_depths(), clock.now())

    def collect(self) -> Iterator[Metric]:
        """Yields the metrics. prometheus_client calls this on each scrape."""
        self._recorder.close_books()
        yield from self._metrics.families()
        live, view, pools = self._live.current, self._slots.snapshot(), self.pools()
        running: Counter[tuple[str, ...]] = Counter()
        for load in view.endpoints:
            running[load.pool, "interactive"] += load.interactive
            running[load.pool, "batch"] += load.batch
        jobs = self._dispatcher.jobs
        late, stuck = self._dispatcher.count_late_and_waiting()
        by_pool: dict[str, tuple[str, Mapping[str, float]]] = {
            "endpoints": ("Endpoints.", {p.name: len(p.endpoints) for p in pools}),
            "endpoints_healthy": (
                "Healthy endpoints.",
                {p.name: sum(e.healthy for e in p.endpoints) for p in pools},
            ),
            "endpoints_starting": (
                "Endpoints that were asked for and are on their way.",
                {p.name: p.starting for p in pools},
            ),
            "endpoint_start_seconds": (
                "The pool's start_time, or else the measured time.",
                {p.name: p.start_seconds for p in pools if p.HasField("start_seconds")},
            ),
            "slots": ("Slots on healthy endpoints.", {p.name: p.capacity for p in pools}),
            "pool_drained": ("Whether it is drained.", {p.name: p.draining for p in pools}),
            "endpoints_needed": (
                "Endpoints that deadlines and callers need; the signal for autoscaling.",
                self._slots.needed_endpoints(),
            ),
        }
        for name, (text, values) in by_pool.items():
            yield gauge(name, text, ["pool"], {(pool,): value for pool, value in values.items()})
        single = {
            "jobs_active": ("Jobs that have not ended.", len(jobs)),
            "jobs_late": ("Jobs forecast to be late.", late),
            "jobs_waiting": ("Jobs that cannot run.", stuck),
            "job_lines_left": ("Lines without a result.", jobs.lines_left),
            "redis_up": ("Whether Redis answered its last call.", self._redis.up),
            "replicas": ("Replicas that this one knows of.", self._replicas.count),
            "policy_version": ("The live policy's version.", live.version),
            "first_token_goal_seconds": ("ttft_p95.", live.policy.lanes.interactive.ttft_p95),
        }
        for name, (text, value) in single.items():
            yield gauge(name, text, [], {} if value is None else {(): value})
        yield gauge("running", "Work on engines, from this replica.", ["pool", "lane"], running)
        waiting = {(lane,): queue.waiting_callers for lane, queue in view.lanes.items()}
        yield gauge("calls_waiting", "Calls that wait on this replica.", ["lane"], waiting)
        errors = {(p.name,): view.plugin_error_counts.get(p.name, 0) for p in live.policy.plugins}
        yield counter("plugin_errors", "Exceptions, and failures to load.", ["plugin"], errors)
        marginal = {
            (cost.pool, cost.model): cost.marginal_usd_per_million_tokens
            for cost in view.costs
            if cost.marginal_usd_per_million_tokens is not None
        }
        text = "The cost that placement uses."
        yield gauge("marginal_dollars_per_million_tokens", text, ["pool", "model"], marginal)


def _endpoint_message(endpoint: Endpoint, running: int) -> admin_pb2.Endpoint:
    status, gauges = endpoint.status(), endpoint.gauges
    return admin_pb2.Endpoint(
        url=endpoint.url,
        healthy=endpoint.serving,
        problem=endpoint.why_ejected,
        device=endpoint.inventory.device if endpoint.inventory else "",
        models=sorted(status.models or ()),
        features=sorted(status.features),
        running=running,
        engine_running=gauges.get("running"),
        engine_waiting=gauges.get("waiting"),
        engine_kv_usage=gauges.get("kv_usage"),
        contexts=status.contexts,
        why_restarts=endpoint.why_restarts,
        why_no_tools=endpoint.why_no_tools,
    )
