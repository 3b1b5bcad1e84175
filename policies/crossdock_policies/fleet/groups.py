"""Endpoints and their load, indexed so that placement costs the same among 10 or 1,000."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from crossdock_policies.fleet.affinity import PrefixIndex
from crossdock_policies.scheduler.claim import Claim

if TYPE_CHECKING:
    from crossdock_policies.fleet.pools import PoolState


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
