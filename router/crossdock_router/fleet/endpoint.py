"""One engine address: its connections, and what probes have learned of it."""

import asyncio
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, get_args

from crossdock_backends import probe
from crossdock_backends.capabilities import Capabilities, Prober
from crossdock_backends.client import Origin
from crossdock_backends.dialects import DIALECTS, PLAIN_CHAT, TOKEN_API
from crossdock_backends.failures import Disconnected, EngineError, EngineFailure, NoRoute, Silent
from crossdock_backends.probe import Inventory
from crossdock_backends.routes import PATHS
from crossdock_policies.fleet.endpoints import Drain, ModelInLane, Outage
from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.policy.schema import Lane, Pool
from crossdock_policies.suggest import list_names
from crossdock_policies.weights import Weights
from crossdock_router.background import Alarm
from crossdock_router.fleet.capabilities import CapabilityWatch
from crossdock_router.fleet.failures import cause_of, kind_of
from crossdock_router.fleet.health import Health, Scope
from crossdock_router.fleet.probe_requests import send_probe
from crossdock_router.fleet.stalls import StallWatch
from crossdock_router.policy.secrets import Access
from crossdock_router.settings import Settings
from crossdock_router.telemetry.completion import Price

NOT_PROBED = "not probed yet"
_SILENT_CHECKS = 2
"""After this many unanswered health checks in a row, running work moves elsewhere."""
_BALANCED_FAILED_CHECKS = 4
"""Each check of a load-balanced address may reach another engine, so it takes this many."""
_MISSED_MODEL_SECONDS = 3600.0  # after this, a model's absence is taken to be intended
_JUST_NOW_SECONDS = 0.001
"""Output is timed by sweeps, so any tiny span means since the last sweep."""
_UNPROBED = Capabilities()
_LANES: tuple[Lane, ...] = get_args(Lane)


def _header_lines(headers: Mapping[str, str]) -> str:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items())


def _known(verdict: bool) -> asyncio.Future[bool]:
    future = asyncio.get_running_loop().create_future()
    future.set_result(verdict)
    return future


class Fault(NamedTuple):
    """What one replica finds wrong with an endpoint, which may still serve some work."""

    is_serving: bool
    cause: str


