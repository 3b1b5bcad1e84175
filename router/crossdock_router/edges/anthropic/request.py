"""Turns a Messages request into the body of a chat call."""

from typing import Any

import msgspec

from crossdock_router.calls.bodies import TOO_DEEP
from crossdock_router.edges.anthropic.shapes import OutputConfig, Request
from crossdock_router.edges.anthropic.tools import tool_fields
from crossdock_router.edges.anthropic.turns import chat_messages, no_chat_form
from crossdock_router.errors import RouterError, invalid

_MEDIUM_BUDGET, _HIGH_BUDGET = 4096, 16384


def chat_body(request: Request) -> bytes:
    try:
        return msgspec.json.encode(_fields(request))
    except RecursionError:
        raise invalid(TOO_DEEP) from None


def _fields(request: Request) -> dict[str, Any]:
    if request.thread and request.thread.type == "continue":
        # The SDK's tool runner uses threads by default. On this code it sends the whole history.
        message = "thread: threads are not kept here. Send the whole conversation."
        raise RouterError("not_found", message, code="thread_not_found")
    for name in ("compaction", "container", "mcp_servers"):
        if getattr(request, name):
            raise no_chat_form("this field", name)
    messages = chat_messages(request)
    if all(message["role"] == "system" for message in messages):
        raise invalid("messages needs a turn of the user or the assistant.", "messages")
    config = request.output_config or OutputConfig()
    fields: dict[str, Any] = {
        "model": request.model,
        "messages": messages,
        "max_tokens": request.max_tokens,
        "stop": request.stop_sequences or None,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_k": request.top_k,
        "user": request.metadata and request.metadata.user_id,
        "reasoning_effort": _effort(request, config),
        **tool_fields(request),
    }
    if request.stream:
        fields["stream"] = True
    if form := config.format or request.output_format:
        schema = {"name": "output", "schema": form.schema, "strict": True}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    last = messages[-1]
    if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    return {name: value for name, value in fields.items() if value is not None}


def _effort(request: Request, config: OutputConfig) -> str | None:
    """Chat has no budget for thinking that all engines take, so a budget picks an effort."""
    thinking = request.thinking
    if thinking and thinking.type == "disabled":
        return "none"
    if config.effort:
        return config.effort if config.effort in ("low", "medium") else "high"
    if thinking is None or (budget := thinking.budget_tokens) is None:
        return None
    return "low" if budget < _MEDIUM_BUDGET else "medium" if budget < _HIGH_BUDGET else "high"
