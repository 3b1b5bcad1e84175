"""One engine address: its connections, and what probes have learned of it."""

import time
from collections.abc import Callable

import msgspec
import structlog

from crossdock_backends import probe
from crossdock_backends.client import Origin
from crossdock_backends.dialects import DIALECTS, with_changes
from crossdock_backends.failures import Disconnected, EngineFailure
from crossdock_backends.probe import Inventory
from crossdock_backends.routes import PATHS
from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.policy.schema import Pool
from crossdock_router.background import Alarm
from crossdock_router.policy.secrets import Access

log = structlog.get_logger()

_INVENTORY_EVERY = 3  # probes
_SILENT_PROBES = 3  # after this many in a row, work on the endpoint moves elsewhere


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
        self._changed = changed
        self._rounds = self._silent_probes = 0
        self._old_origins: list[Origin] = []
        self._connect(access)
        self.configure(config, access)

    @property
    def healthy(self) -> bool:
        return not self.problem

    @property
    def in_use(self) -> bool:
        return self.origin.in_use or bool(self._old_origins)

    def configure(self, config: Pool, access: Access) -> None:
        self.config = config
        if access != self._access:
            self._old_origins += (self.origin, self._probe_origin)
            self._connect(access)
            self.alarm.ring()
        self._identify()

    def status(self, draining: bool) -> EndpointStatus:
        features = with_changes(self._dialect.features, self.config.features)
        if self.inventory and self.inventory.routes is not None:
            features -= PATHS.keys() - self.inventory.routes
        models = self.inventory.models if self.inventory else None
        return EndpointStatus(self.pool, self.url, self.healthy, models, features, draining)

    def mark_down(self, problem: str) -> None:
        self._learn(problem, self.inventory)
        self.alarm.ring()

    async def probe(self, has_healthy_peer: bool) -> None:
        inventory = self.inventory
        try:
            await probe.check_health(self._probe_origin, self._dialect)
            due = self._rounds % _INVENTORY_EVERY == 0
            if due or not self.healthy or self._dialect.health_path is None:
                inventory = await probe.read_inventory(self._probe_origin, not self.config.models)
            self._silent_probes = 0
            self._learn("", inventory)
            self.probed = True
            if due:
                self.gauges = await probe.read_gauges(self._probe_origin, self._dialect)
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
        for origin in (self.origin, self._probe_origin, *self._old_origins):
            origin.sweep(now)
        for origin in [origin for origin in self._old_origins if not origin.in_use]:
            origin.close()
            self._old_origins.remove(origin)

    def close(self) -> None:
        for origin in (self.origin, self._probe_origin, *self._old_origins):
            origin.close()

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
        self._dialect = DIALECTS[engine]
        self.priorities = self._dialect.priorities(self.config.priority)
        framework = self.inventory and self.inventory.framework
        self.engine: str = f"crossdock-{framework}" if framework else engine
        self.device: str = (self.inventory and self.inventory.device) or self.config.accelerator

    def _learn(self, problem: str, inventory: Inventory | None) -> None:
        news = bool(problem) != bool(self.problem) or not self.probed
        changed = news or inventory != self.inventory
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
    prompt_tokens: int = 0
    completion_tokens: int = 0
