"""Builds the object graph, and starts and stops it."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

import structlog
from prometheus_client import CollectorRegistry, ProcessCollector

from crossdock_policies.tuning import FEED_SECONDS
from crossdock_router import limits
from crossdock_router.accounting.chat_history import FORECAST_SECONDS, ChatHistoryReader
from crossdock_router.accounting.ledger import Ledger
from crossdock_router.accounting.usage import TenantUsage
from crossdock_router.admin.call_search import ANSWER_SECONDS, CallSearch
from crossdock_router.admin.operations import Operations
from crossdock_router.admin.problems.watch import CHECK_SECONDS, READ_SECONDS, Problems
from crossdock_router.background import Alarm, Background
from crossdock_router.calls.gateway import Gateway
from crossdock_router.calls.recorder import FLUSH_SECONDS, Recorder
from crossdock_router.calls.recount import Recounter
from crossdock_router.calls.relay import Relay
from crossdock_router.calls.responses.archive import ResponseArchive
from crossdock_router.calls.responses.backlog import Backlog
from crossdock_router.calls.responses.cache import ResponseCache
from crossdock_router.calls.responses.stored import SWEEP_SECONDS, StoredResponses
from crossdock_router.calls.retries import line_retry_limits
from crossdock_router.calls.running import RunningCalls
from crossdock_router.calls.traces import Traces
from crossdock_router.edges.body_memory import BodyMemory
from crossdock_router.edges.dashboard.job_list import JobList
from crossdock_router.edges.dashboard.lookups import Lookups
from crossdock_router.edges.dashboard.pages import DashboardRoutes
from crossdock_router.edges.dashboard.state import DashboardState
from crossdock_router.edges.grpc.admin import AdminService
from crossdock_router.edges.grpc.inference import InferenceService
from crossdock_router.edges.grpc.jobs import JobsService
from crossdock_router.edges.grpc.server import GrpcServer
from crossdock_router.edges.http.background import BackgroundResponses
from crossdock_router.edges.http.batches import BatchRoutes
from crossdock_router.edges.http.files import FileRoutes
from crossdock_router.edges.http.inference import InferenceRoutes
from crossdock_router.edges.http.messages import MessageRoutes
from crossdock_router.edges.http.responses import ResponseRoutes
from crossdock_router.edges.http.routes import Routes
from crossdock_router.edges.http.server import HttpServer
from crossdock_router.edges.http.status import StatusRoutes
from crossdock_router.edges.ports import bind_ports
from crossdock_router.edges.sockets import EVICT_SECONDS
from crossdock_router.errors import StartupError, StoreUnavailable
from crossdock_router.fleet import drains, replicas, scaler, slots
from crossdock_router.fleet import endpoints as discovery
from crossdock_router.jobs.intake.checker import Checker
from crossdock_router.jobs.intake.earlier import EarlierJobs
from crossdock_router.jobs.intake.submitter import Submitter
from crossdock_router.jobs.run import dispatcher
from crossdock_router.jobs.run.lines import Lines
from crossdock_router.jobs.run.schemas import Schemas
from crossdock_router.jobs.run.spending import Spending
from crossdock_router.jobs.service import Jobs
from crossdock_router.jobs.storage.archive import Archive
from crossdock_router.jobs.storage.files import Files
from crossdock_router.jobs.storage.partials import Partials
from crossdock_router.jobs.storage.queue import Queue
from crossdock_router.jobs.storage.quotas import Quotas
from crossdock_router.jobs.storage.results import Results
from crossdock_router.jobs.storage.segments import Segments
from crossdock_router.jobs.storage.spool import Spool
from crossdock_router.jobs.upkeep import recovery
from crossdock_router.jobs.upkeep.closer import Closer
from crossdock_router.jobs.upkeep.retention import Retention
from crossdock_router.jobs.upkeep.webhooks import DELIVER_SECONDS, Webhooks
from crossdock_router.migrations import MIGRATION_SECONDS, Migration, OldResponses, migrated_policy
from crossdock_router.policy import file as policy_file
from crossdock_router.policy import guard
from crossdock_router.policy.blame import Blame
from crossdock_router.policy.editor import FOLLOW_SECONDS, PolicyEditor
from crossdock_router.policy.live import SECRETS_SECONDS, LivePolicy
from crossdock_router.policy.secrets import SecretReader
from crossdock_router.policy.versions import PolicyVersions
from crossdock_router.settings import Settings
from crossdock_router.store import clock, keys
from crossdock_router.store.blobs import Blobs
from crossdock_router.store.embedded import EmbeddedRedis
from crossdock_router.store.pairing import Pairing, WrongStore
from crossdock_router.store.redis import Redis
from crossdock_router.store.totals import COMPACT_SECONDS, SAVE_SECONDS, Totals
from crossdock_router.telemetry.metrics import Metrics
from crossdock_router.telemetry.timeline import Timeline
from crossdock_router.telemetry.traffic import Traffic

log = structlog.get_logger()

_LINE_DRAIN_SECONDS = 5.0
_HANDOVER_BEATS = 3


@contextlib.asynccontextmanager
async def running_router(settings: Settings) -> AsyncIterator["Router"]:
    first = policy_file.read_first(settings.policy)
    try:
        settings.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"Cannot use --state-dir {error.filename}: {error.strerror}.") from None
    embedded = None if settings.redis else EmbeddedRedis(settings.state_dir)
    router = Router(settings, first, embedded)
    async with contextlib.AsyncExitStack() as stack:
        addresses = await stack.enter_async_context(
            bind_ports(settings, router.grpc, router.http, router.monitor)
        )
        router.grpc_address, router.http_address, router.monitor_address = addresses
        if embedded:
            await stack.enter_async_context(embedded)
        stack.push_async_callback(router.close)
        await router.start()
        yield router


class Router:
    """One replica: all of its objects, its two servers and its background tasks."""

    def __init__(
        self, settings: Settings, first: policy_file.FirstRead, embedded: EmbeddedRedis | None
    ) -> None:
        self.settings = settings
        self.grpc_address, self.http_address = settings.grpc, settings.http
        self.monitor_address = settings.monitor
        self.ready = asyncio.Event()
        self._draining = False
        self._embedded = embedded
        self._background = Background()
        self._policy_news = Alarm()
        self._build_stores(embedded.url if embedded else settings.redis or "")
        self._build_telemetry()
        self._build_fleet(first)
        self._build_policy(first)
        self._build_calls()
        self._build_responses()
        self._build_jobs()
        self._build_edges()

    def _build_stores(self, redis_url: str) -> None:
        self._id = keys.new_id()
        self.redis = Redis(redis_url)
        self.blobs = Blobs(
            self.settings.blobs or str(self.settings.state_dir / "blobs"),
            self.settings.timings.blob_first_byte,
        )
        self._pairing = Pairing(self.redis, self.blobs)
        self._totals = Totals(self.redis, self.blobs, self._id)
        self._ledger = Ledger(self._totals, self.settings.limits.label_values)

    def _build_telemetry(self) -> None:
        self.timeline = Timeline(self._totals)
        self._metrics = Metrics()
        self._traffic = Traffic(
            self.redis, self.settings.limits.recorded_calls_bytes, lambda: self._recorder.fold()
        )
        self._traces = Traces()
        self._recorder = Recorder(
            self._ledger,
            self._metrics,
            self.timeline,
            self._totals,
            self._traffic,
            Blame(lambda: self.live.current),
            self.settings.log_calls,
        )

    def _build_fleet(self, first: policy_file.FirstRead) -> None:
        self.slots = slots.Slots(first.policy, self.settings.timings.scheduler)
        self.endpoints = discovery.Endpoints(self.slots, self._background, self.settings)
        self._drains = drains.Drains(self.blobs, self.endpoints)
        self.replicas = replicas.Replicas(
            self._id,
            self.redis,
            self._pairing,
            self.slots,
            self.endpoints,
            self._drains,
            self._heard_of_version,
        )
        self._scaler = scaler.Scaler(
            lambda: self.live.current.policy,
            self.slots,
            self.endpoints,
            self.replicas,
            lambda: self.redis.up and self._dispatcher.has_followed and not self._not_ready(),
        )

    def _build_policy(self, first: policy_file.FirstRead) -> None:
        settings, endpoints = self.settings, self.endpoints
        exposed = not (settings.grpc.loopback and settings.http.loopback)
        needs_tenants = exposed and not settings.allow_anonymous
        secrets = SecretReader(first.path.parent)
        self.live = live = LivePolicy(
            first.policy, secrets, endpoints.prepare, endpoints.commit, needs_tenants
        )
        if problems := live.problems(first.policy):
            raise StartupError("\n".join(f"{first.path}: {problem}" for problem in problems))
        self._versions = PolicyVersions(self.redis, self.blobs, migrated_policy)
        self._editor = PolicyEditor(live, self._versions, self.redis, self.timeline)
        self._policy_file = policy_file.PolicyFile(first, settings.state_dir, self._editor, live)
        self._guard = guard.PolicyGuard(live, self._editor, self.timeline)

    def _build_calls(self) -> None:
        live, recorder = self.live, self._recorder
        recounter = Recounter(recorder, self._background)
        self._relay = relay = Relay(live, self.slots, recorder, recounter)
        running = RunningCalls()
        self._gateway = Gateway(
            live, self.slots, self.endpoints, relay, self._traces, recorder, running
        )
        self._search = CallSearch(self._id, self.redis, self.replicas, running, self._traffic)
        self._tenant_usage = TenantUsage(live, self.slots, self._totals, recorder.close_books)

    def _build_responses(self) -> None:
        settings = self.settings
        cache = ResponseCache(self.redis, settings.limits)
        archive = ResponseArchive(self.redis, self.blobs, self._pairing, cache)
        max_bytes, wait = settings.limits.unwritten_response_bytes, settings.timings.blob_first_byte
        self._backlog = backlog = Backlog(archive, cache, self._background, max_bytes)
        self._old_responses = old = OldResponses(self.redis, self.live)
        self._responses = StoredResponses(self.live, cache, archive, backlog, old, wait)

    def _build_jobs(self) -> None:
        redis, blobs, pairing, live = self.redis, self.blobs, self._pairing, self.live
        queue, archive = Queue(redis), Archive(blobs)
        segments = Segments(queue, blobs)
        self._files = files = Files(redis, blobs)
        quotas = Quotas(redis, self.settings.limits)
        self._spool = spool = Spool(self.settings.state_dir, quotas)
        self._results = results = Results(
            queue, segments, blobs, archive, self.settings.timings.job_end_wait
        )
        problem_after = self.settings.timings.webhook_problem
        self._webhooks = Webhooks(live, redis, blobs, archive, self._background, problem_after)
        closer = Closer(redis, blobs, archive, queue, segments, files, self._webhooks)
        earlier = EarlierJobs(archive, results)
        checker = Checker(
            live, self.slots, self.endpoints, redis, blobs, files, spool, closer, earlier
        )
        schemas = Schemas(self._background)
        lines = Lines(live, self.slots, self._relay, line_retry_limits(self.settings), schemas)
        self._dispatcher = dispatcher.Dispatcher(
            live,
            queue,
            segments,
            Partials(blobs, self.settings.limits.partial_bytes_per_range),
            blobs,
            pairing,
            lines,
            checker,
            closer,
            self.slots,
            Spending(redis),
            self._background,
            self.settings,
        )
        news = self._dispatcher.follow_alarm
        self.recovery = recovery.Recovery(
            redis, blobs, pairing, archive, queue, segments, files, closer, self._background
        )
        self.migration = Migration(
            redis,
            blobs,
            pairing,
            self._totals,
            archive,
            queue,
            segments,
            files,
            closer,
            self.recovery,
            self._drains,
            self._old_responses,
            self._responses,
        )
        self.retention = Retention(
            self.settings.retention, redis, blobs, pairing, queue, files, spool
        )
        self._submitter = submitter = Submitter(
            live, pairing, blobs, queue, files, spool, quotas, checker, self.recovery, news
        )
        self._jobs = Jobs(
            redis, blobs, pairing, archive, queue, results, submitter, closer, self.recovery, news
        )

    def _build_edges(self) -> None:
        gateway, jobs, files = self._gateway, self._jobs, self._files
        submitter, results = self._submitter, self._results
        self._operations = operations = Operations(
            self.live,
            self.slots,
            self.endpoints,
            self.replicas,
            self._dispatcher,
            self.redis,
            self._ledger,
            self._recorder,
            self._metrics,
            self.timeline,
        )
        self._problems = problems = Problems(
            self.live,
            operations,
            self.endpoints,
            self.replicas,
            self._dispatcher,
            self.redis,
            self._tenant_usage,
            self._metrics,
            self.timeline,
            self._policy_file,
            self._scaler,
            self._webhooks,
        )
        memory = BodyMemory(self.settings.body_memory * limits.MIB)
        self.grpc = GrpcServer(
            gateway,
            memory,
            InferenceService(gateway, self.settings.timings.slow_client),
            JobsService(jobs, submitter, results, self._dispatcher),
            AdminService(operations, self._editor, self._traffic, self._search, problems),
            self.settings,
        )
        registry = CollectorRegistry()
        registry.register(operations)
        registry.register(problems)
        ProcessCollector(registry=registry)
        background = BackgroundResponses(jobs, submitter, results, self.retention, self.blobs)
        job_list = JobList(jobs, self._dispatcher, self.recovery)
        lookups = Lookups(operations, job_list, self._editor, self._traffic, self._search)
        state = DashboardState(
            self.live,
            operations,
            self.replicas,
            self.timeline,
            self._traffic,
            problems,
            self._tenant_usage,
            lookups,
        )
        status = StatusRoutes(operations, registry, self._not_ready)
        routes = [
            *ResponseRoutes(gateway, self._responses, background).routes(),
            *InferenceRoutes(gateway).routes(),
            *MessageRoutes(gateway).routes(),
            *FileRoutes(files, self._spool, jobs, results, self._pairing).routes(),
            *BatchRoutes(jobs, submitter, self._dispatcher, files).routes(),
            *status.routes("monitor"),
            *DashboardRoutes(state, lookups).routes(),
        ]
        table = Routes(gateway, memory, self.settings, routes)
        bounds = self.settings.timings, self.settings.limits
        self.http = HttpServer(table.handle, gateway.knows, *bounds)
        open_table = Routes(gateway, memory, self.settings, status.routes("anyone"))
        self.monitor = HttpServer(open_table.handle, lambda _: False, *bounds)

    async def start(self) -> None:
        self.replicas.name = f"{socket.gethostname()}:{self.http_address.port}"
        announced = None
        try:
            await self._drains.sync()
            await self._pairing.check()
            await self.migration.convert_drains()
        except WrongStore as error:
            raise StartupError(str(error)) from None
        except StoreUnavailable:
            pass  # chat needs neither store
        if self.redis.up:
            with contextlib.suppress(StoreUnavailable):
                announced = await self._versions.announced()
        await self._policy_file.start(announced)
        if self.redis.up:
            with contextlib.suppress(StoreUnavailable):
                await self.replicas.heartbeat()
        self._start_loops()
        await self.http.start()
        await self.grpc.start()
        if self.settings.monitor:
            await self.monitor.start()
        self._background.start(self._become_ready())

    def _start_loops(self) -> None:
        repeat = self._background.repeat
        repeat(self.slots.tick, slots.TICK_SECONDS)
        repeat(self.endpoints.sweep, 0.5)
        repeat(self.endpoints.follow_dns, self.settings.timings.dns_interval)
        repeat(self.endpoints.follow_cluster, 1, self.endpoints.cluster_news)
        repeat(self._scaler.reconcile, scaler.SCALE_SECONDS)
        repeat(self.http.sweep, 2)
        repeat(self.monitor.sweep, 2)
        repeat(self.grpc.keyless.evict, EVICT_SECONDS)
        repeat(self.http.evict_handshakes, EVICT_SECONDS)
        repeat(self.replicas.heartbeat, replicas.BEAT_SECONDS)
        repeat(self._search.answer, ANSWER_SECONDS)
        repeat(self._editor.follow, FOLLOW_SECONDS, self._policy_news)
        repeat(self._policy_file.poll, policy_file.POLL_SECONDS)
        repeat(self._guard.check, guard.CHECK_SECONDS)
        repeat(self.live.reread_secrets, SECRETS_SECONDS)
        for step in (
            self._operations.bill_uptime,
            self._operations.sample_queues,
            self._operations.log_plugin_errors,
            self._recorder.flush,
            self._tenant_usage.sync,
        ):
            repeat(step, FLUSH_SECONDS)
        repeat(ChatHistoryReader(self._ledger, self.slots).forecast, FORECAST_SECONDS)
        repeat(self._problems.check, CHECK_SECONDS)
        repeat(self._problems.read_stores, READ_SECONDS)
        repeat(self._dispatcher.follow, dispatcher.FOLLOW_SECONDS, self._dispatcher.follow_alarm)
        repeat(self._dispatcher.feed, FEED_SECONDS, self._dispatcher.feed_alarm)
        repeat(self._dispatcher.renew, self.settings.timings.lease / 4)
        repeat(self._webhooks.deliver, DELIVER_SECONDS)
        repeat(self._totals.save, SAVE_SECONDS)
        repeat(self.migration.then(self._compact_totals), COMPACT_SECONDS)
        repeat(self._drains.sync, drains.SYNC_SECONDS)
        repeat(self._responses.sweep, SWEEP_SECONDS)
        repeat(self.migration.run, MIGRATION_SECONDS)
        repeat(self.recovery.check, recovery.CHECK_SECONDS)
        repeat(self.migration.then(self.retention.sweep), self.retention.every)
        if self._embedded:
            repeat(self._embedded.ensure_running, 2)

    async def _compact_totals(self) -> None:
        await self._totals.compact(clock.at_the_earliest())

    def _heard_of_version(self, version: int) -> None:
        if version != self.live.current.version:
            self._policy_news.ring()

    async def _become_ready(self) -> None:
        await self.endpoints.wait_for_probes()
        for _ in range(_HANDOVER_BEATS):
            if self.replicas.awaits_handover:
                await asyncio.sleep(replicas.BEAT_SECONDS)
        with contextlib.suppress(StoreUnavailable):
            await self.migration.convert_totals()
            await self._tenant_usage.sync()  # or a restart would lift the limits for a moment
        await self.grpc.set_ready(not self._draining)
        self.ready.set()
        log.info("ready", grpc=str(self.grpc_address), http=str(self.http_address))

    def _not_ready(self) -> str:
        if self._draining:
            return "The router is stopping."
        return "" if self.ready.is_set() else "The endpoints are being found and probed."

    async def drain(self) -> None:
        """Fails the readiness probe, returns the leases, and lets running calls finish."""
        self._draining = True
        await self.grpc.set_ready(False)
        grace = self.settings.drain_timeout

        async def finish_calls() -> None:
            # Load balancers keep sending until they have seen readiness drop.
            await asyncio.sleep(self.settings.drain_delay)
            self._jobs.closing = True
            await asyncio.gather(self.grpc.stop(grace), self.http.stop(grace))

        await asyncio.gather(
            finish_calls(), self._dispatcher.drain(min(grace, _LINE_DRAIN_SECONDS))
        )

    async def close(self) -> None:
        await asyncio.gather(self.grpc.stop(0), self.http.stop(0))
        if self.redis.up:
            await self._dispatcher.drain(0)
        self._dispatcher.stop()
        await self._backlog.flush()
        await self._background.stop()
        await self.endpoints.close()
        self._recorder.close_books()
        if self.redis.up:
            with contextlib.suppress(StoreUnavailable):
                await self._recorder.flush()
                await self._totals.publish(clock.now(), at_once=True)
                await self.replicas.leave()
        with contextlib.suppress(StoreUnavailable):
            await self._totals.save()
        await self.redis.close()
        await asyncio.to_thread(self._traces.close)
