"""Request bodies. A parameter is honoured, is known to change nothing, or is refused by name."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.runner import MAX_ALTERNATIVES

Count = Annotated[int, Meta(ge=0)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)]
Texts = str | list[str | int | list[int]]

MAX_TEXTS = 2048
_HARMLESS = frozenset(
    {
        "crossdock",
        "metadata",
        "parallel_tool_calls",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
# Features that a route lacks, with the values that ask for nothing.
_NO_OPS: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": ("medium",),
}


class Body(Struct, kw_only=True):
    """The fields that every request has."""

    model: str
    priority: int = 0
    cache_salt: str = ""


class StreamOptions(Struct):
    """OpenAI's `stream_options`."""

    include_usage: bool | None = None


class JsonSchema(Struct):
    """The `json_schema` of a response format."""

    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    """OpenAI's `response_format`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class GenerationBody(Body, kw_only=True):
    """The fields of every request that generates text."""

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    seed: int | None = None
    stop: str | Annotated[list[str], Meta(max_length=256)] = []
    stop_token_ids: Annotated[frozenset[Annotated[int, Meta(ge=0)]], Meta(max_length=256)] = (
        frozenset()
    )
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    stream_interval: Annotated[int, Meta(ge=1)] = 1
    return_token_ids: bool = False
    return_weight_versions: bool = False
    include_stop_str_in_output: bool = False
    response_format: ResponseFormat = msgspec.field(default_factory=ResponseFormat)

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class ContentPart(Struct):
    """One part of a message's content."""

    type: str
    text: str | None = None


class CalledFunction(Struct):
    """The name and arguments of an earlier tool call."""

    name: str
    arguments: str = ""


class ToolCall(Struct):
    """A tool call in an earlier assistant message."""

    function: CalledFunction
    id: str = ""


class Function(Struct, omit_defaults=True):
    """The definition of a function that the model may call."""

    name: Annotated[str, Meta(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Struct):
    """An entry of `tools`."""

    type: Literal["function"]
    function: Function


class AllowedTools(Struct):
    """The subset of tools that `tool_choice` allows."""

    mode: Literal["auto", "required"]
    tools: list[Tool]


class NamedChoice(Struct, tag="function"):
    """A `tool_choice` that forces one function."""

    function: Function


class AllowedChoice(Struct, tag="allowed_tools"):
    """A `tool_choice` that allows only some tools."""

    allowed_tools: AllowedTools


class Message(Struct):
    """One message of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class GivenPrompt(Struct, forbid_unknown_fields=True):
    """A prompt that the caller has already rendered as token ids."""

    prompt_token_ids: list[int] | None = None


class ToolsBody(GenerationBody, kw_only=True):
    """The fields of a request that may offer tools."""

    tools: Annotated[list[Tool], Meta(max_length=512)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True


class ChatBody(ToolsBody, kw_only=True):
    """A request to /v1/chat/completions."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    kv_transfer_params: GivenPrompt = msgspec.field(default_factory=GivenPrompt)


class CompletionBody(GenerationBody, kw_only=True):
    """A request to /v1/completions."""

    prompt: Texts
    logprobs: Alternatives | None = None
    echo: bool = False


class EmbeddingBody(Body, kw_only=True):
    """A request to /v1/embeddings."""

    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class RerankBody(Body, kw_only=True):
    """A request to /v1/rerank."""

    query: Annotated[str, Meta(min_length=1)]
    documents: str | Annotated[list[str], Meta(min_length=1, max_length=MAX_TEXTS)]
    top_n: Count = 0
    return_documents: bool = True


class TokenizeBody(Body, kw_only=True):
    """A request to /tokenize."""

    prompt: str | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    tools: list[Tool] = []
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class DetokenizeBody(Body, kw_only=True):
    """A request to /detokenize."""

    tokens: list[int]


AnyBody = TypeVar("AnyBody", bound=Body)


def read_fields(raw: bytes) -> dict[str, Any]:
    try:
        return without_nulls(msgspec.json.decode(raw, type=dict[str, Any]))
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"The body is not a JSON object: {error}.") from None


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields less those set to null, which OpenAI treats as absent."""
    return {name: value for name, value in fields.items() if value is not None}


def parse(fields: dict[str, Any], shape: type[AnyBody]) -> AnyBody:
    for name, value in fields.items():
        known = name in shape.__struct_fields__ or name in _HARMLESS
        if not known and value not in _NO_OPS.get(name, ()):
            raise unsupported(name)
    try:
        return msgspec.convert(fields, shape, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        place = re.search(r"`\$\.(.+)`", str(error)) or re.search(r"field `(.+)`", str(error))
        raise RequestError(f"Invalid request: {error}.", param=place and place[1]) from None


def unsupported(param: str, what: str = "") -> RequestError:
    return RequestError(
        f"This worker cannot honour '{param}'{what and f' ({what})'}.",
        param=param,
        code="unsupported_parameter",
    )
