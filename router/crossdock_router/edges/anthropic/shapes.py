"""The fields of a Messages request that have a meaning here. Others are ignored."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from crossdock_router.calls.bodies import check_conversation, decode_as

Display = Literal["text", "signature", "none"]
"""Where in a reply the model's thinking goes."""


class Source(Struct):
    """The data or URL of an image or document block."""

    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: Any = None


class Block(Struct):
    """One shape for all types, so that an unknown type is refused by name and not by its fields."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    tool_name: str | None = None
    tool: "ToolChange | None" = None
    source: Source | str | None = None
    title: str | None = None
    context: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    is_error: bool | None = None
    content: Any = None  # its shape depends on the type


class Turn(Struct):
    """One entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class Tool(Struct):
    """One entry of `tools`."""

    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChange(Struct):
    """The tool that a `tool_addition` or `tool_removal` block names or defines."""

    type: str
    name: str | None = None
    definition: Tool | None = None


class ToolChoice(Struct):
    """The request's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    """The request's `thinking`."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class Format(Struct):
    """The JSON schema that the answer must match."""

    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    """The request's `output_config`."""

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Format | None = None


class Metadata(Struct):
    """The request's `metadata`."""

    user_id: str | None = None


class Thread(Struct):
    """The request's `thread`, a conversation that Anthropic's server would keep."""

    type: Literal["create", "continue"]


class Request(Struct):
    """A request to `/v1/messages`."""

    model: str
    messages: list[Turn]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    system: str | list[Block] | None = None
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # the beta's name for `output_config.format`
    metadata: Metadata | None = None
    thread: Thread | None = None
    compaction: Any = None
    container: Any = None
    mcp_servers: Any = None

    @property
    def thinks(self) -> bool:
        """As at Anthropic, the model thinks only if the caller asks for that."""
        return self.thinking is not None and self.thinking.type != "disabled"

    @property
    def thinking_display(self) -> Display:
        if self.thinking is None or not self.thinks:
            return "none"  # such a caller expects the answer in the first block
        return "signature" if self.thinking.display == "omitted" else "text"


class _Lists(Struct):
    messages: msgspec.Raw = msgspec.Raw()
    system: msgspec.Raw = msgspec.Raw()
    tools: msgspec.Raw = msgspec.Raw()


def read_request(data: bytes) -> Request:
    lists = decode_as(_Lists, data)
    check_conversation("messages", lists.messages, lists.tools)
    check_conversation("system", lists.system, msgspec.Raw())
    return decode_as(Request, data)
