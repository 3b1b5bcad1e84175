"""Our own routes for machines: liveness, readiness, metrics and the autoscaler's signal."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, generate_latest

from crossdock_router.admin.operations import Operations
from crossdock_router.edges.http.routes import ApiRequest, ApiRoute, Audience
from crossdock_router.errors import RouterError


@dataclass(eq=False)
class StatusRoutes:
    """The handlers of `/healthz`, `/readyz`, `/metrics` and `/scale`."""

    _operations: Operations
    _registry: CollectorRegistry
    _not_ready: Callable[[], str]

    def routes(self, audience: Audience) -> Iterator[ApiRoute]:
        """`audience` is who may read the metrics and the scale. Health needs no key."""
        yield ApiRoute("GET", "/healthz", self._health, "anyone")
        yield ApiRoute("GET", "/readyz", self._readiness, "anyone")
        yield ApiRoute("GET", "/metrics", self._metrics, audience)
        yield ApiRoute("GET", "/scale/{}", self._scale, audience)

    async def _health(self, request: ApiRequest) -> None:
        request.http.respond_json({"status": "ok"})

    async def _readiness(self, request: ApiRequest) -> None:
        if reason := self._not_ready():
            raise RouterError("unavailable", reason)
        request.http.respond_json({"status": "ready"})

    async def _metrics(self, request: ApiRequest) -> None:
        text = generate_latest(self._registry)
        request.http.respond(200, text, "text/plain; version=0.0.4; charset=utf-8")

    async def _scale(self, request: ApiRequest) -> None:
        scale = self._operations.read_scale(request.argument)
        request.http.respond_json(
            {
                "endpoints": math.ceil(scale.needed),
                "exact": scale.needed,
                "starting": scale.starting,
                "start_seconds": scale.start_seconds,
            }
        )
