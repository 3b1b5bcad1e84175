"""Between gRPC's messages and OpenAI's JSON, the one format inside the router."""

import math
from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct

from crossdock.v1 import inference_pb2 as pb
from crossdock_backends.events import EventReader, Reasoning, Refusal, Text, ToolCall
from crossdock_router import limits
from crossdock_router.calls.bodies import check_count
from crossdock_router.errors import RouterError, invalid

_NUMBERS = frozenset(
    {"max_tokens", "temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty"}
)


class _Embedding(msgspec.Struct, gc=False):
    embedding: list[float]
    index: int = 0


class _Embeddings(msgspec.Struct, gc=False):
    data: list[_Embedding]


def _plain(value: Struct, text: str = "") -> dict[str, Any]:
    """Returns a Struct as a dict. `text`, the same value as JSON, is used if it is given."""
    try:
        if text:
            return msgspec.json.decode(text, type=dict[str, Any])
        return dict(_as_meant(MessageToDict(value)))
    except (ValueError, RecursionError) as error:
        cause = "The JSON text is not an object" if text else "A Struct cannot become JSON"
        raise invalid(f"{cause}: {error}") from None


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


def generate_body(request: pb.GenerateRequest, stream: bool) -> tuple[str, bytes]:
    """The route and its JSON body."""
    body: dict[str, Any] = {}
    if request.options_json or request.HasField("options"):
        body = _plain(request.options, request.options_json)
    if body.get("n", 1) != 1:
        raise invalid("A gRPC reply holds one answer, so `n` must be 1.", "options")
    chat = len(request.messages) > 0
    if chat == request.HasField("prompt"):
        raise invalid("Give either `messages` or `prompt`.", "messages")
    for field, value in request.ListFields():
        name = field.name
        if name in _NUMBERS:
            if not math.isfinite(value):
                raise invalid(f"{name} must be a finite number.", name)
            body[name] = value
        elif name in ("model", "prompt"):
            body[name] = value
        elif name == "messages":
            check_count(name, len(value), limits.CONVERSATION_ITEMS)
            body["messages"] = [_message(message) for message in value]
        elif name == "stop":
            body["stop"] = list(value)
        elif name == "tools":
            check_count(name, len(value), limits.TOOLS)
            body["tools"] = [_tool(tool) for tool in value]
        elif name == "tool_choice":
            named = {"type": "function", "function": {"name": value}}
            body["tool_choice"] = value if value in ("auto", "none", "required") else named
        elif name == "logprobs":
            body |= {"logprobs": True, "top_logprobs": value} if chat else {"logprobs": value}
    body["stream"] = stream
    return "chat" if chat else "completions", msgspec.json.encode(body)


def embed_body(request: pb.EmbedRequest) -> bytes:
    if not request.input:
        raise invalid("`input` has no text.", "input")
    asked = {"model": request.model, "input": list(request.input), "encoding_format": "float"}
    return msgspec.json.encode(_plain(request.options) | asked)


def _message(message: pb.Message) -> dict[str, Any]:
    entry: dict[str, Any] = {"role": message.role or "user", "content": message.content}
    if message.name:
        entry["name"] = message.name
    if message.tool_call_id:
        entry["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        entry["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.tool_calls
        ]
    return entry


def _tool(tool: pb.Tool) -> dict[str, Any]:
    parameters = _plain(tool.parameters, tool.parameters_json) or {
        "type": "object",
        "properties": {},
    }
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def fill_reply(
    reply: pb.GenerateResponse, reader: EventReader, data: bytes, whole: bool = False
) -> str:
    """Fills a new reply from server-sent events or a `whole` answer. Returns any finish reason."""
    text = finish_reason = ""  # A message's field is copied at each change, so it is set once.
    try:
        for event in reader.read_whole(data) if whole else reader.read_stream(data):
            if isinstance(event, Text):
                text += event.text
                for score in event.logprobs:
                    token = reply.logprobs.add(token=score.token, logprob=score.logprob)
                    for other in score.top_logprobs or ():
                        token.top.add(token=other.token, logprob=other.logprob)
            elif isinstance(event, Reasoning):
                reply.reasoning += event.text
            elif isinstance(event, Refusal):
                reply.refusal += event.text
            elif isinstance(event, ToolCall):
                reply.tool_calls.add(
                    index=event.index, id=event.id, name=event.name, arguments=event.arguments
                )
            else:
                finish_reason = event.reason
    except (ValueError, RecursionError) as error:
        raise _untranslatable(error) from None
    reply.text = text
    return finish_reason


def embed_reply(data: bytes) -> pb.EmbedResponse:
    try:
        items = msgspec.json.decode(data, type=_Embeddings).data
    except ValueError as error:
        raise _untranslatable(error) from None
    ordered = sorted(items, key=lambda item: item.index)
    return pb.EmbedResponse(embeddings=[pb.Embedding(values=item.embedding) for item in ordered])


def _untranslatable(error: Exception) -> RouterError:
    return RouterError("engine_failed", f"The engine's answer has an unexpected shape: {error}")
