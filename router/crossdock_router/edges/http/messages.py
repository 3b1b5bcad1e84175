"""Anthropic's Messages API. Each request is served as a chat call."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from crossdock_backends.events import EventReader
from crossdock_router.calls.gateway import Gateway
from crossdock_router.calls.relay import Reply
from crossdock_router.calls.responses.from_chat import reading_an_answer
from crossdock_router.edges.anthropic.answer import Answer
from crossdock_router.edges.anthropic.errors import as_anthropic
from crossdock_router.edges.anthropic.request import chat_body, count_tokens
from crossdock_router.edges.anthropic.shapes import read_request
from crossdock_router.edges.http.events import TranslatedStream, named_events, resumes_of
from crossdock_router.edges.http.exchange import HttpExchange
from crossdock_router.edges.http.routes import ApiRequest, ApiRoute
from crossdock_router.errors import RouterError

_PATH = "/v1/messages"


class _MessageEvents(TranslatedStream):
    def __init__(self, http: HttpExchange, answer: Answer) -> None:
        super().__init__(http)
        self._answer, self._reader = answer, EventReader()

    def end(self, reply: Reply) -> None:
        if error := reply.error or self._failure:
            events = [as_anthropic(error, reply.request.id)]
        else:
            events = self._answer.events(final=reply.completion.tokens)
            events[-1] |= resumes_of(reply.completion)
        self._http.stream(named_events(events), last=True)

    def _send(self, events: bytes) -> None:
        try:
            self._answer.feed(self._reader.read_stream(events))
        finally:
            # Thinking that is not shown must not look like a dead connection.
            self._http.stream(named_events(self._answer.events() or [{"type": "ping"}]))


@dataclass(eq=False)
class MessageRoutes:
    """The handlers of `/v1/messages`."""

    _gateway: Gateway

    def routes(self) -> Iterator[ApiRoute]:
        yield ApiRoute("POST", _PATH, self._create)
        yield ApiRoute("POST", f"{_PATH}/count_tokens", self._count_tokens)

    async def _create(self, request: ApiRequest) -> None:
        http = request.http
        body = await request.body(decoded=True)
        self._gateway.check_limits(request.caller, request.id, "chat", body, http.headers, _PATH)
        asked = read_request(body)
        body = chat_body(asked)
        message_id, stops = f"msg_{secrets.token_hex(12)}", asked.stop_sequences or []
        answer = Answer(message_id, asked.model, stops, asked.shows_thinking)
        del asked  # a second copy of the prompt, for as long as the call waits
        stream = _MessageEvents(http, answer)
        reply = await self._gateway.serve(
            request.caller, request.id, "chat", body, http.headers, stream, path=_PATH
        )
        if not stream.is_whole(reply):
            stream.end(reply)
            return
        with reading_an_answer():
            answer.feed(EventReader().read_whole(reply.answer))
        http.respond_json(answer.message(reply.completion.tokens))

    async def _count_tokens(self, request: ApiRequest) -> None:
        http = request.http
        asked = read_request(await request.body(decoded=True))
        tokens = count_tokens(asked)
        models = self._gateway.models(request.caller.tenant)
        # With no model known, the fleet is down, and a count needs no engine.
        if models and asked.model not in models:
            raise RouterError("model_not_found", f"No pool serves the model {asked.model[:200]!r}.")
        http.respond_json({"input_tokens": tokens})
