"""Between gRPC's messages and OpenAI's JSON, the one format inside the router."""

import math
from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct

from crossdock.v1 import inference_pb2 as pb
from crossdock_router.errors import RouterError, invalid

_NUMBERS = frozenset(
    {"max_tokens", "temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty"}
)


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _ToolCall(msgspec.Struct, gc=False):
    id: str | None = None
    index: int | None = None
    function: _Function = msgspec.field(default_factory=_Function)


class _Message(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _AnswerChoice(msgspec.Struct, gc=False):
    text: str | None = None
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None
    logprobs: dict[str, Any] | None = None


class _Answer(msgspec.Struct, gc=False):
    choices: list[_AnswerChoice] | None = None


class _Embedding(msgspec.Struct, gc=False):
    embedding: list[float]
    index: int = 0


class _Embeddings(msgspec.Struct, gc=False):
    data: list[_Embedding]


_decode_answer = msgspec.json.Decoder(_Answer).decode


def _plain(value: Struct, text: str = "") -> dict[str, Any]:
    """`text` is the same as JSON, if the caller gave that too."""
    try:
        if text:
            return msgspec.json.decode(text, type=dict[str, Any])
        return dict(_as_meant(MessageToDict(value)))
    except (ValueError, RecursionError) as error:
        cause = "The JSON text is not an object" if text else "A Struct cannot become JSON"
        raise invalid(f"{cause}: {error}") from None


def _as_meant(item: Any, order: Any = None) -> Any:
    """A Struct holds only doubles, where engines refuse 5.0 for 5, and it shuffles its keys."""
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
            body["messages"] = [_message(message) for message in value]
        elif name == "stop":
            body["stop"] = list(value)
        elif name == "tools":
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


def add_answer(reply: pb.GenerateResponse, data: bytes) -> str:
    """Adds a whole answer, or one event of a stream, to the reply. Returns its finish reason."""
    try:
        choices = _decode_answer(data).choices
        if not choices:
            return ""
        choice = choices[0]
        message = choice.delta or choice.message
        if text := (message.content if message else choice.text):
            reply.text += text
        if message is not None:
            if thought := message.reasoning or message.reasoning_content:
                reply.reasoning += thought
            for position, call in enumerate(message.tool_calls or ()):
                arguments = call.function.arguments or ""
                if not isinstance(arguments, str):
                    arguments = msgspec.json.encode(arguments).decode()
                index = position if call.index is None else call.index
                reply.tool_calls.add(
                    id=call.id, name=call.function.name, arguments=arguments, index=index
                )
        if choice.logprobs:
            _add_logprobs(reply, choice.logprobs)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise _untranslatable(error) from None
    return choice.finish_reason or ""


def _add_logprobs(reply: pb.GenerateResponse, logprobs: dict[str, Any]) -> None:
    for entry in logprobs.get("content") or ():
        token = reply.logprobs.add(token=entry["token"], logprob=entry["logprob"])
        for other in entry.get("top_logprobs") or ():
            token.top.add(token=other["token"], logprob=other["logprob"])
    for position, text in enumerate(logprobs.get("tokens") or ()):
        token = reply.logprobs.add(token=text, logprob=logprobs["token_logprobs"][position])
        tops = logprobs.get("top_logprobs")
        for other, logprob in ((tops and tops[position]) or {}).items():
            token.top.add(token=other, logprob=logprob)


def embed_reply(data: bytes) -> pb.EmbedResponse:
    try:
        items = msgspec.json.decode(data, type=_Embeddings).data
    except ValueError as error:
        raise _untranslatable(error) from None
    ordered = sorted(items, key=lambda item: item.index)
    return pb.EmbedResponse(embeddings=[pb.Embedding(values=item.embedding) for item in ordered])


def _untranslatable(error: Exception) -> RouterError:
    return RouterError("engine_failed", f"The engine's answer has an unexpected shape: {error}")
