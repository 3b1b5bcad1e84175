"""One engine address: its connections, and what probes have learned of it."""

import asyncio
import time
from collections.abc import Callable

import structlog

from crossdock_backends import probe
from crossdock_backends.capabilities import Capabilities, Prober
from crossdock_backends.client import Origin
from crossdock_backends.dialects import DIALECTS, PLAIN_CHAT, TOKEN_API
from crossdock_backends.failures import Disconnected, EngineError, EngineFailure, Silent
from crossdock_backends.probe import Inventory
from crossdock_backends.routes import PATHS
from crossdock_policies.fleet.endpoints import Outage
from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.policy.schema import Pool
from crossdock_policies.suggest import list_names
from crossdock_policies.weights import Weights
from crossdock_router.background import Alarm
from crossdock_router.fleet.capabilities import CapabilityWatch
from crossdock_router.fleet.failures import cause_of, kind_of
from crossdock_router.fleet.health import Health
from crossdock_router.policy.secrets import Access
from crossdock_router.settings import Settings
from crossdock_router.telemetry.completion import Price

log = structlog.get_logger()

_SILENT_PROBES = 3  # after this many in a row, work on the endpoint moves elsewhere
_MISSED_MODEL_SECONDS = 3600.0  # after this, a model's absence is taken to be intended
_UNPROBED = Capabilities()
_PRICE_UNITS = ((1, 0, 0), (0, 1, 0), (0, 0, 1))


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
        self.problem = "not probed yet"
        self.inventory: Inventory | None = None
        self.gauges: dict[str, float] = {}
        self.probed = False
        self.alarm = Alarm()
        self.health = Health(url, self._send_probe, lambda: changed(self), settings)
        self.capabilities = CapabilityWatch(
            self._prober, self._probe_capabilities, self._reidentify
        )
        self.epoch = 0
        """Rises whenever the engine may have been started again."""
        self._changed, self._timings = changed, settings.timings
        self._saw_reasoning = False
        self._answers_at_last_probe = 0
        self._cache_tokens: int | None = None
        self._missed_models: dict[str, float] = {}
        self._probed_for: object = None
        self._silent_probes, self._inventory_due_at = 0, 0.0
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
        return self.healthy and not (outages and self.models <= outages.keys())

    @property
    def why_restarts(self) -> str:
        """Why long work that is cut here starts again. Empty if it can be resumed."""
        found = self.capabilities.found or _UNPROBED
        if found.stateful_default:
            return f"the server sets {found.stateful_default}, so no answer can be resumed"
        if found.no_token_api and "resume" in self.features:
            which = "work with tools" if PLAIN_CHAT in self.features else "chat"
            return f"long {which} restarts when it is cut; {found.no_token_api}"
        return ""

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
        return self.problem or "; ".join(causes)

    @property
    def key(self) -> str | None:
        return self._access.key

    def configure(self, config: Pool, access: Access) -> None:
        self.config, rates = config, [config.price(*unit) for unit in _PRICE_UNITS]
        self.price = None if rates[0] is None else Price._make(rates)
        if access != self._access:
            self._old_origins += (self.origin, self._probe_origin)
            self._connect(access)
            for origin in (self.origin, self._probe_origin):
                origin.path_is_versioned = self._old_origins[-1].path_is_versioned
            self.alarm.ring()
        self._identify()
        if (asked := (config.priority, config.features, config.models)) != self._probed_for:
            self._probed_for = asked
            if self.capabilities.found:
                self.capabilities.doubt()

    def status(self, draining: bool) -> EndpointStatus:
        models = self.inventory.models if self.inventory else None
        health = self.health
        standing = (
            self._outages(),
            health.suspect,
            health.share,
            self._cache_tokens,
            self.contexts,
            self.weights,
        )
        return EndpointStatus(
            self.pool, self.url, self.healthy, models, self.features, draining, *standing
        )

    def succeeded(self, after_rejection: bool) -> None:
        """`after_rejection` says that the request succeeded only without the router's changes."""
        self.health.succeeded(self.config.max_concurrency)
        if after_rejection and not self._saw_reasoning:
            self.capabilities.doubt()

    def failed(self, failure: EngineFailure, model: str, route: str) -> asyncio.Future[bool]:
        """Acts on a request's failure. The result is whether the endpoint is healthy after all."""
        kind = kind_of(failure)
        if isinstance(failure, Disconnected):
            self.epoch += 1
            self.capabilities.doubt_weights()
            self.alarm.ring()
        if kind == "unreachable":
            self._mark_down(failure)
        elif kind == "backoff" and isinstance(failure, EngineError):
            seconds = failure.retry_after or 0.0
            self.health.eject(model, route, seconds, f"{cause_of(failure)} of {seconds:.0f} s")
        elif self.healthy:
            # One request can cause any answer, so only a probe of our own can tell.
            return self.health.check(model, route)
        is_healthy = asyncio.get_running_loop().create_future()
        is_healthy.set_result(False)
        return is_healthy

    def saw_reasoning(self) -> None:
        """An answer has shown a reasoning parser, which the probes may have missed."""
        if PLAIN_CHAT in self.features:
            self._saw_reasoning = True
            self._reidentify()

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
            await probe.check_health(self._probe_origin, self.dialect, self._timings.health_timeout)
            if due := time.monotonic() >= self._inventory_due_at:
                self._inventory_due_at = time.monotonic() + self._timings.inventory_interval
            if due or not self.healthy or self.dialect.health_path is None:
                inventory = await probe.read_inventory(self._probe_origin, not self.config.models)
            self._silent_probes = 0
            self._learn("", inventory)
            self._refresh_capabilities()
            self.probed = True
            if due:
                self.gauges = await probe.read_gauges(self._probe_origin, self.dialect)
                size = int(self.gauges.get("cache_tokens", 0))
                if size and size != self._cache_tokens:
                    self._cache_tokens = size
                    self._changed(self)
        except Disconnected as failure:
            self._silent_probes += 1
            hung = self._silent_probes >= _SILENT_PROBES
            # A pool's last endpoint gets longer, because a slow answer is better than none.
            if hung or has_healthy_peer or not self.healthy:
                self._learn(str(failure), inventory)
            if hung:
                self.origin.fail_silent(self._timings.health_timeout, time.monotonic())
        except EngineFailure as failure:
            self._learn(str(failure), inventory)
        self.probed = True

    def sweep(self, now: float) -> None:
        self.health.sweep(now)
        for origin in (self.origin, self._probe_origin, *self._old_origins):
            origin.sweep(now)
        for origin in [origin for origin in self._old_origins if not origin.in_use]:
            origin.close()
            self._old_origins.remove(origin)

    def close(self) -> None:
        self.health.close()
        self.capabilities.close()
        for origin in (self.origin, self._probe_origin, *self._old_origins):
            origin.close()

    def _mark_down(self, failure: EngineFailure) -> None:
        self._learn(str(failure), self.inventory)
        self.alarm.ring()

    async def _send_probe(self, model: str, route: str) -> EngineFailure | None:
        """Tries other routes too, since the engine may simply lack the one that a caller used."""
        if model not in self.models:
            raise LookupError(model)
        first = None
        others = (each for each in PATHS if each in self.features - {"responses"})
        for each in dict.fromkeys(r for r in (route, *others) if r != "tokenize"):
            failure = await self._send_probe_on(model, each)
            if failure is None or (first is None and kind_of(failure) == "rejected"):
                return None
            first = first or failure
            if kind_of(failure) == "unreachable":
                self._mark_down(failure)
                return failure
            if not isinstance(failure, EngineError) or kind_of(failure) in ("busy", "backoff"):
                break
        return first

    async def _send_probe_on(self, model: str, route: str) -> EngineFailure | None:
        is_known = self.priorities and self.capabilities.found
        fields = {"priority": self.priorities["interactive"]} if is_known else {}
        seconds = min(self._timings.probe_request_timeout, self.config.timeout)
        before = self.health.answers
        try:
            await probe.send_test(self.origin, self.names.get(model, model), route, fields, seconds)
        except Silent as failure:
            # An engine that answers others, or is still decoding for them, has only a long queue.
            writes = self.origin.decoded_within(seconds / 2, time.monotonic())
            return None if writes or self.health.answers > before else failure
        except EngineFailure as failure:
            return failure
        return None

    def _connect(self, access: Access) -> None:
        self._access = access
        # Probes keep their own connection, so that their timeouts never touch a call's.
        self.origin, self._probe_origin = (
            Origin(self.url, key=access.key, tls=access.tls, host_name=access.host_name)
            for _ in range(2)
        )

    def _outages(self) -> dict[str, Outage]:
        if not (self._unlisted and (self.capabilities.found or _UNPROBED).answers_any_name):
            return dict(self.health.outages)
        assert self.inventory is not None
        listed = list_names(self.inventory.models)
        return self.health.outages | {
            ours: Outage(f"the pool expects {theirs}, but the engine lists {listed}", 0.0)
            for ours, theirs in self._unlisted.items()
        }

    def _refresh_capabilities(self) -> None:
        resumes = "resume" in self.config.features_with(self.dialect_name)
        sends_priority = bool(self.dialect.priorities(self.config.priority))
        is_used = self.origin.in_use or self.health.answers != self._answers_at_last_probe
        self._answers_at_last_probe = self.health.answers
        has_versions = resumes and self.dialect.resumes_by_ids and not self.config.revision
        self.capabilities.keep_fresh(
            resumes or sends_priority or bool(self._unlisted), is_used and has_versions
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
        self._name_models()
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
        if (
            changed
            and not problem
            and (news or (self.inventory and self.inventory.is_other(inventory)))
        ):
            self.capabilities.forget()
            self.epoch, self._saw_reasoning = self.epoch + 1, False
        self.problem, self.inventory = problem, inventory
        if changed:
            self._identify()
        if news and problem:
            log.warning("endpoint_down", pool=self.pool, endpoint=self.url, cause=problem)
        elif news:
            log.info("endpoint_up", pool=self.pool, endpoint=self.url, device=self.device)
        if changed:
            self._changed(self)
