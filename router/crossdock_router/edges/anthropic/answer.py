"""Turns a chat answer, whole or chunk by chunk, into a message or its events."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

_Json = dict[str, Any]
_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class _Function(Struct):
    name: str | None = None
    arguments: str | _Json | None = None


class _ToolCall(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Said(Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct):
    message: _Said | None = None
    delta: _Said | None = None
    finish_reason: str | None = None
    stop_reason: Any = None  # vLLM
    matched_stop: Any = None  # SGLang


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Chat(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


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
    """After `feed`, take either `events` or `message`."""

    _id: str
    _model: str
    _stops: list[str]
    _shows_thinking: bool
    _blocks: list[_Block] = field(default_factory=list)
    _calls: dict[int, _Block] = field(default_factory=dict)
    _finish: _Choice = field(default_factory=_Choice)
    _usage: _Usage = field(default_factory=_Usage)
    _started: bool = False
    _closed: int = 0

    def feed(self, chat: _Json) -> None:
        """Raises ValueError if it is neither a chunk nor a whole answer."""
        piece = msgspec.convert(chat, _Chat, strict=False)
        self._usage = piece.usage or self._usage
        for choice in (piece.choices or [])[:1]:
            if choice.finish_reason:
                self._finish = choice
            said = choice.delta or choice.message or _Said()
            if self._shows_thinking:
                self._write("thinking", said.reasoning or said.reasoning_content)
            self._write("text", said.content or said.refusal)
            for position, call in enumerate(said.tool_calls or ()):
                self._call(position if call.index is None else call.index, call)

    def message(self) -> _Json:
        content = []
        for block in self._blocks:
            kind, text = block.head["type"], "".join(block.pieces)
            if kind != "tool_use":
                content.append(block.head | {kind: text})
                continue
            given = _input_of(text.strip() or "{}")
            # An input must be an object. In this form the model can be shown its mistake.
            content.append(
                block.head | {"input": {"INVALID_JSON": text} if given is None else given}
            )
        return self._head() | self._ending() | {"content": content, "usage": self._tokens()}

    def events(self, last: bool = False) -> list[_Json]:
        """The events since the call before. Blocks go out one at a time, as clients expect."""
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
            if text := "".join(block.pieces[block.sent :]):
                delta = {"type": kind, key: text}
                events.append({"type": "content_block_delta", "index": index, "delta": delta})
            block.sent = len(block.pieces)
            if not (last or self._is_whole(block)):
                break
            events.append({"type": "content_block_stop", "index": index})
            self._closed += 1
        if last:
            events.append(
                {"type": "message_delta", "delta": self._ending(), "usage": self._tokens()}
            )
            events.append({"type": "message_stop"})
        return events

    def _is_whole(self, block: _Block) -> bool:
        if block is self._blocks[-1]:
            return False
        # Engines may write several calls by turns.
        return block.head["type"] != "tool_use" or _input_of("".join(block.pieces)) is not None

    def _write(self, kind: str, text: str | None) -> None:
        if not text:
            return
        if not self._blocks or self._blocks[-1].head["type"] != kind:
            signed = {"signature": ""} if kind == "thinking" else {}
            self._blocks.append(_Block({"type": kind, kind: ""} | signed))
        self._blocks[-1].pieces.append(text)

    def _call(self, index: int, call: _ToolCall) -> None:
        function, block = call.function or _Function(), self._calls.get(index)
        # Some engines give every call the same index, or none.
        if block is None or (function.name and call.id and call.id != block.head["id"]):
            call_id = call.id or f"toolu_{self._id.removeprefix('msg_')}_{len(self._blocks)}"
            head = {"type": "tool_use", "id": call_id, "name": function.name or "", "input": {}}
            block = self._calls[index] = _Block(head)
            self._blocks.append(block)
        if isinstance(function.arguments, dict):
            block.pieces.append(msgspec.json.encode(function.arguments).decode())
        elif function.arguments:
            block.pieces.append(function.arguments)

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

    def _ending(self) -> _Json:
        finish = self._finish
        stop = finish.stop_reason or finish.matched_stop
        reason = _STOP_REASONS.get(finish.finish_reason or "")
        # After a call that `tool_choice` forced, engines say "stop".
        if reason is None and self._calls:
            reason = "tool_use"
        if reason is None and stop in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": reason or "end_turn", "stop_sequence": None}

    def _tokens(self) -> _Json:
        usage = self._usage
        prompt = usage.prompt_tokens or 0
        cached = min((usage.prompt_tokens_details or _Details()).cached_tokens or 0, prompt)
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens or 0,
        }
