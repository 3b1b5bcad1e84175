"""An autoscaler that polls what `/scale` answers, and endpoints that take time to start."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count

import msgspec

from crossdock_policies import tuning
from crossdock_policies.claim import Action
from crossdock_policies.deadlines.scaling import Shortage
from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.policy.schema import Pool
from crossdock_policies.scheduler.scheduler import Scheduler
from crossdock_policies.sim.results import SimulatedEndpoint
from crossdock_policies.sim.spot import Availability, generate


@dataclass(frozen=True, slots=True)
class Autoscaled:
    """The real behaviour of an autoscaled pool, which may differ from its `start_time`."""

    start_seconds: float
    min_endpoints: int = 0
    max_endpoints: int = 1000
    poll_seconds: float = 15.0
    spot: Availability | None = None
    notice_seconds: float = 15.0
    """How long a reclaimed endpoint goes on working."""
    stop_seconds: float = 0.0
    """How long an endpoint that is given back is still paid for."""


@dataclass(frozen=True, slots=True)
class SpotMarket:
    """What the spot pools can get. A pool with no trace gets a generated one."""

    traces: Mapping[str, Availability] = field(default_factory=dict)
    notice_seconds: float = 15.0
    seed: int = 1

    def autoscaled(self, name: str, pool: Pool, size: int, seconds: float) -> Autoscaled:
        """How a pool that has `scale` or is spot behaves for `seconds`, up to `size` endpoints."""
        start, spot = pool.start_time or tuning.ASSUMED_START_SECONDS, None
        if pool.is_spot:
            spot = self.traces.get(name) or generate(f"{self.seed} {name}", seconds)
        least = min(pool.scale.min, size) if pool.scale else size
        return Autoscaled(start, least, size, spot=spot, notice_seconds=self.notice_seconds)


class Autoscaler:
    """A pool's autoscaler.

    Like Kubernetes, it removes the newest endpoint first, and lets the endpoint finish its work.
    """

    def __init__(
        self,
        settings: Autoscaled,
        like: EndpointStatus,
        up: list[SimulatedEndpoint],
        scheduler: Scheduler,
        create: Callable[[EndpointStatus], SimulatedEndpoint],
        destroy: Callable[[EndpointStatus], None],
    ) -> None:
        self._settings, self._like, self._up = settings, like, up
        self._scheduler, self._create, self._destroy = scheduler, create, destroy
        self._reclaimed: deque[SimulatedEndpoint] = deque()
        self._starting: deque[SimulatedEndpoint] = deque()
        self._numbers = count()
        self._poll_at = 0.0
        for endpoint in up:
            endpoint.asked_at = 0.0

    @property
    def at_rest(self) -> bool:
        is_changing = self._starting or self._reclaimed
        return not is_changing and len(self._up) <= self._settings.min_endpoints

    def reclaim(self, now: float) -> list[Action]:
        """Gives notice to the endpoints that the spot market no longer has room for."""
        actions: list[Action] = []
        while len(self._up) + len(self._starting) > self._available(now):
            was_up = not self._starting
            endpoint = (self._starting or self._up).pop()
            endpoint.given_up_at = now + was_up * self._settings.notice_seconds
            if was_up:
                self._reclaimed.append(endpoint)
                ending = msgspec.structs.replace(endpoint.status, draining="terminating")
                actions += self._scheduler.endpoint_changed(ending, now)
        return actions

    def tick(self, now: float) -> list[Action]:
        while self._reclaimed and self._reclaimed[0].given_up_at <= now:
            self._destroy(self._reclaimed.popleft().status)
        actions: list[Action] = []
        if now >= self._poll_at:
            period = self._settings.poll_seconds
            self._poll_at = (now // period + 1) * period
            actions += self._resize(now)
        began_by = now - self._settings.start_seconds
        while self._starting and (self._starting[0].asked_at or 0.0) <= began_by:
            self._up.append(self._starting.popleft())
            actions += self._scheduler.endpoint_changed(self._up[-1].status, now)
        return actions

    def _available(self, now: float) -> float:
        spot = self._settings.spot
        return int(spot.at(now) * self._settings.max_endpoints) if spot else math.inf

    def _resize(self, now: float) -> list[Action]:
        needed = math.ceil(self._scheduler.read_scale(self._like.pool, now).needed)
        size = max(self._settings.min_endpoints, min(self._settings.max_endpoints, needed))
        if self._settings.spot:
            # A pod that finds no spot node stays pending, and costs nothing.
            got = int(min(size, self._available(now)))
            shortage = Shortage(got, "there is no spot capacity") if got < size else None
            self._scheduler.shortage_changed(self._like.pool, shortage)
            size = got
        while len(self._up) + len(self._starting) < size:
            url = f"{self._like.url}/scaled-{next(self._numbers)}"
            endpoint = self._create(msgspec.structs.replace(self._like, url=url))
            endpoint.asked_at = now
            self._starting.append(endpoint)
        actions: list[Action] = []
        while len(self._up) + len(self._starting) > size:
            endpoint = (self._starting or self._up).pop()
            endpoint.given_up_at = now + self._settings.stop_seconds
            actions += self._scheduler.endpoint_removed(endpoint.pool, endpoint.status.url, now)
        return actions
