"""What an engine said, from an answer of any route, and the schema that was asked of it."""

from typing import Any

import msgspec

Json = dict[str, Any]

_CALLS = ("function_call", "custom_tool_call")
_RENAMED = {"reasoning_content": "reasoning", "function_call": "tool_calls"}
_SCORES = ("logprobs", "prompt_logprobs")


def as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return msgspec.json.encode(value).decode().removeprefix('"').removesuffix('"')


def schema_of(request: Json) -> Any:
    """The JSON Schema that the request asks its answer to match, or None."""
    shape = _inside(request, "response_format") or _inside(request, "text", "format")
    if (kind := _inside(shape, "type")) in ("json_schema", "json_object"):
        schema = _inside(shape, "json_schema", "schema") or _inside(shape, "schema")
        return schema or ({"type": "object"} if kind == "json_object" else {})
    # These fields belong to single engines, which also take the schema as text.
    schema = (
        _inside(request, "structured_outputs", "json")
        or request.get("guided_json")
        or request.get("json_schema")
    )
    if _inside(request, "structured_outputs", "json_object"):
        return {"type": "object"}
    return schema or None


def _inside(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def choices_of(body: Json) -> list[Json]:
    """Each choice's fields that are not empty, under the names of a chat message."""
    if "output" in body:
        found = [_of_response(body)]
    else:
        choices = sorted(body.get("choices") or (), key=lambda choice: choice.get("index") or 0)
        found = [
            (choice.get("message") or {"content": choice.get("text")})
            | {name: choice.get(name) or body.get(name) for name in ("finish_reason", *_SCORES)}
            for choice in choices
        ]
    return [
        {
            _RENAMED.get(name, name): value
            for name, value in choice.items()
            if name != "role" and (value or (name == "content" and value == ""))
        }
        for choice in found
    ]


def _of_response(body: Json) -> Json:
    def parts(item_type: str, *keys: str) -> list[Json]:
        items = (item for item in body["output"] if item.get("type") == item_type)
        return [part for item in items for key in keys for part in item.get(key) or ()]

    message, reasoning = parts("message", "content"), parts("reasoning", "content", "summary")
    calls = [item for item in body["output"] if item.get("type") in _CALLS]
    known = ("message", "reasoning", *_CALLS)
    reason = "tool_calls" if calls else "stop"
    if body.get("status") == "incomplete":
        is_filtered = _inside(body, "incomplete_details", "reason") == "content_filter"
        reason = "content_filter" if is_filtered else "length"
    return {
        "content": "".join(part.get("text") or "" for part in message),
        "refusal": "".join(part.get("refusal") or "" for part in message),
        "reasoning": "\n\n".join(part.get("text") or "" for part in reasoning),
        "tool_calls": calls,
        "annotations": [each for part in message for each in part.get("annotations") or ()],
        "logprobs": [each for part in message for each in part.get("logprobs") or ()],
        "other_output": [item for item in body["output"] if item.get("type") not in known],
        "finish_reason": reason,
    }


def said_in(body: Json, has_schema: bool = False) -> Json:
    """The `answer`, the `finish_reason` and all else that the engine said, by column.

    With several choices, a column has a list with an item for each. Under a schema, an answer
    that is a JSON string loses its quotes.
    """
    choices = choices_of(body)
    for choice in choices:
        text = choice.pop("content", None)
        if "tool_calls" in choice:
            choice |= {"answer": choice.pop("tool_calls")} | ({"commentary": text} if text else {})
        else:
            choice["answer"] = _unquoted(text) if has_schema else text
    if len(choices) < 2:
        return choices[0] if choices else {"answer": body.get("results")}
    said: Json = {name: [c.get(name) for c in choices] for choice in choices for name in choice}
    if len(set(reasons := said.get("finish_reason", ()))) == 1:
        said["finish_reason"] = reasons[0]
    return said


def _unquoted(text: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=str)
    except (ValueError, TypeError):
        return text
