"""A Responses request as a chat request. Fields that neither API defines are passed on."""

from typing import Any

import msgspec

from crossdock_router.errors import RouterError, invalid

Json = dict[str, Any]

_NEED_A_PLATFORM = ("conversation", "prompt", "context_management", "previous_response_id")
_RESPONSES_ONLY = frozenset(
    {"input", "instructions", "max_output_tokens", "tools", "tool_choice", "text", "reasoning"}
    | {"include", "store", "background", "truncation", "max_tool_calls", "stream_options"}
    | {"metadata", "service_tier", "safety_identifier", "top_logprobs", "parallel_tool_calls"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", *_NEED_A_PLATFORM}
)
_NOUNS: dict[type, str] = {str: "text", list: "a list", dict: "an object"}
_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}


def chat_body(data: bytes) -> bytes:
    return msgspec.json.encode(to_chat(read_request(data)))


def read_request(data: bytes) -> Json:
    try:
        return msgspec.json.decode(data, type=Json)
    except (ValueError, RecursionError) as error:
        raise invalid(f"The body is wrong: {error}.") from None


def to_chat(request: Json) -> Json:
    """Raises a 400 that names what chat has no way to say."""
    for name in _NEED_A_PLATFORM:
        if request.get(name):
            raise _no_chat_form(f"`{name}`", name)
    chat = {k: v for k, v in request.items() if k not in _RESPONSES_ONLY and v is not None}
    chat["messages"] = _messages(request)
    if (limit := request.get("max_output_tokens")) is not None:
        chat["max_tokens"] = limit
    if effort := _field(request, "reasoning", dict, "", {}).get("effort"):
        chat["reasoning_effort"] = effort
    if "message.output_text.logprobs" in _field(request, "include", list, "", []):
        chat |= {"logprobs": True, "top_logprobs": request.get("top_logprobs") or 0}
    return chat | _format(request) | _tools(request)


def input_items(request: Json) -> list[Json]:
    given = request.get("input")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return _objects(_field(request, "input", list, "", []), "input")


def _messages(request: Json) -> list[Json]:
    messages: list[Json] = []
    if instructions := _field(request, "instructions", str, "", ""):
        messages.append({"role": "system", "content": instructions})
    shown: list[Json] = []  # a tool's message holds only text, so its images follow the results

    def assistant() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for number, item in enumerate(input_items(request)):
        place, kind = f"input[{number}]", item.get("type") or "message"
        if shown and kind != "function_call_output":
            messages.append({"role": "user", "content": shown})
            shown = []
        if kind == "message":
            role = _ROLES.get(_field(item, "role", str, place))
            if role is None:
                raise invalid(f"{place}.role is one of {', '.join(_ROLES)}.", f"{place}.role")
            parts = _parts(item, "content", place)
            if role == "assistant":
                assistant()["content"].append(_text(parts))
            else:
                plain = all(part["type"] == "text" for part in parts)
                messages.append({"role": role, "content": _text(parts) if plain else parts})
        elif kind == "function_call":
            function = {name: _field(item, name, str, place) for name in ("name", "arguments")}
            call = {"id": _field(item, "call_id", str, place), "type": "function"}
            assistant().setdefault("tool_calls", []).append(call | {"function": function})
        elif kind == "function_call_output":
            parts, call_id = _parts(item, "output", place), _field(item, "call_id", str, place)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": _text(parts)})
            shown += [part for part in parts if part["type"] != "text"]
        elif kind == "reasoning":
            source = "content" if item.get("content") else "summary"
            if item.get(source):
                # vLLM reads the first name, and SGLang and llama.cpp the second.
                thought = _text(_parts(item, source, place))
                assistant().update(reasoning=thought, reasoning_content=thought)
        else:
            raise _no_chat_form(f"An item of type {str(kind)[:60]!r}", place)
    for message in messages:
        if message["role"] == "assistant":  # joined once, since many items may make one turn
            message["content"] = "\n".join(filter(None, message["content"]))
    if not messages:
        raise invalid("The request has no `input`.", "input")
    return [*messages, {"role": "user", "content": shown}] if shown else messages


