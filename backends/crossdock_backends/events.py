"""An engine's answer as one normalised sequence of events, for the edges that translate it.

Usage is not an event. Edges take the router's final count, which is also the ledger's.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from crossdock_backends.sse import parse_event


class Logprob(Struct, gc=False):
    """A token's log-probability, which is None for the first token of an echoed prompt."""

    token: str
    logprob: float | None
    top_logprobs: list["Logprob"] | None = None
    bytes: list[int] | None = None


class Text(Struct, gc=False):
    """A piece of the answer. It may have log-probabilities and no text."""

    text: str
    logprobs: Sequence[Logprob] = ()


class Reasoning(Struct, gc=False):
    """A piece of the thinking that the engine reports apart from the answer."""

    text: str


class Refusal(Struct, gc=False):
    """A piece of the message with which the model declines to answer."""

    text: str


class ToolCall(Struct, gc=False):
    """A piece of a tool call. Calls begin in the order of `index`, and may continue by turns.

    Only a call's first piece has its name, and its id if the engine gave one.
    """

    index: int
    arguments: str = ""
    id: str = ""
    name: str = ""


class Finish(Struct, gc=False):
    """The finish reason, and the stop string that matched if the engine names it."""

    reason: str
    stop: str | None = None


Event = Text | Reasoning | Refusal | ToolCall | Finish


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _ToolCall(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Part(Struct, gc=False):
    type: str = "text"
    text: str = ""
    refusal: str = ""
    thinking: "str | list[_Part]" = ""  # Mistral


class _Message(Struct, gc=False):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Logprobs(Struct, gc=False):
    content: list[Logprob] | None = None
    # A completion has these parallel lists instead.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def entries(self) -> Sequence[Logprob]:
        if self.content or not self.tokens:
            return self.content or ()
        tops = self.top_logprobs or [None] * len(self.tokens)
        return [
            Logprob(token, logprob, [Logprob(*other) for other in (top or {}).items()])
            for token, logprob, top in zip(
                self.tokens, self.token_logprobs or (), tops, strict=True
            )
        ]


class _Choice(Struct, gc=False):
    delta: _Message | None = None
    message: _Message | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: Any = None  # vLLM: a stop string or a token id
    matched_stop: Any = None  # SGLang: the same


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    model: str | None = None


_decode = msgspec.json.Decoder(_Chunk, strict=False).decode
_NO_MESSAGE, _NO_FUNCTION = _Message(), _Function()


class ToolCallIndexes:
    """The numbers 0, 1, 2 of one choice's tool calls, whichever indexes the engine gives them.

    Some engines give no index, or 0 for every call. Others give every call the same id.
    """

    __slots__ = ("_count", "_last_name", "_numbers", "_without_id")

    def __init__(self) -> None:
        self._count, self._last_name = 0, ""
        # In a key, None stands for a field that a piece leaves out.
        self._numbers: dict[tuple[int | None, str | None], int] = {}
        self._without_id: dict[int | None, int] = {}

    def index_of(
        self,
        index: int | None,
        call_id: str | None,
        name: str | None = None,
        arguments: object = None,
        position: int = 0,
    ) -> int:
        """The number of a piece's call: the latest one that has the index and id that it gives.

        `position` is the piece's place in its chunk.
        """
        if name:
            # With neither an index nor an id, only its name or its position shows a new call.
            if index is None and not call_id and (position or self._last_name not in ("", name)):
                call_id = f"#{self._count}"
            self._last_name = name
        only_arguments = arguments and name is None  # An empty name is one that will follow.
        if not call_id or (only_arguments and (None, call_id) not in self._numbers):
            call_id = None  # some engines make up a new id for each piece of the arguments
        number = self._numbers.get((index, call_id))
        if number is None:
            number = self._without_id.pop(index, None)  # the id may follow the first piece
        if number is None:
            number, self._count = self._count, self._count + 1
            if call_id is None and index is not None:
                self._without_id[index] = number
        for known_index in (None, number if index is None else index):
            self._numbers[known_index, call_id] = self._numbers[known_index, None] = number
        return number


class EventReader:
    """A reader of the first choice of one chat or completion answer, whole or streamed.

    Its methods raise ValueError, or RecursionError, for JSON that has another shape.
    """

    __slots__ = ("_begun", "_calls", "_indexes", "model")

    def __init__(self) -> None:
        self.model: str | None = None
        """The model that the answer has named so far."""
        self._indexes = ToolCallIndexes()
        self._calls: list[ToolCall] = []  # the first piece of each call
        self._begun = 0  # how many of those pieces have been returned

    def read_whole(self, answer: bytes) -> list[Event]:
        """The events of an answer that was not streamed."""
        return self._read(answer, True)

    def read_stream(self, server_sent: bytes) -> Iterator[Event]:
        """The events in the next whole server-sent events, each of which ends in an empty line."""
        for event in server_sent[:-2].split(b"\n\n"):
            data = parse_event(event)[1]
            if data and data != b"[DONE]":
                yield from self._read(data, False)

    def _read(self, data: bytes, whole: bool) -> list[Event]:
        chunk = _decode(data)
        self.model = self.model or chunk.model
        events: list[Event] = []
        if not chunk.choices:
            return events
        choice = chunk.choices[0]
        # Some APIs send both fields, in chunks and in whole answers alike.
        message = (whole and choice.message) or choice.delta or choice.message or _NO_MESSAGE
        if reasoning := message.reasoning or message.reasoning_content:
            events.append(Reasoning(reasoning))
        text = message.content or choice.text or ""
        if isinstance(text, list):
            events += [event for event in map(_event_of, text) if event.text]
            text = ""
        logprobs = choice.logprobs.entries() if choice.logprobs else ()
        if text or logprobs:
            events.append(Text(text, logprobs))
        if message.refusal:
            events.append(Refusal(message.refusal))
        if message.tool_calls:
            for position, piece in enumerate(message.tool_calls):
                function, index = piece.function or _NO_FUNCTION, position
                if not whole:
                    index = self._indexes.index_of(
                        piece.index, piece.id, function.name, function.arguments, position
                    )
                events += self._add_to_call(index, piece.id, function)
        if reason := choice.finish_reason:
            events += self._calls[self._begun :]
            self._begun = len(self._calls)
            stop = choice.stop_reason or choice.matched_stop
            events.append(Finish(reason, stop if isinstance(stop, str) else None))
        return events

    def _add_to_call(
        self, index: int, call_id: str | None, function: _Function
    ) -> Iterator[ToolCall]:
        """Holds a call back until it has a name, which APIs announce once, at its start."""
        calls = self._calls
        arguments = "" if function.arguments is None else function.arguments
        if not isinstance(arguments, str):
            arguments = msgspec.json.encode(arguments).decode()
        if index < self._begun:
            if arguments:
                yield ToolCall(index, arguments)
            return
        if index == len(calls):
            calls.append(ToolCall(index))
        call = calls[index]
        call.id, call.name = call.id or call_id or "", call.name or function.name or ""
        call.arguments += arguments
        for call in calls[self._begun :]:
            if not (call.name and (call.id or call.arguments)):
                break
            self._begun += 1
            yield call


def _event_of(part: _Part) -> Text | Reasoning | Refusal:
    if part.type in ("text", "output_text"):
        return Text(part.text)
    if part.type == "refusal":
        return Refusal(part.refusal)
    if part.type != "thinking":  # To skip the part would change the answer without saying so.
        raise ValueError(f"Its content has a part of the type {part.type[:40]!r}.")
    thinking = part.thinking
    return Reasoning(thinking if isinstance(thinking, str) else "".join(p.text for p in thinking))
