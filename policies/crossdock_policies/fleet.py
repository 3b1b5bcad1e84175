"""The endpoints and their load, indexed so that placement costs the same among 10 or 1,000."""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping

import msgspec

from crossdock_policies.affinity import PrefixIndex
from crossdock_policies.backfill import Throttle
from crossdock_policies.claim import Claim
from crossdock_policies.schema import Policy, Pool
from crossdock_policies.speed import Speed

_MOST_MODELS_MEASURED = 1024
_LEAST_BESIDE_SPILL = 0.125


class EndpointStatus(msgspec.Struct, frozen=True):
    pool: str
    url: str
    healthy: bool
    models: frozenset[str] | None
    """None until first learned."""
    features: frozenset[str]
    draining: bool = False


class Endpoint:
    __slots__ = (
        "features",
        "group",
        "interactive",
        "limit",
        "peak_interactive",
        "pool",
        "preemptible",
        "running",
        "unread_tokens",
        "up",
        "url",
    )

    def __init__(self, group: "Group", url: str) -> None:
        self.group = group
        self.pool = group.pool.name
        self.url = url
        self.features = group.features
        self.up = False
        """Healthy and not draining."""
        self.limit = self.running = self.interactive = self.peak_interactive = 0
        self.unread_tokens = 0
        """The prompts of streams that have had no first token yet."""
        self.preemptible: dict[Claim, None] = {}


class Group:
    """A pool's endpoints that serve the same models with the same features."""

    __slots__ = (
        "_least",
        "_open",
        "features",
        "free",
        "members",
        "models",
        "pool",
        "prefixes",
        "slots",
        "up",
    )

    def __init__(
        self, pool: "PoolState", models: frozenset[str] | None, features: frozenset[str]
    ) -> None:
        self.pool = pool
        self.models = models
        self.features = features
        self.members: dict[str, Endpoint] = {}
        self.up = self.slots = self.free = 0
        self.prefixes: PrefixIndex[Endpoint] = PrefixIndex()
        # Endpoints with room, by their load; within a load, the longest unchanged comes first.
        self._open: list[OrderedDict[Endpoint, None]] = []
        self._least = 0

    def least_loaded(self) -> Endpoint:
        """Call only when `free` is not zero."""
        while not self._open[self._least]:
            self._least += 1
        return next(iter(self._open[self._least]))

    def with_room(self) -> Iterator[Endpoint]:
        """Least loaded first."""
        for load in range(self._least, len(self._open)):
            yield from self._open[load]

    def set_load(self, endpoint: Endpoint, load: int) -> None:
        before, endpoint.running = endpoint.running, load
        if endpoint.up:
            if before < endpoint.limit:
                del self._open[before][endpoint]
                self.free -= endpoint.limit - before
            if load < endpoint.limit:
                self._offer(endpoint)

    def add(self, endpoint: Endpoint, up: bool, limit: int) -> None:
        endpoint.group, endpoint.features = self, self.features
        endpoint.up, endpoint.limit = up, limit
        self.members[endpoint.url] = endpoint
        if up:
            self._count(1, limit)
            if endpoint.running < limit:
                self._offer(endpoint)

    def remove(self, endpoint: Endpoint) -> None:
        if self.members.pop(endpoint.url, None) and endpoint.up:
            self._count(-1, -endpoint.limit)
            if endpoint.running < endpoint.limit:
                del self._open[endpoint.running][endpoint]
                self.free -= endpoint.limit - endpoint.running
        endpoint.up = False

    def _offer(self, endpoint: Endpoint) -> None:
        load = endpoint.running
        while len(self._open) <= load:
            self._open.append(OrderedDict())
        self._open[load][endpoint] = None
        self.free += endpoint.limit - load
        if load < self._least:
            self._least = load

    def _count(self, endpoints: int, slots: int) -> None:
        self.up += endpoints
        self.slots += slots
        self.pool.up += endpoints
        self.pool.slots += slots


