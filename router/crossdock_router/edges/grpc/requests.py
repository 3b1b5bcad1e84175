"""Turns gRPC's requests into OpenAI's JSON, the one format inside the router.

Every field either reaches the body or is refused by name.
"""

import base64
import math
from collections.abc import Sequence
from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct

from crossdock.v1 import inference_pb2 as pb
from crossdock_router import limits
from crossdock_router.calls.bodies import check_count
from crossdock_router.calls.chat_turns import with_reasoning
from crossdock_router.errors import invalid

Request = pb.GenerateRequest | pb.EmbedRequest | pb.RerankRequest | pb.TokenizeRequest
Json = dict[str, Any]

_NOT_IN_THE_BODY = frozenset(
    {"lane", "labels", "pool", "deadline", "eval", "run", "resume", "revision"}
    | {"options", "options_json", "return_json"}
)
_AUDIO_FORMATS = {"mpeg": "mp3", "x-wav": "wav", "wave": "wav"}


def generate_body(request: pb.GenerateRequest, stream: bool) -> tuple[str, Json]:
    """The route and its body."""
    options, fields = _options(request, request.options_json), _fields(request, "prompt")
    chat = _is_chat(options | fields)
    if chat and "logprobs" in fields:
        fields |= {"logprobs": True, "top_logprobs": request.logprobs}
    return "chat" if chat else "completions", _merged(options, fields | {"stream": stream})


def embed_body(request: pb.EmbedRequest) -> Json:
    body = _merged(_options(request), _fields(request, "input") | {"encoding_format": "float"})
    if not (body.get("input") or body.get("messages")):
        raise invalid("`input` has no text.", "input")
    return body


def rerank_body(request: pb.RerankRequest) -> Json:
    body = _merged(_options(request), _fields(request))
    for name in ("query", "documents"):
        if not body.get(name):
            raise invalid(f"`{name}` is empty.", name)
    return body


def tokenize_body(request: pb.TokenizeRequest) -> Json:
    _is_chat(body := _merged(_options(request), _fields(request)))
    return body


def _is_chat(body: Json) -> bool:
    """Whether the body has messages. It raises for a field that the other kind would ignore."""
    chat = "messages" in body
    if chat == ("prompt" in body):
        raise invalid("Give either `messages` or `prompt`, as a field or an option.", "messages")
    for name in () if chat else ("tools", "tool_choice", "reasoning_effort"):
        if name in body:
            raise invalid(f"`{name}` needs `messages`, not `prompt`.", name)
    return chat


def _options(request: Request, text: str = "") -> Json:
    return _plain("options", request.options, text) if text or request.HasField("options") else {}


def _merged(options: Json, fields: Json) -> Json:
    for name in options:
        if name in fields and options[name] != fields[name]:
            message = f"`options.{name}` contradicts the `{name}` that this call sets. Remove it."
            raise invalid(message, f"options.{name}")
    return options | fields


def _fields(request: Request, prompt_field: str = "") -> Json:
    """The fields that are set, under their JSON names. `prompts` becomes `prompt_field`."""
    body: Json = {}
    for field, value in request.ListFields():
        name = field.name
        if name in _NOT_IN_THE_BODY:
            continue
        if name == "messages":
            check_count(name, len(value), limits.CONVERSATION_ITEMS)
            parts = sum(len(message.parts) for message in value)
            check_count(name, parts, limits.CONVERSATION_PARTS, "content parts")
            value = [_message(message) for message in value]
        elif name == "prompts":
            if prompt_field in body:  # Fields come in the order of their numbers.
                raise invalid(f"Give either `{prompt_field}` or `prompts`.", name)
            name, value = prompt_field, _prompts(value)
        elif name == "tools":
            check_count(name, len(value), limits.TOOLS)
            value = [_tool(tool) for tool in value]
        elif name == "tool_choice" and value not in ("auto", "none", "required"):
            value = {"type": "function", "function": {"name": value}}
        elif name in ("stop", "input", "documents"):
            value = list(value)
        elif isinstance(value, float) and not math.isfinite(value):
            raise invalid(f"{name} must be a finite number.", name)
        body[name] = value
    return body


