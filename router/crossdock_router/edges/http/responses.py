"""OpenAI's Responses API. Conversations are kept here, so any endpoint can take the next turn."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from crossdock_backends.routes import PATHS
from crossdock_backends.sse import parse_event
from crossdock_router.calls.bodies import edit_body, read_body
from crossdock_router.calls.gateway import Gateway, RunInBackground
from crossdock_router.calls.hints import read_hints
from crossdock_router.calls.relay import Reply
from crossdock_router.calls.responses.from_chat import ResponseBuilder, from_chat
from crossdock_router.calls.responses.records import Record, Stored
from crossdock_router.calls.responses.stored import Reserve, StoredResponses
from crossdock_router.calls.responses.to_chat import input_items, read_request
from crossdock_router.calls.upstream import Upstream
from crossdock_router.edges.http.background import BackgroundResponses
from crossdock_router.edges.http.events import TranslatedStream, named_events, resumes_of
from crossdock_router.edges.http.exchange import HttpExchange
from crossdock_router.edges.http.routes import ApiRequest, ApiRoute, page
from crossdock_router.errors import RouterError, StoreUnavailable, invalid
from crossdock_router.policy.tenants import Caller
from crossdock_router.store import keys

Json = dict[str, Any]

_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?([0-9]{1,15})')
_LAST_EVENTS = ("response.completed", "response.incomplete")


class _ResponseEvents(TranslatedStream):
    """Keeps back the last event, so that no caller names a response before it is stored."""

    def __init__(self, http: HttpExchange, asked: Json, ours: Json) -> None:
        super().__init__(http)
        self._ours = ours
        self._builder = ResponseBuilder(asked)
        self._builder.response |= ours
        self._sent = b""
        self._is_chat = False
        self.last: Json | None = None

    def open(self, upstream: Upstream, set_paused: Callable[[bool], None]) -> None:
        self._is_chat = upstream.request.route == "chat"
        super().open(upstream, set_paused)

    def finish(self, reply: Reply) -> Json | None:
        """Sends all but the last event. Returns the response, unless the stream has failed."""
        if reply.error or self._failure:
            return None
        if self._is_chat:
            *closing, self.last = self._builder.end(reply.completion.tokens)
            self.last |= resumes_of(reply.completion)
            self._write(named_events(closing))
        return self.last["response"] if self.last else None

    def end(self, reply: Reply) -> None:
        if error := reply.error or self._failure:
            # The SDK raises on the `error` key; the others are the Responses API's own.
            self.last = error.as_openai()["error"] | error.as_openai() | {"type": "error"}
            numbers = _SEQUENCE_NUMBER.findall(self._sent)
            self.last["sequence_number"] = int(numbers[-1]) + 1 if numbers else 0
        self._http.stream(named_events([self.last] if self.last else []), last=True)

    def _send(self, events: bytes) -> None:
        if self._is_chat:
            events = named_events(self._builder.feed(events))
        elif self._ours and b'"response"' in events:
            data = (parse_event(event)[1] for event in events.split(b"\n\n"))
            decoded = (msgspec.json.decode(each) for each in data if each.startswith(b"{"))
            events = named_events(filter(self._make_ours, decoded))
        self._write(events)

    def _make_ours(self, event: Json) -> bool:
        """Says whether to send it now."""
        if not isinstance(event.get("response"), dict):
            return True
        event["response"] |= self._ours
        if event.get("type") in _LAST_EVENTS:
            self.last = event
        return self.last is not event

    def _write(self, events: bytes) -> None:
        self._sent = events or self._sent
        self._http.stream(events)


@dataclass(eq=False)
class ResponseRoutes:
    """The handlers of `/v1/responses`."""

    _gateway: Gateway
    _stored: StoredResponses
    _background: BackgroundResponses

    def routes(self) -> Iterator[ApiRoute]:
        yield ApiRoute("POST", PATHS["responses"], self._create)
        yield ApiRoute("GET", "/v1/responses/{}", self._retrieve)
        yield ApiRoute("DELETE", "/v1/responses/{}", self._delete)
        yield ApiRoute("GET", "/v1/responses/{}/input_items", self._input_items)
        yield ApiRoute("POST", "/v1/responses/{}/cancel", self._background.cancel)

    async def _create(self, request: ApiRequest) -> None:
        http, caller = request.http, request.caller
        hints, body = read_hints(http.headers), await request.body(decoded=True)
        self._gateway.check_limits(caller, request.id, "responses", body, http.headers, "")
        read_body(body).check_lists("responses")
        asked = read_request(body)
        ours, given, run, parent = await self._begin_turn(request, asked)
        if previous_id := ours.get("previous_response_id"):
            body = edit_body(body, {"input": given, "previous_response_id": None})
            hints.run = hints.run or run
        stream = _ResponseEvents(http, asked, ours)
        try:
            reply = await self._gateway.serve(
                caller, request.id, "responses", body, http.headers, stream, hints
            )
        except RunInBackground as later:
            await self._background.create(http, later.request, later.decision, previous_id)
            return
        if not (is_whole := stream.is_whole(reply)):
            response = stream.finish(reply)
        elif reply.request.route == "chat":
            response = from_chat(asked, reply.answer, reply.completion.tokens) | ours
        else:
            response = msgspec.json.decode(reply.answer) | ours
        if response and ours.get("store"):
            stored = Stored(response, given, run)
            response["store"] = await self._stored.save(caller.tenant, stored, parent)
        if is_whole:
            http.respond_json(response)
        else:
            stream.end(reply)

    async def _begin_turn(
        self, request: ApiRequest, asked: Json
    ) -> tuple[Json, list[Json], str, Record | None]:
        """Returns our fields of the response, its whole input, its run, and the previous turn."""
        if not self._stored.enabled:
            return {}, [], "", None  # an engine that keeps responses needs its own ids
        run = f"resp_{keys.new_id()}"
        previous_id, given = asked.get("previous_response_id"), input_items(asked)
        store = asked.get("store") is not False
        ours = {"id": run, "previous_response_id": previous_id, "store": store}
        if not previous_id:
            return ours, given, run, None
        previous = await self._previous(request, str(previous_id))
        given = [*previous.input, *(previous.response.get("output") or []), *given]
        return ours, given, previous.run, previous.record

    async def _previous(self, request: ApiRequest, response_id: str) -> Stored:
        name = "previous_response_id"
        try:
            previous = await self._find(request.caller, response_id, request.hold.add_json)
        except RouterError as error:
            if error.kind != "not_found":
                raise
            code = "previous_response_not_found"
            raise RouterError("invalid_request", str(error), code=code, param=name) from None
        if (status := previous.response.get("status")) in ("queued", "in_progress"):
            raise invalid(f"The previous response is {status}; wait until it has ended.", name)
        return previous

    async def _find(self, caller: Caller, response_id: str, reserve: Reserve) -> Stored:
        stored = await self._stored.find(caller.tenant, response_id, reserve)
        return stored or await self._background.find(caller, response_id, reserve)

    async def _retrieve(self, request: ApiRequest) -> None:
        tenant, reserve = request.caller.tenant, request.hold.add_json_reply
        try:
            stored = await self._stored.find(tenant, request.argument, reserve, with_input=False)
        except StoreUnavailable as error:
            # Polling a background response that has not ended needs no blob store.
            with contextlib.suppress(RouterError):
                await self._background.retrieve(request)
                return
            raise error
        if stored:
            request.http.respond_json(stored.response)
        else:
            await self._background.retrieve(request)

    async def _delete(self, request: ApiRequest) -> None:
        if not await self._stored.delete(request.caller.tenant, request.argument):
            await self._background.delete(request.caller, request.argument)
        request.http.respond_json({"id": request.argument, "object": "response", "deleted": True})

    async def _input_items(self, request: ApiRequest) -> None:
        limit, query = request.limit(20, 100), request.http.query
        if (order := query.get("order", "desc")) not in ("asc", "desc"):
            raise invalid("order is 'asc' or 'desc'.", "order")
        stored = await self._find(request.caller, request.argument, request.hold.add_json_reply)
        items = [_listed(item, f"{stored.run} {n}") for n, item in enumerate(stored.input)]
        items = items if order == "asc" else items[::-1]
        if after := query.get("after"):
            ids = [item["id"] for item in items]
            if after not in ids:
                raise invalid(f"This response has no item {after[:80]!r}.", "after")
            items = items[ids.index(after) + 1 :]
        request.http.respond_json(page(items[:limit], len(items) > limit))


def _listed(item: Json, place: str) -> Json:
    """Returns an input item with the fields that a listing must have, which callers may omit."""
    made_id = f"item_{hashlib.sha256(place.encode()).hexdigest()[:24]}"
    given = {name: value for name, value in item.items() if value is not None}
    listed = {"id": made_id, "type": "message", "status": "completed"} | given
    if isinstance(text := item.get("content"), str):
        said = item.get("role") == "assistant"
        part = {"type": "output_text", "annotations": []} if said else {"type": "input_text"}
        listed["content"] = [part | {"text": text}]
    return listed
