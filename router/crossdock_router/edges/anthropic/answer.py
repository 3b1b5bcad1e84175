"""Turns an answer's events into a message, or into the events of a message's stream."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from crossdock_backends.events import Event, Finish, Reasoning, ToolCall
from crossdock_backends.usage import Tokens
from crossdock_router.edges.anthropic.shapes import Display
from crossdock_router.edges.anthropic.signatures import signature_for

_Json = dict[str, Any]
_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_decode_input = msgspec.json.Decoder(_Json).decode


def _input_of(arguments: str) -> _Json | None:
    try:
        return _decode_input(arguments)
    except (ValueError, RecursionError):
        return None


@dataclass(slots=True)
class _Block:
    head: _Json
    pieces: list[str] = field(default_factory=list)
    sent: int | None = None  # of the pieces, once the block has started


@dataclass(eq=False)
class Answer:
    """An answer in Anthropic's shape. After `feed`, take either `events` or `message`."""

    _id: str
    _model: str
    _stops: list[str]
    _thinking: Display
    _context: int | None
    _blocks: list[_Block] = field(default_factory=list)
    _calls: list[_Block] = field(default_factory=list)
    _finish: Finish = field(default_factory=lambda: Finish("stop"))
    _started: bool = False
    _closed: int = 0

    def feed(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, ToolCall):
                self._call(event)
            elif isinstance(event, Finish):
                self._finish = event
            elif not isinstance(event, Reasoning):  # Anthropic has no block for a refusal.
                self._write("text", event.text)
            elif self._thinking != "none":
                self._write("thinking", event.text)

    def message(self, tokens: Tokens) -> _Json:
        content = []
        for block in self._blocks:
            kind, text = block.head["type"], "".join(block.pieces)
            if kind != "tool_use":
                shown = {kind: "" if self._is_hidden(block) else text}
                content.append(block.head | shown | self._signature(block))
                continue
            given = _input_of(text.strip() or "{}")
            # An input must be an object. In this form the model can be shown its mistake.
            content.append(
                block.head | {"input": {"INVALID_JSON": text} if given is None else given}
            )
        return self._head() | self._ending(tokens) | {"content": content, "usage": _usage(tokens)}

    def events(self, final: Tokens | None = None) -> list[_Json]:
        """The events since the call before. Give the `final` count once the answer has ended.

        Blocks go out one at a time, as clients expect.
        """
        events: list[_Json] = []
        if not self._started:
            self._started = True
            events.append({"type": "message_start", "message": self._head()})
        while (index := self._closed) < len(self._blocks):
            block = self._blocks[index]
            if block.sent is None:
                start = {"index": index, "content_block": block.head}
                events.append({"type": "content_block_start"} | start)
            kind, key = _DELTAS[block.head["type"]]
            if (text := "".join(block.pieces[block.sent :])) and not self._is_hidden(block):
                delta = {"type": kind, key: text}
                events.append({"type": "content_block_delta", "index": index, "delta": delta})
            block.sent = len(block.pieces)
            if final is None and not self._is_whole(block):
                break
            if signature := self._signature(block):
                delta = {"type": "signature_delta"} | signature
                events.append({"type": "content_block_delta", "index": index, "delta": delta})
            events.append({"type": "content_block_stop", "index": index})
            self._closed += 1
        if final is not None:
            events.append(
                {"type": "message_delta", "delta": self._ending(final), "usage": _usage(final)}
            )
            events.append({"type": "message_stop"})
        return events

    def _is_hidden(self, block: _Block) -> bool:
        return block.head["type"] == "thinking" and self._thinking == "signature"

    def _signature(self, block: _Block) -> _Json:
        if block.head["type"] != "thinking":
            return {}
        return {"signature": signature_for("".join(block.pieces) if self._is_hidden(block) else "")}

    def _is_whole(self, block: _Block) -> bool:
        if block is self._blocks[-1]:
            return False
        # Engines may write several calls by turns.
        return block.head["type"] != "tool_use" or _input_of("".join(block.pieces)) is not None

    def _write(self, kind: str, text: str) -> None:
        if not text:
            return
        if not self._blocks or self._blocks[-1].head["type"] != kind:
            signed = {"signature": ""} if kind == "thinking" else {}
            self._blocks.append(_Block({"type": kind, kind: ""} | signed))
        self._blocks[-1].pieces.append(text)

    def _call(self, call: ToolCall) -> None:
        if call.index == len(self._calls):
            call_id = call.id or f"toolu_{self._id.removeprefix('msg_')}_{len(self._blocks)}"
            block = _Block({"type": "tool_use", "id": call_id, "name": call.name, "input": {}})
            self._calls.append(block)
            self._blocks.append(block)
        self._calls[call.index].pieces.append(call.arguments)

    def _fills_context(self, tokens: Tokens) -> bool:
        return self._context is not None and tokens.prompt + tokens.completion >= self._context

    def _head(self) -> _Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }

    def _ending(self, tokens: Tokens) -> _Json:
        reason, stop = _STOP_REASONS.get(self._finish.reason), self._finish.stop
        if reason == "max_tokens" and self._fills_context(tokens):
            reason = "model_context_window_exceeded"
        # After a call that `tool_choice` forced, engines say "stop".
        if reason is None and self._calls:
            reason = "tool_use"
        if reason is None and stop in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": reason or "end_turn", "stop_sequence": None}


def _usage(tokens: Tokens) -> _Json:
    cached = min(tokens.cached, tokens.prompt)
    return {
        "input_tokens": tokens.prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": tokens.completion,
    }
