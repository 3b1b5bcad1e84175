"""An autoscaler that polls what `/scale` answers, and endpoints that take time to start."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import msgspec

from crossdock_policies.claim import Action
from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.scheduler.scheduler import Scheduler
from crossdock_policies.sim.results import SimulatedEndpoint


@dataclass(frozen=True, slots=True)
class Autoscaled:
    """The real behaviour of an autoscaled pool, which may differ from its `start_time`."""

    start_seconds: float
    min_endpoints: int = 0
    max_endpoints: int = 1000
    poll_seconds: float = 15.0


class Autoscaler:
    """A pool's autoscaler.

    Like Kubernetes, it removes the newest endpoint first, and lets the endpoint finish its work.
    """

    def __init__(
        self,
        settings: Autoscaled,
        like: EndpointStatus,
        up: list[tuple[EndpointStatus, SimulatedEndpoint]],
        scheduler: Scheduler,
        create: Callable[[EndpointStatus], SimulatedEndpoint],
    ) -> None:
        self._settings, self._like, self._up = settings, like, up
        self._scheduler, self._create = scheduler, create
        self._starting: deque[tuple[EndpointStatus, SimulatedEndpoint]] = deque()
        self._numbers = count()
        self._poll_at = 0.0
        for _, endpoint in up:
            endpoint.asked_at = 0.0

    @property
    def at_rest(self) -> bool:
        return not self._starting and len(self._up) <= self._settings.min_endpoints

    def tick(self, now: float) -> list[Action]:
        actions: list[Action] = []
        if now >= self._poll_at:
            period = self._settings.poll_seconds
            self._poll_at = (now // period + 1) * period
            actions += self._resize(now)
        began_by = now - self._settings.start_seconds
        while self._starting and (self._starting[0][1].asked_at or 0.0) <= began_by:
            self._up.append(self._starting.popleft())
            actions += self._scheduler.endpoint_changed(self._up[-1][0], now)
        return actions

    def _resize(self, now: float) -> list[Action]:
        needed = math.ceil(self._scheduler.read_scale(self._like.pool, now).needed)
        size = max(self._settings.min_endpoints, min(self._settings.max_endpoints, needed))
        while len(self._up) + len(self._starting) < size:
            url = f"{self._like.url}/scaled-{next(self._numbers)}"
            status = msgspec.structs.replace(self._like, url=url)
            endpoint = self._create(status)
            endpoint.asked_at = now
            self._starting.append((status, endpoint))
        actions: list[Action] = []
        while len(self._up) + len(self._starting) > size:
            status, endpoint = (self._starting or self._up).pop()
            endpoint.given_up_at = now
            actions += self._scheduler.endpoint_removed(status.pool, status.url, now)
        return actions
