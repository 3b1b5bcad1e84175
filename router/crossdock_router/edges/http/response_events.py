"""Gives an engine's answer to a Responses call the router's ids, as a stream or whole."""

from collections.abc import Callable, Iterable

import msgspec

from crossdock_backends.sse import parse_event
from crossdock_router.calls.relay import Reply
from crossdock_router.calls.responses.fields import Json
from crossdock_router.calls.responses.from_chat import ResponseBuilder
from crossdock_router.calls.responses.item_ids import located_event, located_response
from crossdock_router.calls.upstream import Upstream
from crossdock_router.edges.http.events import (
    TranslatedStream,
    named_events,
    omitted_tools_header,
    resumes_of,
)
from crossdock_router.edges.http.exchange import HttpExchange
from crossdock_router.errors import CONTEXT_EXCEEDED, RouterError, reading_an_answer

_LAST_EVENTS = ("response.completed", "response.incomplete")


class ResponseEvents(TranslatedStream):
    """Keeps back the last event, so that no caller names a response before it is stored."""

    def __init__(self, http: HttpExchange, asked: Json, ours: Json) -> None:
        super().__init__(http)
        self._ours, self._is_chat = ours, False
        self._builder = ResponseBuilder(asked)
        self._builder.response |= ours
        self._sequence = 0
        self._last: Json | None = None

    def open(self, upstream: Upstream, set_paused: Callable[[bool], None]) -> None:
        self._note_route(upstream.request.route)
        super().open(upstream, set_paused)

    def is_whole(self, reply: Reply) -> bool:
        if reply.request.stream and reply.error and reply.error.code == CONTEXT_EXCEEDED:
            # As at OpenAI, this error comes in the stream. Codex recognises it only there.
            self.begin_without_engine(reply)
            return False
        self._note_route(reply.request.route)
        return super().is_whole(reply)

    def whole_response(self, reply: Reply) -> Json:
        with reading_an_answer():
            if self._is_chat:
                self._builder.feed(reply.answer, whole=True)
                self._builder.end(reply.completion.tokens)
                response = self._builder.response
            else:
                response = msgspec.json.decode(reply.answer)
            response |= self._ours
        return located_response(response) if self._ours.get("store") else response

    def finish(self, reply: Reply) -> Json | None:
        """Sends all but the last event. Returns the response, unless the stream has failed."""
        if reply.error or self._failure:
            return None
        if self._is_chat:
            *closing, last = self._builder.end(reply.completion.tokens)
            self._write([*closing, last | resumes_of(reply.completion)])
        return self._last["response"] if self._last else None

    def end(self, reply: Reply) -> None:
        error = reply.error or self._failure
        events = self._failure_events(error) if error else [self._last] if self._last else []
        self._http.stream(named_events(events), last=True)

    def _failure_events(self, error: RouterError) -> list[Json]:
        response, openai = self._builder.response, error.as_openai()
        cause = {"code": error.code, "message": str(error)}
        failed = response | {"status": "failed", "error": cause, "output": []}
        events = [] if self._sequence else [{"type": "response.created", "response": response}]
        # The SDK raises on the `error` key. The other keys are the Responses API's own.
        events.append(openai["error"] | openai | {"type": "error"})
        events.append({"type": "response.failed", "response": failed})
        return [event | {"sequence_number": n} for n, event in enumerate(events, self._sequence)]

    def _note_route(self, route: str) -> None:
        if route == "chat" and not self._is_chat:
            self._is_chat = True
            self._http.response_headers += omitted_tools_header(self._builder.toolbox.omitted)

    def _send(self, events: bytes) -> None:
        if self._is_chat:
            self._write(self._builder.feed(events))
        else:
            data = (parse_event(event)[1] for event in events.split(b"\n\n"))
            self._write(msgspec.json.decode(each) for each in data if each.startswith(b"{"))

    def _write(self, events: Iterable[Json]) -> None:
        ready = []
        for event in events:
            if "response" in event:
                event["response"] = event["response"] | self._ours
            if self._ours.get("store"):
                event = located_event(event, self._ours["id"])
            if event.get("type") in _LAST_EVENTS:
                self._last = event
            else:
                ready.append(event)
                self._sequence = event.get("sequence_number", self._sequence) + 1
        self._http.stream(named_events(ready))
