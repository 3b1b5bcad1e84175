"""One engine address: its connections, and what probes have learned of it."""

import asyncio
import time
from collections.abc import Callable, Iterable

import msgspec
import structlog

from crossdock_backends import probe
from crossdock_backends.client import Origin
from crossdock_backends.dialects import DIALECTS
from crossdock_backends.failures import Disconnected, EngineError, EngineFailure, Silent
from crossdock_backends.probe import Inventory
from crossdock_backends.routes import PATHS
from crossdock_backends.usage import Tokens
from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.policy.schema import Pool
from crossdock_policies.suggest import list_names
from crossdock_router.background import Alarm
from crossdock_router.fleet.added_fields import AddedFields
from crossdock_router.fleet.failures import (
    FAILS,
    REFUSES_US,
    REJECTS,
    UNREACHABLE,
    cause_of,
    row_of,
)
from crossdock_router.fleet.health import Health
from crossdock_router.policy.secrets import Access

log = structlog.get_logger()

_INVENTORY_EVERY = 3  # probes
_SILENT_PROBES = 3  # after this many in a row, work on the endpoint moves elsewhere
TEST_SECONDS = 10.0
_MISSED_MODEL_SECONDS = 3600.0  # after this, a model that went from the list was meant to


class Endpoint:
    def __init__(
        self,
        pool: str,
        url: str,
        config: Pool,
        access: Access,
        changed: Callable[["Endpoint"], None],
    ) -> None:
        self.pool = pool
        self.url = url
        self.problem = "not probed yet"
        self.inventory: Inventory | None = None
        self.gauges: dict[str, float] = {}
        self.probed = False
        self.alarm = Alarm()
        self.health = Health(url, self._test, lambda: changed(self))
        self.added_fields = AddedFields()
        self._changed = changed
        self._cache_tokens: int | None = None
        self._missed_models: dict[str, float] = {}
        self._rounds = self._silent_probes = 0
        self._old_origins: list[Origin] = []
        self._connect(access)
        self.configure(config, access)

    @property
    def healthy(self) -> bool:
        return not self.problem

    @property
    def models(self) -> frozenset[str]:
        listed = self.inventory.models if self.inventory else ()
        return frozenset(self.config.models or listed)

    @property
    def serving(self) -> bool:
        outages = self.health.outages
        return self.healthy and not (outages and self.models <= outages.keys())

    @property
    def why_out(self) -> str:
        """Why it gets no work, or none for some model. Empty if all is well."""
        causes = [f"out for {m}: {outage.cause}" for m, outage in self.health.outages.items()]
        since = time.monotonic() - _MISSED_MODEL_SECONDS
        served = {*self.models, *(self.config.models or {}).values()}
        missed = [m for m, at in self._missed_models.items() if at > since and m not in served]
        if missed:
            now = list_names(self.models)
            causes.append(f"out for {list_names(missed)}: it no longer lists that; it lists {now}")
        return self.problem or "; ".join(causes)

    @property
    def in_use(self) -> bool:
        return self.origin.in_use or bool(self._old_origins)

    def configure(self, config: Pool, access: Access) -> None:
        self.config = config
        if access != self._access:
            self._old_origins += (self.origin, self._probe_origin)
            self._connect(access)
            for origin in (self.origin, self._probe_origin):
                origin.path_is_versioned = self._old_origins[-1].path_is_versioned
            self.alarm.ring()
        self._identify()

    def status(self, draining: bool) -> EndpointStatus:
        models = self.inventory.models if self.inventory else None
        health = self.health
        standing = (
            dict(health.outages),
            health.suspect,
            health.share,
            self._cache_tokens,
            self.contexts,
        )
        return EndpointStatus(
            self.pool, self.url, self.healthy, models, self.features, draining, *standing
        )

    def failed(self, failure: EngineFailure, model: str, route: str) -> asyncio.Future[bool]:
        """Does what the failure table says. The result is whether the endpoint is sound."""
        effect = row_of(failure).endpoint
        if isinstance(failure, Disconnected):
            self.alarm.ring()
        if effect == "suspect" and self.healthy:
            return self.health.examine(model, route)
        if effect == "down":
            self._mark_down(failure)
        elif effect == "rests" and isinstance(failure, EngineError):
            seconds = failure.retry_after or 0.0
            self.health.rest(model, route, seconds, f"{cause_of(failure)} of {seconds:.0f} s")
        sound = asyncio.get_running_loop().create_future()
        sound.set_result(effect == "sound")
        return sound

    async def probe(self, has_healthy_peer: bool) -> None:
        inventory = self.inventory
        try:
            if not self.healthy:
                await probe.find_api_path(self._probe_origin)
                self.origin.path_is_versioned = self._probe_origin.path_is_versioned
            await probe.check_health(self._probe_origin, self.dialect)
            due = self._rounds % _INVENTORY_EVERY == 0
            if due or not self.healthy or self.dialect.health_path is None:
                inventory = await probe.read_inventory(self._probe_origin, not self.config.models)
            self._silent_probes = 0
            self._learn("", inventory)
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
            # A pool's last endpoint gets more patience: slow beats refusing every call.
            if hung or has_healthy_peer or not self.healthy:
                self._learn(str(failure), inventory)
            if hung:
                self.origin.fail_silent(probe.PROBE_SECONDS, time.monotonic())
        except EngineFailure as failure:
            self._learn(str(failure), inventory)
        self._rounds += 1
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
        for origin in (self.origin, self._probe_origin, *self._old_origins):
            origin.close()

    def _mark_down(self, failure: EngineFailure) -> None:
        self._learn(str(failure), self.inventory)
        self.alarm.ring()

    async def _test(self, model: str, route: str) -> EngineFailure | None:
        """Tries other routes too, since the engine may simply lack the one that a caller used."""
        if model not in self.models:
            raise LookupError(model)
        first = None
        others = (each for each in PATHS if each in self.features - {"responses"})
        for each in dict.fromkeys(r for r in (route, *others) if r != "tokenize"):
            failure = await self._test_route(model, each)
            if failure is None or (first is None and row_of(failure) is REJECTS):
                return None
            first = first or failure
            if row_of(failure) is UNREACHABLE:
                self._mark_down(failure)
                return failure
            if not isinstance(failure, EngineError) or row_of(failure) not in (
                FAILS,
                REFUSES_US,
                REJECTS,
            ):
                break
        return first

    async def _test_route(self, model: str, route: str) -> EngineFailure | None:
        urgent = {"priority": self.priorities["interactive"]} if self.priorities else {}
        fields = self.added_fields.taken(route, urgent)
        seconds, before = min(TEST_SECONDS, self.config.timeout), self.health.answers
        try:
            await probe.send_test(self.origin, self.names.get(model, model), route, fields, seconds)
        except Silent as failure:
            # An engine that answers others, or is still writing to them, has only a long queue.
            writes = self.origin.wrote_within(seconds / 2, time.monotonic())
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

    def _identify(self) -> None:
        engine: str = self.config.engine
        if self.inventory and "engine" not in self.config.model_fields_set:
            # Where the policy names no engine, believe one that names itself.
            engine = self.inventory.engine if self.inventory.engine in DIALECTS else engine
        self.dialect_name, self.dialect = engine, DIALECTS[engine]
        self.features = self.config.features_with(engine)
        if self.inventory and self.inventory.routes is not None:
            self.features -= PATHS.keys() - self.inventory.routes
        self._name_models()
        self.priorities = self.dialect.priorities(self.config.priority)
        framework = self.inventory and self.inventory.framework
        self.engine: str = f"crossdock-{framework}" if framework else engine
        self.device: str = (self.inventory and self.inventory.device) or self.config.accelerator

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
        for ours, theirs in listed.items():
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
        if news:  # it may have been started again with other flags
            self.added_fields = AddedFields()
        self.problem, self.inventory = problem, inventory
        if changed:
            self._identify()
        if news and problem:
            log.warning("endpoint_down", pool=self.pool, endpoint=self.url, cause=problem)
        elif news:
            log.info("endpoint_up", pool=self.pool, endpoint=self.url, device=self.device)
        if changed:
            self._changed(self)


class Attempt(msgspec.Struct, gc=False):
    """One try on one endpoint."""

    endpoint: Endpoint
    via: str
    started: float
    queue_seconds: float
    # "ok", "preempted", "cancelled", or an error's kind.
    outcome: str = "cancelled"
    seconds: float = 0.0
    first_token_at: float | None = None
    """When the caller got its first event of this attempt."""
    output_at: float | None = None
    tokens: Tokens = Tokens()
    """Of the whole answer, in the attempt that ends it."""
    written: int = 0
    kept: int = 0
    reread: int = 0
    """The tokens of the prompt and the partial answer that it went on from."""

    @property
    def usd(self) -> float | None:
        read = self.tokens.prompt + self.reread
        return self.endpoint.config.price(self.seconds, read, self.tokens.completion)

    @property
    def failed(self) -> bool:
        return self.outcome not in ("ok", "preempted", "cancelled")


def usd_of(attempts: Iterable[Attempt]) -> float | None:
    prices = [attempt.usd for attempt in attempts]
    return None if None in prices else sum(filter(None, prices))