class PoolState:
    def __init__(self, name: str, settings: Pool) -> None:
        self.name = name
        self.settings = settings
        self.metered = False
        self.serves_chat = self.serves_batch = False
        """Whether it is one of that lane's own pools."""
        self.groups: dict[tuple[frozenset[str] | None, frozenset[str]], Group] = {}
        self.up = self.slots = self.interactive = self.batch = self.lines = 0
        self.firm = 0
        """Running batch work that cannot be preempted: evals and streams."""
        self.preemptible: dict[Claim, None] = {}
        """Oldest first."""
        self.throttle = Throttle()
        self.hurried = False
        """Whether a job that uses it is at risk of being late."""
        self.spare = 1.0
        """The part of its slots that batch work could use lately."""
        self.speeds: dict[str, Speed] = {}

    def speed(self, model: str) -> Speed:
        speed = self.speeds.get(model)
        if speed is None:
            if len(self.speeds) >= _MOST_MODELS_MEASURED:
                self.speeds.clear()
            speed = self.speeds[model] = Speed()
        return speed

    def batch_allowance(self, firm: bool = False) -> int:
        """The most batch work that may run here now; with `firm`, the most of that kind."""
        if not self.serves_chat:  # only spilled calls slow it, and they are guests here
            return math.ceil(max(self.throttle.fraction, _LEAST_BESIDE_SPILL) * self.slots)
        # A few slots stay free while chat runs, so that its ordinary ebb and flow aborts nothing.
        room = self.slots - self.interactive - int(math.sqrt(self.interactive) / 2)
        allowed = max(0, min(room, int(self.throttle.fraction * self.slots + 0.5)))
        if self.serves_batch or not self.interactive:
            allowed = max(allowed, min(self.up, self.slots))
        if firm:  # chat cannot take these slots back, so some must stay out of their reach
            return min(allowed, max(1, self.slots * (3 if self.serves_batch else 1) // 4))
        return allowed

    def admits_batch(self, firm: bool) -> bool:
        if not self.serves_chat:
            return self.throttle.fraction == 1 or self.batch < self.batch_allowance()
        return self.batch < self.batch_allowance() and (
            not firm or self.firm < self.batch_allowance(firm=True)
        )

    def note_spare(self) -> None:
        if self.slots:
            spare = max(0, min(self.slots - self.interactive, self.batch_allowance())) / self.slots
            self.spare += (spare - self.spare) * 0.05

    def marginal_cost(self, model: str) -> float | None:
        """The dollars that a million more tokens would cost, or None when that is not known."""
        if not self.metered:
            return 0.0
        speed = self.speeds.get(model) or Speed()
        if (price := self.settings.usd_per_million_tokens) is not None:
            output = speed.output_share.value
            output = 0.5 if output is None else output
            return price.input * (1 - output) + price.output * output
        hourly, throughput = self.settings.usd_per_endpoint_hour, speed.throughput.value
        return hourly / 3600 / throughput * 1e6 if hourly is not None and throughput else None

    def cost_rank(self, model: str) -> tuple[bool, float, float]:
        """Sorts cheapest first. A priced pool that is not measured yet is tried, to measure it."""
        cost, hourly = self.marginal_cost(model), self.settings.usd_per_endpoint_hour
        if cost is None:
            cost = math.inf if hourly is None else 0.0
        return self.metered, cost, (hourly or 0.0) if self.metered else 0.0


class Fleet:
    def __init__(self, policy: Policy) -> None:
        self.pools: dict[str, PoolState] = {}
        """The policy's pools."""
        self.endpoints: dict[tuple[str, str], Endpoint] = {}
        """Includes removed endpoints until their work has ended."""
        self.shape = 0
        """Changes whenever a group appears or goes, which outdates routes."""
        self._retired: dict[str, PoolState] = {}
        self._leaving: set[tuple[str, str]] = set()
        self._statuses: dict[tuple[str, str], EndpointStatus] = {}
        self._shares: Mapping[tuple[str, str], int] | None = None
        self.set_policy(policy)

    def set_policy(self, policy: Policy) -> None:
        # A pool that comes back, as on a rollback, must still count the work that it is draining.
        known = self._retired | self.pools
        self.pools = {}
        for name, settings in policy.pools.items():
            pool = self.pools[name] = known.pop(name, PoolState(name, settings))
            pool.settings, pool.metered = settings, settings.metered
            pool.serves_chat = name in policy.lanes.interactive.pools
            pool.serves_batch = name in policy.lanes.batch.pools
        self._retired = {name: p for name, p in known.items() if p.interactive or p.batch}
        self.shape += 1
        for key in list(self._statuses):
            self._refresh(key)

    def update(self, status: EndpointStatus) -> None:
        self._statuses[status.pool, status.url] = status
        self._refresh((status.pool, status.url))

    def remove(self, pool: str, url: str) -> None:
        self._statuses.pop((pool, url), None)
        self._refresh((pool, url))

    def set_shares(self, shares: Mapping[tuple[str, str], int] | None) -> None:
        self._shares = None if shares is None else dict(shares)
        for key, endpoint in self.endpoints.items():
            if key not in self._leaving and self._limit(key) != endpoint.limit:
                self._refresh(key)

    def forget_drained(self) -> None:
        for key in [key for key in self._leaving if not self.endpoints[key].running]:
            self._leaving.remove(key)
            del self.endpoints[key]

    def _limit(self, key: tuple[str, str]) -> int:
        most = self.pools[key[0]].settings.max_concurrency
        return most if self._shares is None else max(0, min(most, self._shares.get(key, 0)))

    def _refresh(self, key: tuple[str, str]) -> None:
        status, pool = self._statuses.get(key), self.pools.get(key[0])
        endpoint = self.endpoints.get(key)
        former = endpoint.group if endpoint and key not in self._leaving else None
        if endpoint and former:
            former.remove(endpoint)
        if status and pool:
            listed = pool.settings.models
            kind = (status.models if listed is None else frozenset(listed), status.features)
            if kind not in pool.groups:
                pool.groups[kind] = Group(pool, *kind)
                self.shape += 1
            endpoint = self.endpoints[key] = endpoint or Endpoint(pool.groups[kind], status.url)
            up = status.healthy and not status.draining
            pool.groups[kind].add(endpoint, up, self._limit(key))
            self._leaving.discard(key)
        elif endpoint and endpoint.running:
            self._leaving.add(key)
        else:
            self._leaving.discard(key)
            self.endpoints.pop(key, None)
        if former and not former.members:
            del former.pool.groups[former.models, former.features]
            self.shape += 1
