"""Turns a system prompt and content blocks into chat messages."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeVar

import msgspec

from crossdock_router.calls.chat_turns import for_templates, with_reasoning
from crossdock_router.edges.anthropic.shapes import Block, Request, Source
from crossdock_router.edges.anthropic.signatures import thinking_in
from crossdock_router.errors import RouterError, invalid

_Value = TypeVar("_Value")
_Json = dict[str, Any]
_Blocks = Iterator[tuple[Block, str]]
"""Content blocks, each with its place in the request."""
# Claude Code starts its system prompt with this line. It changes, which would defeat the cache.
_BILLING = "x-anthropic-billing-header:"


def no_chat_form(what: str, place: str) -> RouterError:
    return invalid(f"{place}: {what} is not supported, because it has no chat form.", place)


def required(value: _Value | None, place: str) -> _Value:
    if value is None:
        raise invalid(f"{place} is required.", place)
    return value


def chat_messages(request: Request) -> list[_Json]:
    messages = _system(_blocks(request.system or "", "system"))
    placed = (
        (turn.role, _blocks(turn.content, f"messages[{number}].content"))
        for number, turn in enumerate(request.messages)
    )
    # Anthropic reads consecutive turns of one role as one turn.
    for role, turns in groupby(placed, itemgetter(0)):
        blocks = (block for _, blocks in turns for block in blocks)
        messages += {"system": _system, "user": _user, "assistant": _assistant}[role](blocks)
    return for_templates(messages)


def _blocks(content: str | list[Block], place: str) -> _Blocks:
    blocks = [Block("text", content)] if isinstance(content, str) else content
    return ((block, f"{place}[{number}]") for number, block in enumerate(blocks))


def _system(blocks: _Blocks) -> list[_Json]:
    texts = []
    for block, at in blocks:
        if block.type in ("tool_addition", "tool_removal"):
            continue  # they change the list of tools
        if block.type != "text":
            raise no_chat_form(f"a system block of type {block.type[:60]!r}", at)
        text = required(block.text, f"{at}.text")
        if text := text.partition("\n")[2] if text.startswith(_BILLING) else text:
            texts.append(text)
    return [{"role": "system", "content": "\n\n".join(texts)}] if texts else []


def _user(blocks: _Blocks) -> list[_Json]:
    results: list[_Json] = []
    parts: list[_Json] = []
    for block, at in blocks:
        if block.type != "tool_result":
            parts += _parts(block, at)
            continue
        inner = _inner_parts(block.content, f"{at}.content")
        text = "\n\n".join(part["text"] for part in inner if "text" in part)
        results.append(
            {
                "role": "tool",
                "tool_call_id": required(block.tool_use_id, f"{at}.tool_use_id"),
                "content": f"Error: {text}" if block.is_error else text,
            }
        )
        # A tool message holds only text, so its images follow in the user's.
        parts += [part for part in inner if "text" not in part]
    return [*results, {"role": "user", "content": parts}] if parts or not results else results


def _inner_parts(content: Any, place: str) -> list[_Json]:
    try:
        blocks = (
            content if isinstance(content, str) else msgspec.convert(content or [], list[Block])
        )
    except ValueError as error:
        raise invalid(f"{place} is wrong: {error}.", place) from None
    return [part for block, at in _blocks(blocks, place) for part in _parts(block, at)]


def _text(*texts: str | None) -> list[_Json]:
    return [{"type": "text", "text": text} for text in texts if text]


def _parts(block: Block, at: str) -> list[_Json]:
    if block.type == "text":
        return _text(required(block.text, f"{at}.text"))
    if block.type == "tool_reference":
        return _text(f"You can now call: {required(block.tool_name, f'{at}.tool_name')}")
    if block.type not in ("image", "document", "search_result"):
        raise no_chat_form(f"a block of type {block.type[:60]!r}", at)
    source = block.source
    if block.type == "search_result" and isinstance(source, str):
        return _text(block.title, source) + _inner_parts(block.content, f"{at}.content")
    at += ".source"
    if not isinstance(source, Source):
        raise invalid(f"{at} must be an object.", at)
    match block.type, source.type:
        case "image", "base64":
            media_type = required(source.media_type, f"{at}.media_type")
            url = f"data:{media_type};base64,{required(source.data, f'{at}.data')}"
        case "image", "url":
            url = required(source.url, f"{at}.url")
        case "document", "text":
            return _text(block.title, block.context, required(source.data, f"{at}.data"))
        case "document", "content":
            return _text(block.title, block.context) + _inner_parts(source.content, f"{at}.content")
        case "document", "base64" | "url":
            raise no_chat_form("a PDF document", at)
        case _, "file":
            raise no_chat_form("a file id", at)
        case _:
            raise no_chat_form(f"a source of type {source.type[:60]!r}", at)
    return [{"type": "image_url", "image_url": {"url": url}}]


def _assistant(blocks: _Blocks) -> list[_Json]:
    text: list[str] = []
    thinking: list[str] = []
    calls = []
    for block, at in blocks:
        if block.type == "text":
            text.append(required(block.text, f"{at}.text"))
        elif block.type == "thinking":
            thinking.append(required(block.thinking, f"{at}.thinking") or _hidden(block, at))
        elif block.type == "tool_use":
            arguments = msgspec.json.encode(required(block.input, f"{at}.input")).decode()
            function = {"name": required(block.name, f"{at}.name"), "arguments": arguments}
            call_id = required(block.id, f"{at}.id")
            calls.append({"id": call_id, "type": "function", "function": function})
        elif block.type != "redacted_thinking":  # only Anthropic can read that
            raise no_chat_form(f"an assistant's block of type {block.type[:60]!r}", at)
    message: _Json = {"role": "assistant", "content": "".join(text)}
    if any(thinking):
        message |= with_reasoning("".join(thinking))
    if calls:
        message["tool_calls"] = calls
    return [message]


def _hidden(block: Block, at: str) -> str:
    try:
        return thinking_in(block.signature)
    except ValueError:
        raise invalid(
            f"{at}: invalid `signature` in `thinking` block.", f"{at}.signature"
        ) from None
