"""Ids of output items that say where the item is stored, so that `item_reference` needs no index.

Such an id is the item's own id, then its response's id and its place in that response's output.
An engine may know an item by its own id, so that is the id which goes back to the engine.
"""

import re
from typing import NamedTuple

from crossdock_router.calls.responses.fields import Json

_LOCATED = re.compile(r"(.*)_([0-9a-f]{32})_([0-9]{1,6})", re.DOTALL)


class Location(NamedTuple):
    """Where an item is stored."""

    response_id: str
    place: int


def location_of(item_id: object) -> Location | None:
    found = _LOCATED.fullmatch(item_id) if isinstance(item_id, str) else None
    return Location(f"resp_{found[2]}", int(found[3])) if found else None


def is_reference(item: Json) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and item.keys() - {"type"} == {"id"})


def with_own_id(item: Json) -> Json:
    return item | {"id": item["id"].rsplit("_", 2)[0]} if location_of(item.get("id")) else item


def located_response(response: Json) -> Json:
    output = response.get("output")
    if not isinstance(output, list):
        return response
    items = [_located(item, "id", response["id"], n) for n, item in enumerate(output)]
    return response | {"output": items}


def located_event(event: Json, response_id: str) -> Json:
    if "response" in event:
        return event | {"response": located_response(event["response"])}
    place = event.get("output_index")
    if "item" in event:
        return event | {"item": _located(event["item"], "id", response_id, place)}
    return _located(event, "item_id", response_id, place)


def _located(holder: Json, key: str, response_id: str, place: object) -> Json:
    if not (isinstance(holder, dict) and holder.get(key) and isinstance(place, int)):
        return holder
    return holder | {key: f"{holder[key]}_{response_id.removeprefix('resp_')}_{place}"}
