"""Anthropic's Messages API. Each request is served as a chat call."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from crossdock_backends.events import EventReader
from crossdock_router.calls.call import Call
from crossdock_router.calls.gateway import Gateway
from crossdock_router.calls.hints import read_hints
from crossdock_router.calls.responses.from_chat import reading_an_answer
from crossdock_router.edges.anthropic.answer import Answer
from crossdock_router.edges.anthropic.errors import as_anthropic
from crossdock_router.edges.anthropic.request import chat_body, count_tokens
from crossdock_router.edges.anthropic.shapes import read_request
from crossdock_router.edges.http.events import EventStream, named_events, placement_headers
from crossdock_router.edges.http.exchange import HttpExchange
from crossdock_router.edges.http.routes import ApiRequest, ApiRoute
from crossdock_router.errors import RouterError

_PATH = "/v1/messages"


class _MessageEvents(EventStream):
    def __init__(self, http: HttpExchange, call: Call, answer: Answer) -> None:
        super().__init__(http, call)
        self._translate_with(self._send)
        self._answer, self._reader = answer, EventReader()

    def end(self, error: RouterError | None = None) -> None:
        if error := error or self._failure:
            events = [as_anthropic(error, self._call.id)]
        else:
            events = self._answer.events(final=self._call.attempts[-1].tokens)
        self._http.stream(named_events(events), last=True)

    def _send(self, events: bytes) -> None:
        try:
            self._answer.feed(self._reader.read_stream(events))
        finally:
            # Thinking that is not shown must not look like a dead connection.
            self._http.stream(named_events(self._answer.events() or [{"type": "ping"}]))


@dataclass(eq=False)
class MessageRoutes:
    _gateway: Gateway

    def routes(self) -> Iterator[ApiRoute]:
        yield ApiRoute("POST", _PATH, self._create)
        yield ApiRoute("POST", f"{_PATH}/count_tokens", self._count_tokens)

    async def _create(self, request: ApiRequest) -> None:
        http = request.http
        asked = read_request(await request.body(decoded=True))
        hints = read_hints(http.headers)
        call = Call(request.id, "chat", chat_body(asked), http.headers, hints, path=_PATH)
        message_id, stops = f"msg_{secrets.token_hex(12)}", asked.stop_sequences or []
        answer = Answer(message_id, asked.model, stops, asked.shows_thinking)
        del asked  # a second copy of the prompt, for as long as the call waits
        stream = _MessageEvents(http, call, answer)
        try:
            whole = await self._gateway.serve(request.caller, call, stream)
        except RouterError as error:
            stream.fail(error)
            return
        if whole is None:
            stream.end()
            return
        http.response_headers += placement_headers(call)
        with reading_an_answer():
            answer.feed(EventReader().read_whole(whole))
        http.respond_json(answer.message(call.attempts[-1].tokens))

    async def _count_tokens(self, request: ApiRequest) -> None:
        http = request.http
        asked = read_request(await request.body(decoded=True))
        tokens = count_tokens(asked)
        models = self._gateway.models(request.caller.tenant)
        # With no model known, the fleet is down, and a count needs no engine.
        if models and asked.model not in models:
            raise RouterError("model_not_found", f"No pool serves the model {asked.model[:200]!r}.")
        http.respond_json({"input_tokens": tokens})