def _prompts(prompts: Sequence[pb.Prompt]) -> object:
    check_count("prompts", len(prompts), limits.CONVERSATION_PARTS)
    has_ids = any(prompt.token_ids for prompt in prompts)
    if has_ids and any(prompt.text for prompt in prompts):
        raise invalid("`prompts` must be all `text` or all `token_ids`.", "prompts")
    each = [list(prompt.token_ids) if has_ids else prompt.text for prompt in prompts]
    # The router takes a list of prompts for several sequences, which it cannot resume.
    return each if len(each) > 1 else each[0]


def _message(message: pb.Message) -> Json:
    entry: Json = {"role": message.role or "user", "content": message.content}
    if message.parts:
        first = [{"type": "text", "text": message.content}] if message.content else []
        entry["content"] = [*first, *map(_part, message.parts)]
    for name in ("name", "tool_call_id", "refusal"):
        if value := getattr(message, name):
            entry[name] = value
    if message.reasoning:
        entry |= with_reasoning(message.reasoning)
    if message.tool_calls:
        entry["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.tool_calls
        ]
    return entry


def _part(part: pb.ContentPart) -> Json:
    kind = part.WhichOneof("kind")
    if kind is None:
        raise invalid("An entry of `parts` is empty, or of a kind that is not known.", "parts")
    if kind == "text":
        return {"type": "text", "text": part.text}
    if kind == "json":
        return _plain("parts.json", Struct(), part.json or "null")
    kind_in_json, value = _media(kind, getattr(part, kind))
    return {"type": kind_in_json, kind_in_json: value}


def _media(kind: str, media: pb.Media) -> tuple[str, Json]:
    """The type of the part in OpenAI's JSON, and its value."""
    has_place = {
        "url": kind != "file",
        "mime_type": not media.url,
        "detail": kind == "image",
        "filename": kind == "file",
    }
    for name, is_allowed in has_place.items():
        if getattr(media, name) and not is_allowed:
            raise invalid(f"`parts.{kind}.{name}` has no meaning in this part.", "parts")
    if not (media.url or (media.data and media.mime_type)):
        raise invalid(f"`parts.{kind}` needs `url`, or `data` and `mime_type`.", "parts")
    data = base64.b64encode(media.data).decode()
    if kind == "audio" and data:
        subtype = media.mime_type.removeprefix("audio/")
        return "input_audio", {"data": data, "format": _AUDIO_FORMATS.get(subtype, subtype)}
    url = media.url or f"data:{media.mime_type};base64,{data}"
    if kind == "file":
        return "file", {"file_data": url} | ({"filename": media.filename} if media.filename else {})
    return f"{kind}_url", {"url": url} | ({"detail": media.detail} if media.detail else {})


def _tool(tool: pb.Tool) -> Json:
    schema = _plain("parameters", tool.parameters, tool.parameters_json)
    function: Json = {"name": tool.name, "description": tool.description}
    function["parameters"] = schema or {"type": "object", "properties": {}}
    if tool.HasField("strict"):
        function["strict"] = tool.strict
    return {"type": "function", "function": function}


def _plain(name: str, value: Struct, text: str = "") -> Json:
    """Returns a Struct as a dict. `text`, the same value as JSON, is used if it is given."""
    try:
        if not text:
            return dict(_as_meant(MessageToDict(value)))
        fields = msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        cause = "The JSON text is not an object" if text else "A Struct cannot become JSON"
        raise invalid(f"`{name}`: {cause}: {error}", name) from None
    if lost := set(value.fields) - fields.keys():
        raise invalid(
            f"`{name}.{min(lost)[:80]}` is not in `{name}_json`, which replaces it.", name
        )
    return fields


def _as_meant(item: Any, order: Any = None) -> Any:
    """Restores whole numbers and the order of keys, both of which a protobuf Struct loses."""
    if isinstance(item, dict):
        first = [key for key in order if isinstance(key, str)] if isinstance(order, list) else []
        return {
            key: _as_meant(item[key], item.get("required") if key == "properties" else None)
            for key in dict.fromkeys([*first, *sorted(item)])
            if key in item
        }
    if isinstance(item, list):
        return [_as_meant(inner) for inner in item]
    return int(item) if isinstance(item, float) and item.is_integer() else item