class Endpoint:
    """An engine at one address, in one pool."""

    def __init__(
        self,
        pool: str,
        url: str,
        config: Pool,
        access: Access,
        changed: Callable[["Endpoint"], None],
        settings: Settings,
    ) -> None:
        self.pool = pool
        self.url = url
        self.name = f"{pool} {url}"
        self.problem = NOT_PROBED
        self.inventory: Inventory | None = None
        self.gauges: dict[str, float] = {}
        self.probed = False
        self.alarm = Alarm()
        self.health = Health(url, self._send_probe, lambda: changed(self), settings)
        self.stalls = StallWatch(url, lambda: changed(self), settings.timings)
        self.capabilities = CapabilityWatch(
            self._prober, self._probe_capabilities, self._reidentify
        )
        self.epoch = 0
        """Rises whenever the engine may have been started again."""
        self._changed, self._timings = changed, settings.timings
        self._saw_reasoning = False
        self._answers_at_last_probe = self._answers_at_last_sweep = 0
        self._cache_tokens: int | None = None
        self._missed_models: dict[str, float] = {}
        self._probed_for: object = None
        self._failed_checks, self._inventory_due_at = 0, 0.0
        self._old_origins: list[Origin] = []
        self._connect(access)
        self.configure(config, access)

    @property
    def healthy(self) -> bool:
        return not self.problem

    @property
    def is_being_identified(self) -> bool:
        return self.capabilities.found is None and self.capabilities.is_probing

    @property
    def models(self) -> frozenset[str]:
        listed = self.inventory.models if self.inventory else ()
        return frozenset(self.config.models or listed)

    @property
    def serving(self) -> bool:
        outages = self._outages()
        ejected = {scope.model for scope in outages if scope.lane is None}
        return self.healthy and not self.stalls.is_hung and not (ejected and self.models <= ejected)

    @property
    def why_restarts(self) -> str:
        """Why long work that is cut here starts again. Empty if it can be resumed."""
        found = self.capabilities.found or _UNPROBED
        if self.config.load_balanced and not self.config.revision:
            return "no answer can be resumed, since the pool is load-balanced and has no `revision`"
        if found.stateful_default:
            return f"the server sets {found.stateful_default}, so no answer can be resumed"
        if found.no_token_api and "resume" in self.features:
            which = "work with tools" if PLAIN_CHAT in self.features else "chat"
            return f"long {which} restarts when it is cut; {found.no_token_api}"
        return ""

    @property
    def why_no_tools(self) -> str:
        """Why a probe has taken the feature `tools` away. A pool's `features` can overrule it."""
        if (self.capabilities.found or _UNPROBED).calls_tools or "tools" in self.config.features:
            return ""
        return f"start the engine with {self.dialect.tool_flags}"

    @property
    def why_ejected(self) -> str:
        """Why the endpoint gets no work, or none for some model. Empty if it is healthy."""
        causes = [f"ejected for {m}: {outage.cause}" for m, outage in self._outages().items()]
        since = time.monotonic() - _MISSED_MODEL_SECONDS
        served = {*self.models, *(self.config.models or {}).values()}
        missed = [m for m, at in self._missed_models.items() if at > since and m not in served]
        if missed:
            now = list_names(self.models)
            causes.append(
                f"ejected for {list_names(missed)}: it no longer lists that; it lists {now}"
            )
        if self.stalls.is_hung:
            causes.append("it gives no output, and does not answer a probe request")
        return self.problem or "; ".join(causes)

    @property
    def key(self) -> str | None:
        return self._access.key

    def configure(self, config: Pool, access: Access) -> None:
        self.config, self.price = config, Price.of_pool(config)
        if access != self._access:
            self._old_origins += (self.origin, self._probe_origin)
            self._connect(access)
            for origin in (self.origin, self._probe_origin):
                origin.path_is_versioned = self._old_origins[-1].path_is_versioned
            self.alarm.ring()
        self.lane_headers = {lane: _header_lines(config.headers.get(lane, {})) for lane in _LANES}
        for origin in (self.origin, self._probe_origin):
            origin.probe_headers = self.lane_headers["interactive"]
        self._identify()
        asked = config.priority, config.features, config.models, config.revision
        if asked != self._probed_for:
            self._probed_for = asked
            if self.capabilities.found:
                self.capabilities.doubt()

    def status(self, draining: Drain | None = None) -> EndpointStatus:
        models = self.inventory.models if self.inventory else None
        outages: dict[ModelInLane, Outage] = {
            (scope.model, lane): outage
            for scope, outage in sorted(self._outages().items(), key=lambda item: item[1].until)
            for lane in ([scope.lane] if scope.lane else _LANES)
        }
        return EndpointStatus(
            self.pool,
            self.url,
            self.healthy,
            models,
            self.features,
            draining,
            outages,
            self.health.suspect,
            self.health.share,
            self._cache_tokens,
            self.contexts,
            self.weights,
            self.stalls.is_stalled,
        )

    def headers_for(self, lane: Lane, callers: Mapping[str, str]) -> str:
        """Returns the header lines that the pool adds to a request."""
        if not self.config.forward_headers:
            return self.lane_headers[lane]
        given = ((name, callers.get(name, "")) for name in self.config.forward_headers)
        # A gRPC caller's values have not passed an HTTP parser.
        safe = {
            name: text for name, text in given if text and text.isascii() and text.isprintable()
        }
        return _header_lines(safe | self.config.headers.get(lane, {}))

    def succeeded(self, after_rejection: bool) -> None:
        """`after_rejection` says that the request succeeded only without the router's changes."""
        self.health.succeeded(self.config.max_concurrency)
        if after_rejection and not self._saw_reasoning:
            self.capabilities.doubt()

    def failed(
        self, failure: EngineFailure, model: str, route: str, lane: Lane
    ) -> asyncio.Future[bool]:
        """Acts on a request's failure. The result is whether the endpoint is healthy after all."""
        kind, status = kind_of(failure), failure.status if isinstance(failure, EngineError) else 0
        scope = Scope(model, lane if status == 429 else None)
        if isinstance(failure, Disconnected):
            self.epoch += 1
            self.capabilities.doubt_weights()
            self.alarm.ring()
        if self.config.load_balanced and kind != "refused" and status != 429:
            self.origin.drop_idle()
            if not self.health.failed_behind_balancer():
                # A line is not to blame for a bad engine. A call must not be retried for long.
                return _known(lane == "interactive")
        elif kind == "unreachable":
            self._mark_down(failure)
        elif kind == "backoff" and isinstance(failure, EngineError):
            seconds = failure.retry_after or 0.0
            self.health.eject(scope, route, seconds, f"{cause_of(failure)} of {seconds:.0f} s")
        if not self.healthy or (self.stalls.is_stalled and isinstance(failure, Disconnected)):
            return _known(False)
        # One request can cause any answer, so only a probe of our own can tell.
        return self.health.check(scope, route)

    def probe_stall(self, model: str | None) -> None:
        # A token price would be paid for each probe, and such an API has a timeout of its own.
        is_paid = self.config.usd_per_million_tokens is not None
        if not self.models or (is_paid and not self.origin.stalled_streams(0, time.monotonic())):
            self.stalls.reset()
        else:
            self.alarm.ring()
            self.stalls.start_probing(partial(self._probe_times_out, model or min(self.models)))

    def saw_reasoning(self) -> None:
        """An answer has shown a reasoning parser, which the probes may have missed."""
        if PLAIN_CHAT in self.features:
            self._saw_reasoning = True
            self._reidentify()

    def watch_weights(self) -> None:
        """Work waits for a revision, which this engine may load at any moment."""
        if self.healthy and self._has_versions:
            self.capabilities.watch_weights()

    async def refresh_weights(self) -> None:
        if self.healthy and self._has_versions:
            await self.capabilities.confirm_weights()

    @property
    def _has_versions(self) -> bool:
        resumes = "resume" in self.config.features_with(self.dialect_name)
        return resumes and self.dialect.resumes_by_ids and not self.config.revision

    async def confirm_weights(self) -> None:
        """Makes `weights` current, since the engine may have been replaced a moment ago."""
        if self.config.revision is None and not await self.capabilities.confirm_weights():
            raise EngineFailure("The engine did not say which weights it runs.")

    async def probe(self, has_healthy_peer: bool) -> None:
        inventory = self.inventory
        try:
            if not self.healthy:
                await probe.find_api_path(self._probe_origin)
                self.origin.path_is_versioned = self._probe_origin.path_is_versioned
            # A gateway may route only the API, so its list of models stands for its health.
            is_balanced, timeout = self.config.load_balanced, self._timings.health_timeout
            if not is_balanced:
                await probe.check_health(self._probe_origin, self.dialect, timeout)
            if due := time.monotonic() >= self._inventory_due_at:
                self._inventory_due_at = time.monotonic() + self._timings.inventory_interval
            if due or not self.healthy or is_balanced or self.dialect.health_path is None:
                inventory = await probe.read_inventory(self._probe_origin, not self.config.models)
            self._failed_checks = 0
            self._learn("", inventory)
            self._refresh_capabilities()
            self.probed = True
            if due and not is_balanced:
                self.gauges = await probe.read_gauges(self._probe_origin, self.dialect)
                size = int(self.gauges.get("cache_tokens", 0))
                if size and size != self._cache_tokens:
                    self._cache_tokens = size
                    self._changed(self)
        except EngineFailure as failure:
            self._check_failed(failure, has_healthy_peer)
        self.probed = True

    def _check_failed(self, failure: EngineFailure, has_healthy_peer: bool) -> None:
        is_balanced = self.config.load_balanced
        is_silent = isinstance(failure, Disconnected | NoRoute)
        self._failed_checks = self._failed_checks + 1 if is_balanced or is_silent else 0
        max_failures = _BALANCED_FAILED_CHECKS if is_balanced else _SILENT_CHECKS
        is_sure = self._failed_checks >= max_failures
        # A pool's last endpoint gets longer, because a slow answer is better than none.
        is_enough = not is_balanced and (has_healthy_peer or not is_silent)
        if is_sure or is_enough or not self.healthy:
            self._learn(str(failure), self.inventory)
        if is_balanced:
            self._probe_origin.drop_idle()
        if is_silent and is_sure:
            self.origin.fail_silent(self._timings.health_timeout, time.monotonic())
        elif is_silent:
            self.alarm.ring()

    def sweep(self, now: float) -> None:
        self.health.sweep(now)
        has_answered = self.health.answers != self._answers_at_last_sweep
        self._answers_at_last_sweep = self.health.answers
        has_output = has_answered or self.origin.decoded_within(_JUST_NOW_SECONDS, now)
        self.stalls.sweep(now, has_output, self.origin.in_use)
        for origin in (self.origin, self._probe_origin, *self._old_origins):
            origin.sweep(now)
        for origin in [origin for origin in self._old_origins if not origin.in_use]:
            origin.close()
            self._old_origins.remove(origin)

    def close(self) -> None:
        self.health.close()
        self.stalls.reset()
        self.capabilities.close()
        for origin in (self.origin, self._probe_origin, *self._old_origins):
            origin.close()

    def _mark_down(self, failure: EngineFailure) -> None:
        self._learn(str(failure), self.inventory)
        self.alarm.ring()

    async def _probe_times_out(self, model: str) -> bool:
        route = next((each for each in PATHS if each in self.features), "chat")
        try:
            failure = await self._send_probe(Scope(model), route)
        except LookupError:
            return False
        if failure and not isinstance(failure, Silent):
            self.failed(failure, model, route, "interactive")
        return isinstance(failure, Silent)

    async def _send_probe(self, scope: Scope, route: str) -> EngineFailure | None:
        seconds = min(self._timings.probe_request_timeout, self.config.timeout)
        failure = await send_probe(self, scope, route, seconds)
        if failure and kind_of(failure) == "unreachable" and not self.config.load_balanced:
            self._mark_down(failure)
        return failure

    def _connect(self, access: Access) -> None:
        self._access = access
        # Probes keep their own connection, so that their timeouts never touch a call's.
        self.origin, self._probe_origin = (
            Origin(self.url, key=access.key, tls=access.tls, host_name=access.host_name)
            for _ in range(2)
        )

    def _outages(self) -> dict[Scope, Outage]:
        if not (self._unlisted and (self.capabilities.found or _UNPROBED).answers_any_name):
            return dict(self.health.outages)
        assert self.inventory is not None
        listed = list_names(self.inventory.models)
        return self.health.outages | {
            Scope(ours): Outage(f"the pool expects {theirs}, but the engine lists {listed}", 0.0)
            for ours, theirs in self._unlisted.items()
        }

    def _refresh_capabilities(self) -> None:
        features = self.config.features_with(self.dialect_name)
        resumes = "resume" in features
        may_lack_tools = "tools" in features and bool(self.dialect.tool_flags)
        sends_priority = bool(self.dialect.priorities(self.config.priority))
        is_used = self.origin.in_use or self.health.answers != self._answers_at_last_probe
        self._answers_at_last_probe = self.health.answers
        self.capabilities.keep_fresh(
            resumes or sends_priority or may_lack_tools or bool(self._unlisted),
            is_used and self._has_versions,
        )

    def _prober(self) -> Prober | None:
        bases = self.inventory.bases if self.inventory else {}
        names = (self.names.get(model, model) for model in self.models)
        model = min(names, key=lambda name: (name in bases or ":" in name, name), default=None)
        return Prober(self._probe_origin, self.dialect, model, self._reread) if model else None

    async def _reread(self) -> None:
        inventory = await probe.read_inventory(self._probe_origin, not self.config.models)
        if inventory != self.inventory:
            self.inventory, self.epoch = inventory, self.epoch + 1
            self._reidentify()

    async def _probe_capabilities(self, prober: Prober) -> Capabilities:
        priority = self.dialect.priorities(self.config.priority).get("interactive")
        features = self.config.features_with(self.dialect_name) - self._missing_routes
        # Hosted APIs list only some of their names, and refuse those that they do not have.
        checks_names = bool(self._unlisted) and self.dialect.health_path is None
        return await prober.capabilities(features, priority, checks_names)

    def _reidentify(self) -> None:
        self._identify()
        self._changed(self)

    def _identify(self) -> None:
        engine: str = self.config.engine
        if self.inventory and "engine" not in self.config.model_fields_set:
            # Where the policy names no engine, believe one that names itself.
            engine = self.inventory.engine if self.inventory.engine in DIALECTS else engine
        self.dialect_name, self.dialect = engine, DIALECTS[engine]
        routes = self.inventory.routes if self.inventory else None
        self._missing_routes = frozenset() if routes is None else PATHS.keys() - routes
        found = self.capabilities.found or _UNPROBED
        self.features = self._with_ways_to_resume(
            self.config.features_with(engine) - self._missing_routes, found
        )
        if self.why_no_tools:
            self.features -= {"tools"}
        self._name_models()
        self.named_version = next((each.named_version for each in self.weights.values()), None)
        self.priorities = self.dialect.priorities(self.config.priority) if found.priority else {}
        self.reports_stream_usage = found.stream_options
        framework = self.inventory and self.inventory.framework
        self.engine: str = f"crossdock-{framework}" if framework else engine
        self.device: str = (self.inventory and self.inventory.device) or self.config.accelerator

    def _with_ways_to_resume(self, features: frozenset[str], found: Capabilities) -> frozenset[str]:
        if found.stateful_default or "resume" not in features:
            return features - {"resume"}
        has_parser = found.parses_reasoning or self._saw_reasoning
        ways = {TOKEN_API: found.token_api, PLAIN_CHAT: found.continues_text and not has_parser}
        return features | {
            w for w, has in ways.items() if has and f"-{w}" not in self.config.features
        }

    def _name_models(self) -> None:
        inventory = self.inventory or Inventory(frozenset())
        listed = self.config.models or {name: name for name in inventory.models}
        self.contexts = {
            ours: inventory.contexts[theirs]
            for ours, theirs in listed.items()
            if theirs in inventory.contexts
        }
        self.names: dict[str, str] = {}
        """What to send for each model that the engine knows by another name."""
        self.weights: dict[str, Weights] = {}
        self._unlisted = {
            ours: theirs
            for ours, theirs in listed.items()
            if inventory.models and inventory.models.isdisjoint((theirs, theirs.partition(":")[2]))
        }
        found = self.capabilities.found
        for ours, theirs in listed.items():
            if found or "resume" not in self.features:
                names = filter(None, (inventory.bases.get(theirs), theirs))
                source = " ".join(inventory.roots.get(name, name) for name in names)
                identity = (found or _UNPROBED).version, (found or _UNPROBED).fingerprint
                self.weights[ours] = Weights(self.pool, self.config.revision, source, *identity)
            if base := inventory.bases.get(theirs):
                theirs = self.dialect.adapter_name.format(base=base, adapter=theirs)
            if theirs != ours:
                self.names[ours] = theirs

    def _learn(self, problem: str, inventory: Inventory | None) -> None:
        news = bool(problem) != bool(self.problem) or not self.probed
        changed = news or inventory != self.inventory
        if self.inventory and inventory and changed:
            gone = self.inventory.models - inventory.models
            self._missed_models = dict.fromkeys(gone, time.monotonic()) or self._missed_models
        is_other = self.inventory is not None and self.inventory.is_other(inventory)
        if changed and not problem and (news or is_other):
            self.capabilities.forget()
            self.epoch, self._saw_reasoning = self.epoch + 1, False
        self.problem, self.inventory = problem, inventory
        if changed:
            self._reidentify()
