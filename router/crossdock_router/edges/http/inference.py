"""The routes whose bodies go to an engine as they are, and the model list."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

from crossdock_backends.routes import PATHS
from crossdock_router.calls.gateway import Gateway
from crossdock_router.edges.http.events import EventStream
from crossdock_router.edges.http.routes import ApiRequest, ApiRoute, page
from crossdock_router.errors import model_not_found
from crossdock_router.store import clock


class InferenceRoutes:
    """The handlers of chat, completions, embeddings, rerank, tokenize and `/v1/models`."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._started = int(clock.now())

    def routes(self) -> Iterator[ApiRoute]:
        for route in ("chat", "completions", "embeddings", "rerank", "tokenize"):
            yield ApiRoute("POST", PATHS[route], partial(self._infer, route))
        yield ApiRoute("GET", "/v1/models", self._list_models)
        yield ApiRoute("GET", "/v1/models/{...}", self._get_model)

    async def _infer(self, route: str, request: ApiRequest) -> None:
        http, body = request.http, await request.body()
        stream = EventStream(http)
        reply = await self._gateway.serve(
            request.caller, request.id, route, body, http.headers, stream
        )
        if stream.is_whole(reply):
            http.respond(200, reply.answer)
        else:
            stream.end(reply)

    def _model(self, tenant: str, name: str, pools: list[str]) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "crossdock",
            "crossdock": {"pools": pools},
            # These are for Anthropic's SDK.
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._started, UTC),
            "lifecycle": "active",
            "max_input_tokens": self._gateway.abilities(tenant, name).context,
        }

    async def _list_models(self, request: ApiRequest) -> None:
        tenant = request.caller.tenant
        served = sorted(self._gateway.models(tenant).items())
        request.http.respond_json(page([self._model(tenant, *each) for each in served], False))

    async def _get_model(self, request: ApiRequest) -> None:
        tenant, name = request.caller.tenant, request.argument
        pools = self._gateway.models(tenant).get(name)
        if pools is None:
            raise model_not_found(name)
        request.http.respond_json(self._model(tenant, name, pools))
