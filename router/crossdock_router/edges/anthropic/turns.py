"""Turns a system prompt and content blocks into chat messages."""

from collections.abc import Iterator
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, TypeVar

import msgspec

from crossdock_router.edges.anthropic.shapes import Block, Request, Source
from crossdock_router.errors import RouterError, invalid

_Value = TypeVar("_Value")
_Json = dict[str, Any]
# Claude Code starts its system prompt with this line. It changes, which would defeat the cache.
_BILLING = "x-anthropic-billing-header:"


def no_chat_form(what: str, place: str) -> RouterError:
    return invalid(f"{place}: {what} is not supported, because it has no chat form.", place)


def required(value: _Value | None, place: str) -> _Value:
    if value is None:
        raise invalid(f"{place} is required.", place)
    return value


def chat_messages(request: Request) -> list[_Json]:
    messages = _system(request.system or "", "system")
    for number, turn in enumerate(request.messages):
        place = f"messages[{number}].content"
        if turn.role == "system":
            messages += _system(turn.content, place)
        elif turn.role == "user":
            messages += _user(turn.content, place)
        else:
            messages.append(_assistant(turn.content, place))
    return _merged(messages)


def _blocks(content: str | list[Block], place: str) -> Iterator[tuple[Block, str]]:
    blocks = [Block("text", content)] if isinstance(content, str) else content
    return ((block, f"{place}[{number}]") for number, block in enumerate(blocks))


def _system(content: str | list[Block], place: str) -> list[_Json]:
    texts = []
    for block, at in _blocks(content, place):
        if block.type != "text":
            raise no_chat_form(f"a system block of type {block.type[:60]!r}", at)
        text = required(block.text, f"{at}.text")
        if text := text.partition("\n")[2] if text.startswith(_BILLING) else text:
            texts.append(text)
    return [{"role": "system", "content": "\n\n".join(texts)}] if texts else []


def _user(content: str | list[Block], place: str) -> list[_Json]:
    results: list[_Json] = []
    parts: list[_Json] = []
    for block, at in _blocks(content, place):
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


def _assistant(content: str | list[Block], place: str) -> _Json:
    text: list[str] = []
    thinking: list[str] = []
    calls = []
    for block, at in _blocks(content, place):
        if block.type == "text":
            text.append(required(block.text, f"{at}.text"))
        elif block.type == "thinking":
            thinking.append(required(block.thinking, f"{at}.thinking"))
        elif block.type == "tool_use":
            arguments = msgspec.json.encode(required(block.input, f"{at}.input")).decode()
            function = {"name": required(block.name, f"{at}.name"), "arguments": arguments}
            call_id = required(block.id, f"{at}.id")
            calls.append({"id": call_id, "type": "function", "function": function})
        elif block.type != "redacted_thinking":  # only Anthropic can read that
            raise no_chat_form(f"an assistant's block of type {block.type[:60]!r}", at)
    message: _Json = {"role": "assistant", "content": "".join(text)}
    if any(thinking):
        message["reasoning_content"] = "".join(thinking)
    if calls:
        message["tool_calls"] = calls
    return message


def _merged(messages: list[_Json]) -> list[_Json]:
    """Anthropic joins turns of one role, and many chat templates insist that roles alternate."""
    merged: list[_Json] = []
    for role, group in groupby(messages, itemgetter("role")):
        turns = list(group)
        merged += [_joined(turns)] if role in ("user", "assistant") else turns
    for message in merged:
        # Every engine takes a string, and only some take a list of parts.
        if message["role"] == "user" and all("text" in part for part in message["content"]):
            message["content"] = "\n\n".join(part["text"] for part in message["content"])
    return merged


def _joined(turns: list[_Json]) -> _Json:
    joined = dict(turns[0])
    for field in ("content", "reasoning_content", "tool_calls"):
        if values := [turn[field] for turn in turns if field in turn]:
            joined[field] = "".join(values) if isinstance(values[0], str) else [*chain(*values)]
    return joined
