"""OpenAI's inference routes, and the model list."""

import re
import string
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote

import msgspec

from crossdock_backends.routes import PATHS
from crossdock_router.calls.call import Call
from crossdock_router.calls.gateway import Gateway, RunInBackground
from crossdock_router.calls.hints import read_hints
from crossdock_router.edges.http.exchange import HttpExchange
from crossdock_router.edges.http.responses import BackgroundResponses
from crossdock_router.edges.http.routes import ApiRequest, ApiRoute
from crossdock_router.errors import RouterError

_EVENTS = "text/event-stream; charset=utf-8"
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?([0-9]{1,15})')
_PLAIN = string.punctuation.replace("%", "") + " "


@lru_cache(maxsize=1024)
def _header_lines(lane: str, rule: str, pool: str, device: str) -> str:
    named = {"lane": lane, "rule": rule, "pool": pool, "device": device}
    return "".join(f"x-crossdock-{k}: {quote(v, _PLAIN)}\r\n" for k, v in named.items() if v)


def _placement_headers(call: Call) -> str:
    if call.decision is None:
        return ""
    endpoint = call.attempts[-1].endpoint if call.attempts else None
    pool, device = (endpoint.pool, endpoint.device) if endpoint else ("", "")
    return _header_lines(call.decision.lane, call.decision.rule, pool, device)


class _EventStream:
    __slots__ = ("_call", "_http", "_last_events", "send")

    def __init__(self, http: HttpExchange, call: Call) -> None:
        self._http = http
        self._call = call
        self._last_events = b""
        self.send: Callable[[bytes], None] = http.stream
        if call.route == "responses":
            self.send = self._send_numbered

    def _send_numbered(self, events: bytes) -> None:
        self._last_events = events
        self._http.stream(events)

    def keep_alive(self) -> None:
        self._http.stream(b": keep-alive\n\n")

    def open(self, set_paused: Callable[[bool], None]) -> None:
        self._http.on_backpressure = set_paused
        if self._http.started:
            set_paused(self._http.write_paused)
            return
        self._http.stream_type = _EVENTS
        self._http.response_headers += (
            f"{_placement_headers(self._call)}cache-control: no-cache\r\nx-accel-buffering: no\r\n"
        )

    def end(self, error: RouterError | None = None) -> None:
        responses = self._call.route == "responses"
        if error is None:
            last = b"" if responses else b"data: [DONE]\n\n"
        elif responses:
            # The SDK raises on the `error` key; the others are the Responses API's own.
            event = error.as_openai()["error"] | error.as_openai() | {"type": "error"}
            numbers = _SEQUENCE_NUMBER.findall(self._last_events)
            event["sequence_number"] = int(numbers[-1]) + 1 if numbers else 0
            last = b"event: error\ndata: %b\n\n" % msgspec.json.encode(event)
        else:
            last = b"data: %b\n\n" % msgspec.json.encode(error.as_openai())
        self._http.stream(last, last=True)


class InferenceRoutes:
    def __init__(self, gateway: Gateway, background: BackgroundResponses) -> None:
        self._gateway = gateway
        self._background = background
        self._started = int(time.time())

    def routes(self) -> Iterator[ApiRoute]:
        for route, path in PATHS.items():
            yield ApiRoute("POST", path, partial(self._infer, route))
        yield ApiRoute("GET", "/v1/models", self._list_models)
        yield ApiRoute("GET", "/v1/models/{...}", self._get_model)

    async def _infer(self, route: str, request: ApiRequest) -> None:
        http = request.http
        call = Call(request.id, route, await http.read(), http.headers, read_hints(http.headers))
        stream = _EventStream(http, call)
        try:
            answer = await self._gateway.serve(request.caller, call, stream)
        except RunInBackground:
            await self._background.create(request, call)
        except RouterError as error:
            if not http.started:
                http.response_headers += _placement_headers(call)
                raise
            stream.end(error)
        else:
            if answer is None:
                stream.end()
            else:
                http.response_headers += _placement_headers(call)
                http.respond(200, answer)

    def _model(self, name: str, pools: list[str]) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "crossdock",
            "crossdock": {"pools": pools},
        }

    async def _list_models(self, request: ApiRequest) -> None:
        models = [self._model(*entry) for entry in sorted(self._gateway.models().items())]
        request.http.respond_json({"object": "list", "data": models})

    async def _get_model(self, request: ApiRequest) -> None:
        name = request.argument
        pools = self._gateway.models().get(name)
        if pools is None:
            raise RouterError("model_not_found", f"No pool serves the model {name[:200]!r}.")
        request.http.respond_json(self._model(name, pools))
