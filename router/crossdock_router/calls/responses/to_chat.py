"""A Responses request as a chat request. Fields that neither API defines are passed on."""

from typing import NamedTuple

import msgspec

from crossdock_router.calls.chat_turns import for_templates, with_reasoning
from crossdock_router.calls.responses.fields import (
    Json,
    field,
    input_items,
    no_chat_form,
    objects,
    read_request,
    without_type,
)
from crossdock_router.calls.responses.tools import CALL_TYPES, Toolbox, chat_call
from crossdock_router.errors import invalid

_NEED_A_PLATFORM = ("conversation", "prompt", "context_management", "previous_response_id")
_RESPONSES_ONLY = frozenset(
    {"input", "instructions", "max_output_tokens", "tools", "tool_choice", "text", "reasoning"}
    | {"include", "store", "background", "truncation", "max_tool_calls", "stream_options"}
    | {"metadata", "service_tier", "safety_identifier", "top_logprobs", "parallel_tool_calls"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", *_NEED_A_PLATFORM}
    | {"client_metadata"}  # Codex's, which strict engines would refuse
)
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}


class ChatForm(NamedTuple):
    """A translated request."""

    fields: Json
    omitted_tools: dict[str, str]
    """The hosted tools that it lacks, each with its place in the request."""


def whole_chat_body(data: bytes) -> bytes:
    """Translates a job's line, which has no reply header to say that a tool was left out."""
    fields, omitted = to_chat(read_request(data))
    for kind, place in omitted.items():
        raise no_chat_form(f"The tool {kind!r}", place)
    return msgspec.json.encode(fields)


def to_chat(request: Json) -> ChatForm:
    """Raises a 400 that names what chat has no way to say."""
    for name in _NEED_A_PLATFORM:
        if request.get(name):
            raise no_chat_form(f"`{name}`", name)
    chat = {k: v for k, v in request.items() if k not in _RESPONSES_ONLY and v is not None}
    toolbox = Toolbox(request)
    chat["messages"] = for_templates(_messages(request, toolbox))
    if (limit := request.get("max_output_tokens")) is not None:
        chat["max_tokens"] = limit
    if effort := field(request, "reasoning", dict, "", {}).get("effort"):
        chat["reasoning_effort"] = effort
    if "message.output_text.logprobs" in field(request, "include", list, "", []):
        chat |= {"logprobs": True, "top_logprobs": request.get("top_logprobs") or 0}
    return ChatForm(chat | _format(request) | toolbox.chat_fields(), toolbox.omitted)


def _messages(request: Json, toolbox: Toolbox) -> list[Json]:
    messages: list[Json] = []
    if instructions := field(request, "instructions", str, "", ""):
        messages.append({"role": "system", "content": instructions})
    shown: list[Json] = []  # a tool's message holds only text, so its images follow the results

    def assistant() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for number, item in enumerate(input_items(request)):
        place, kind = f"input[{number}]", item.get("type") or "message"
        if shown and kind not in _RESULTS:
            messages.append({"role": "user", "content": shown})
            shown = []
        if kind == "message" and item.get("role") == "assistant":
            assistant()["content"].append(_text(_parts(item, "content", place)))
        elif kind == "message":
            messages.append(_callers_message(item, place))
        elif kind in CALL_TYPES.values():
            assistant().setdefault("tool_calls", []).append(chat_call(item, place))
        elif kind in _RESULTS:
            parts, call_id = _result(item, place, toolbox), field(item, "call_id", str, place)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": _text(parts)})
            shown += [part for part in parts if part["type"] != "text"]
        elif kind == "reasoning":
            source = "content" if item.get("content") else "summary"
            if item.get(source):
                assistant().update(with_reasoning(_text(_parts(item, source, place))))
        elif kind != "additional_tools":  # the toolbox has read those
            raise no_chat_form(f"An item of type {str(kind)[:60]!r}", place)
    last = messages[-1] if messages else {}
    if "reasoning" in last and not (last["content"] or "tool_calls" in last):
        # An agent that retries a broken stream sends back the reasoning that it had got by then.
        messages.pop()
    for message in messages:
        if message["role"] == "assistant":  # joined once, since many items may make one turn
            message["content"] = "\n".join(filter(None, message["content"]))
    if not messages:
        raise invalid("The request has no `input`.", "input")
    return [*messages, {"role": "user", "content": shown}] if shown else messages


def _callers_message(item: Json, place: str) -> Json:
    role = _ROLES.get(field(item, "role", str, place))
    if role is None:
        raise invalid(f"{place}.role is one of {', '.join(_ROLES)}.", f"{place}.role")
    parts = _parts(item, "content", place)
    is_plain = all(part["type"] == "text" for part in parts)
    return {"role": role, "content": _text(parts) if is_plain else parts}


def _result(item: Json, place: str, toolbox: Toolbox) -> list[Json]:
    if item["type"] != "tool_search_output":
        return _parts(item, "output", place)
    found = ", ".join(toolbox.names_in(item, place))
    return [{"type": "text", "text": f"You can now call: {found}" if found else "None was found."}]


def _parts(item: Json, name: str, within: str) -> list[Json]:
    if isinstance(item.get(name), str):
        return [{"type": "text", "text": item[name]}]
    parts = objects(item, name, within)
    return [_part(part, f"{within}.{name}[{number}]") for number, part in enumerate(parts)]


def _part(part: Json, place: str) -> Json:
    kind = part.get("type")
    if kind in ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"):
        name = "refusal" if kind == "refusal" else "text"
        return {"type": "text", "text": field(part, name, str, place)}
    if part.get("file_id"):
        raise no_chat_form("A `file_id`", place)
    if kind == "input_image":
        image = {"url": field(part, "image_url", str, place)}
        detail = {"detail": part["detail"]} if part.get("detail") in ("low", "high") else {}
        return {"type": "image_url", "image_url": image | detail}
    if kind == "input_audio":
        return part
    raise no_chat_form(f"Content of type {str(kind)[:60]!r}", place)


def _text(parts: list[Json]) -> str:
    return "\n".join(part["text"] for part in parts if part["type"] == "text")


def _format(request: Json) -> Json:
    wanted = field(field(request, "text", dict, "", {}), "format", dict, "text", {})
    kind = wanted.get("type", "text")
    if kind == "json_schema":
        return {"response_format": {"type": kind, kind: without_type(wanted)}}
    if kind not in ("text", "json_object"):
        raise no_chat_form(f"The format {str(kind)[:60]!r}", "text.format")
    return {} if kind == "text" else {"response_format": {"type": kind}}
