"""Our own routes for machines: liveness, readiness, metrics and the autoscaler's signal."""

import math
from collections.abc import Callable

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from crossdock_router.admin.operations import Operations
from crossdock_router.edges.http.routes import Request, Routes
from crossdock_router.errors import RouterError


class StatusRoutes:
    def __init__(
        self, routes: Routes, operations: Operations, not_ready: Callable[[], str]
    ) -> None:
        self._operations = operations
        self._not_ready = not_ready
        self._registry = CollectorRegistry()
        self._registry.register(operations)
        ProcessCollector(registry=self._registry)
        routes.add("GET", "/healthz", self._health, "anyone")
        routes.add("GET", "/readyz", self._readiness, "anyone")
        routes.add("GET", "/metrics", self._metrics, "anyone")
        routes.add("GET", "/scale/{}", self._scale, "anyone")

    async def _health(self, request: Request) -> None:
        request.http.respond_json({"status": "ok"})

    async def _readiness(self, request: Request) -> None:
        if reason := self._not_ready():
            raise RouterError("unavailable", reason)
        request.http.respond_json({"status": "ready"})

    async def _metrics(self, request: Request) -> None:
        text = generate_latest(self._registry)
        request.http.respond(200, text, "text/plain; version=0.0.4; charset=utf-8")

    async def _scale(self, request: Request) -> None:
        needed = self._operations.needed_endpoints(request.argument)
        request.http.respond_json({"endpoints": math.ceil(needed), "exact": needed})