def _parts(item: Json, name: str, within: str) -> list[Json]:
    if isinstance(item.get(name), str):
        return [{"type": "text", "text": item[name]}]
    parts = _objects(_field(item, name, list, within), f"{within}.{name}")
    return [_part(part, f"{within}.{name}[{number}]") for number, part in enumerate(parts)]


def _part(part: Json, place: str) -> Json:
    kind = part.get("type")
    if kind in ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"):
        name = "refusal" if kind == "refusal" else "text"
        return {"type": "text", "text": _field(part, name, str, place)}
    if part.get("file_id"):
        raise _no_chat_form("A `file_id`", place)
    if kind == "input_image":
        image = {"url": _field(part, "image_url", str, place)}
        detail = {"detail": part["detail"]} if part.get("detail") in ("low", "high") else {}
        return {"type": "image_url", "image_url": image | detail}
    if kind == "input_audio":
        return part
    raise _no_chat_form(f"Content of type {str(kind)[:60]!r}", place)


def _text(parts: list[Json]) -> str:
    return "\n".join(part["text"] for part in parts if part["type"] == "text")


def _format(request: Json) -> Json:
    wanted = _field(_field(request, "text", dict, "", {}), "format", dict, "text", {})
    kind = wanted.get("type", "text")
    if kind == "json_schema":
        return {"response_format": {"type": kind, kind: _without_type(wanted)}}
    if kind not in ("text", "json_object"):
        raise _no_chat_form(f"The format {str(kind)[:60]!r}", "text.format")
    return {} if kind == "text" else {"response_format": {"type": kind}}


def _tools(request: Json) -> Json:
    tools = _objects(_field(request, "tools", list, "", []), "tools")
    for number, tool in enumerate(tools):
        if tool.get("type") != "function":
            raise _no_chat_form(f"The tool {str(tool.get('type'))[:60]!r}", f"tools[{number}]")
        _field(tool, "name", str, f"tools[{number}]")
    choice = request.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = _objects(_field(choice, "tools", list, "tool_choice"), "tool_choice.tools")
        names = {name for each in allowed if isinstance(name := each.get("name"), str)}
        tools = [tool for tool in tools if tool["name"] in names]
        choice = choice.get("mode")
    elif isinstance(choice, dict) and choice.get("type") == "function":
        name = _field(choice, "name", str, "tool_choice")
        choice = {"type": "function", "function": {"name": name}}
    elif isinstance(choice, dict):
        raise _no_chat_form(f"The choice {str(choice.get('type'))[:60]!r}", "tool_choice")
    if not tools:
        return {}
    fields = {
        "tools": [{"type": "function", "function": _without_type(tool)} for tool in tools],
        "tool_choice": choice,
        "parallel_tool_calls": request.get("parallel_tool_calls"),
    }
    return {name: value for name, value in fields.items() if value is not None}


def _without_type(value: Json) -> Json:
    return {k: v for k, v in value.items() if k != "type" and v is not None}


def _field(holder: Json, name: str, kind: type, within: str, default: Any = None) -> Any:
    value = default if holder.get(name) is None else holder[name]
    if not isinstance(value, kind):
        place = f"{within}.{name}".lstrip(".")
        raise invalid(f"{place} must be {_NOUNS[kind]}.", place)
    return value


def _objects(values: list[Any], within: str) -> list[Json]:
    for number, value in enumerate(values):
        if not isinstance(value, dict):
            raise invalid(f"{within}[{number}] must be an object.", f"{within}[{number}]")
    return values


def _no_chat_form(what: str, place: str) -> RouterError:
    message = f"{what} ({place}) needs a pool that serves /v1/responses itself."
    return RouterError("missing_feature", message, param=place)
