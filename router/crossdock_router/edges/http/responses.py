"""OpenAI's Responses API. Conversations are kept here, so any endpoint can take the next turn."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from crossdock_backends.routes import PATHS
from crossdock_router.background import for_each
from crossdock_router.calls.bodies import edit_body, read_body
from crossdock_router.calls.gateway import Gateway, RunInBackground
from crossdock_router.calls.hints import read_hints
from crossdock_router.calls.responses import item_ids
from crossdock_router.calls.responses.fields import Json, input_items, read_request
from crossdock_router.calls.responses.records import Record, Stored
from crossdock_router.calls.responses.stored import Reserve, StoredResponses
from crossdock_router.edges.http.background import BackgroundResponses
from crossdock_router.edges.http.response_events import ResponseEvents
from crossdock_router.edges.http.routes import ApiRequest, ApiRoute, page
from crossdock_router.errors import RouterError, StoreUnavailable, invalid
from crossdock_router.policy.tenants import Caller
from crossdock_router.store import keys

_REFERENCES_AT_ONCE = 16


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
            hints.run = hints.run or run
        if previous_id or any(item_ids.location_of(item.get("id")) for item in given):
            asked["input"] = [item_ids.with_own_id(item) for item in given]
            body = edit_body(body, {"input": asked["input"], "previous_response_id": None})
        stream = ResponseEvents(http, asked, ours)
        try:
            reply = await self._gateway.serve(
                caller, request.id, "responses", body, http.headers, stream, hints
            )
        except RunInBackground as later:
            await self._background.create(http, later.request, later.decision, previous_id)
            return
        if not (is_whole := stream.is_whole(reply)):
            response = stream.finish(reply)
        else:
            response = stream.whole_response(reply)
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
        if any(map(item_ids.is_reference, given)):
            given = await self._without_references(request, given)
        store = asked.get("store") is not False
        ours = {"id": run, "previous_response_id": previous_id, "store": store}
        if not previous_id:
            return ours, given, run, None
        previous = await self._previous(request, str(previous_id))
        given = [*previous.input, *(previous.response.get("output") or []), *given]
        return ours, given, previous.run, previous.record

    async def _without_references(self, request: ApiRequest, items: list[Json]) -> list[Json]:
        """Returns the items with each `item_reference` replaced by the item that it names."""
        locations = {
            number: item_ids.location_of(item.get("id"))
            for number, item in enumerate(items)
            if item_ids.is_reference(item)
        }
        outputs: dict[str, list[Json]] = {}

        async def load(response_id: str) -> None:
            try:
                stored = await self._find(request.caller, response_id, request.hold.add_json, False)
                outputs[response_id] = stored.response.get("output") or []
            except RouterError as error:
                if error.kind != "not_found":
                    raise

        wanted = {location.response_id for location in locations.values() if location}
        await for_each(wanted, load, _REFERENCES_AT_ONCE)
        items = list(items)
        for number, location in locations.items():
            output = outputs.get(location.response_id, []) if location else []
            if location is None or location.place >= len(output):
                named = str(items[number].get("id"))[:100]
                message = f"input[{number}]: no stored response has the item {named!r}."
                raise RouterError("not_found", message, param=f"input[{number}].id")
            items[number] = output[location.place]
            # A short reference can name a long item any number of times.
            request.hold.add_json(len(msgspec.json.encode(items[number])), 0)
        return items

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

    async def _find(
        self, caller: Caller, response_id: str, reserve: Reserve, with_input: bool = True
    ) -> Stored:
        stored = await self._stored.find(caller.tenant, response_id, reserve, with_input)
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
        limit, is_newest_first = request.limit(20, 100), request.is_newest_first
        stored = await self._find(request.caller, request.argument, request.hold.add_json_reply)
        items = [_listed(item, f"{stored.run} {n}") for n, item in enumerate(stored.input)]
        items = items[::-1] if is_newest_first else items
        if after := request.http.query.get("after"):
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
