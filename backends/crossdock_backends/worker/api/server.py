"""The HTTP routes, which refuse requests while the worker loads or drains."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import prometheus_client
import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from crossdock_backends.worker.api import bodies
from crossdock_backends.worker.api.chat import ChatCall
from crossdock_backends.worker.api.completions import CompletionCall
from crossdock_backends.worker.api.encoding import EmbeddingCall, EncodingCall, RerankCall
from crossdock_backends.worker.api.generation import Call, Json, json_response
from crossdock_backends.worker.api.metrics import LoadMetrics
from crossdock_backends.worker.api.token_api import GenerateCall, derender, render
from crossdock_backends.worker.api.tokenize import detokenize, tokenize
from crossdock_backends.worker.engine import Engine
from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.loading import Model

_MAX_BODY_BYTES = 32 << 20
_INLINE_BODY_BYTES = 8 << 10  # A larger body is tokenized on a thread, to keep streams flowing.


class _Post(NamedTuple):
    """The route that a path needs the model to serve, and what makes its answer or its call."""

    route: str
    build: Callable[[Model, Json], Json | Call | EncodingCall]
    inline_bytes: int = _INLINE_BODY_BYTES


_POSTS = {
    "/v1/chat/completions": _Post("chat", ChatCall),
    "/v1/completions": _Post("completions", CompletionCall),
    "/v1/embeddings": _Post("embeddings", EmbeddingCall),
    # The query is tokenized with each document, so even a small body can be much work.
    "/v1/rerank": _Post("rerank", RerankCall, inline_bytes=0),
    "/tokenize": _Post("tokenize", tokenize),
    "/detokenize": _Post("tokenize", detokenize),
    "/v1/chat/completions/render": _Post("chat", render),
    # For these two, even a small body may hold a grammar to compile and to replay.
    "/inference/v1/generate": _Post("completions", GenerateCall, inline_bytes=0),
    "/v1/chat/completions/derender": _Post("chat", derender, inline_bytes=0),
}


class Server:
    """The worker's HTTP application."""

    _model: Model
    _engine: Engine[Any, Any]

    def __init__(self) -> None:
        self._closed_because: str | None = "The worker is loading its model."
        self._draining = False
        self._requests = 0
        self._idle = asyncio.Event()
        self._created = int(time.time())
        self.app = web.Application(middlewares=[self._gate], client_max_size=_MAX_BODY_BYTES)
        self.app.router.add_get("/health", self._health)
        self.app.router.add_get("/metrics", self._metrics)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_get("/v1/models/{name:.+}", self._one_model)
        for path, post in _POSTS.items():
            self.app.router.add_post(path, partial(self._post, post))

    def open(self, model: Model, engine: Engine[Any, Any]) -> None:
        self._model, self._engine = model, engine
        if not self._draining:
            self._closed_because = None

    async def drain(self) -> None:
        """Refuses new requests, and returns when the accepted ones have ended."""
        self._draining = True
        self._closed_because = "The worker is shutting down."
        if self._requests:
            await self._idle.wait()

    @web.middleware
    async def _gate(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._requests += 1
        self._idle.clear()
        try:
            if self._closed_because:
                raise RequestError(self._closed_because, status=503)
            return await handler(request)
        except RequestError as error:
            failure = error
        except web.HTTPException as error:
            message = f"{request.method} {request.path}: {error.reason}."
            failure = RequestError(message, status=error.status)
        except Exception:
            structlog.get_logger().exception("request failed", path=request.path)
            failure = RequestError("The worker failed; its log has the cause.", status=500)
        finally:
            self._requests -= 1
            if not self._requests:
                self._idle.set()
        response = json_response(failure.body(), failure.status)
        if failure.status == 503:
            response.headers["Retry-After"] = "1"
        return response

    async def _health(self, request: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def _metrics(self, request: web.Request) -> web.Response:
        return web.Response(
            body=prometheus_client.generate_latest(LoadMetrics(self._engine.load())),
            headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"},
        )

    async def _models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def _one_model(self, request: web.Request) -> web.Response:
        self._check_name(request.match_info["name"])
        return json_response(self._card())

    async def _post(self, post: _Post, request: web.Request) -> web.StreamResponse:
        raw = await request.read()
        fields = bodies.read_fields(raw)
        if isinstance(name := fields.get("model"), str):
            self._check_name(name)
        if post.route not in self._model.routes:
            raise RequestError(
                f"Model '{self._model.name}' does not serve {post.route}, "
                f"only {', '.join(self._model.routes)}.",
                param="model",
            )
        # A grammar can take long to compile, however short it is.
        if len(raw) > post.inline_bytes or fields.get("tools") or fields.get("response_format"):
            built = await asyncio.to_thread(post.build, self._model, fields)
        else:
            built = post.build(self._model, fields)
        if isinstance(built, dict):
            return json_response(built)
        return await built.answer(request, self._engine)

    def _check_name(self, name: str) -> None:
        if name != self._model.name:
            raise RequestError(
                f"Model '{name}' does not exist here. This worker serves '{self._model.name}'.",
                param="model",
                code="model_not_found",
                status=404,
            )

    def _card(self) -> Json:
        return {
            "id": self._model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "crossdock",
            "root": self._model.source,
            "max_model_len": self._model.max_model_len,
            "crossdock": dataclasses.asdict(self._model.hardware) | {"routes": self._model.routes},
        }
