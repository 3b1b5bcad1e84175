"""Reads the fields of a Responses request. Each error names the field's place."""

from typing import Any

from crossdock_router.calls.bodies import decode_as
from crossdock_router.errors import RouterError, invalid

Json = dict[str, Any]

_NOUNS: dict[type, str] = {str: "text", list: "a list", dict: "an object"}


def read_request(data: bytes) -> Json:
    return decode_as(Json, data)


def input_items(request: Json) -> list[Json]:
    given = request.get("input")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return objects(request, "input", "", [])


def field(holder: Json, name: str, kind: type, within: str, default: Any = None) -> Any:
    value = default if holder.get(name) is None else holder[name]
    if not isinstance(value, kind):
        place = f"{within}.{name}".lstrip(".")
        raise invalid(f"{place} must be {_NOUNS[kind]}.", place)
    return value


def objects(holder: Json, name: str, within: str, default: Any = None) -> list[Json]:
    values: list[Any] = field(holder, name, list, within, default)
    for number, value in enumerate(values):
        if not isinstance(value, dict):
            place = f"{within}.{name}[{number}]".lstrip(".")
            raise invalid(f"{place} must be an object.", place)
    return values


def without_type(value: Json) -> Json:
    return {k: v for k, v in value.items() if k != "type" and v is not None}


def no_chat_form(what: str, place: str) -> RouterError:
    message = f"{what} ({place}) needs a pool that serves /v1/responses itself."
    return RouterError("missing_feature", message, param=place)
