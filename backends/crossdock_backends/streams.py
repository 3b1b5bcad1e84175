"""Judges an engine's stream as it arrives, and picks the events that the caller should get."""

import re
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from crossdock_backends.answers import (
    BROKEN_FINISHES,
    RESPONSE_ENDS,
    Answer,
    aborted,
    read_answer,
    split_prompt_ids,
    with_model,
)
from crossdock_backends.failures import EngineFailure, read_error
from crossdock_backends.sse import EventSplitter, parse_event
from crossdock_backends.usage import Tokens, Usage, of_choices

_STRING = rb'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'
# Each gives the text, what stands between it and the ids, and the ids with their opening bracket.
_is_text = re.compile(rb"(?=.)(%b)()()" % _STRING).fullmatch
_is_text_and_id = re.compile(rb'(?!")(%b)("[^\[]*+)(\[[0-9]++)' % _STRING).fullmatch
_is_text_and_ids = re.compile(rb'(?!")(%b)("[^\[]*+)(\[[0-9, ]++)' % _STRING).fullmatch
_find_ids = re.compile(rb'"token_ids": ?(\[[0-9, ]+)\]').search
_find_text = re.compile(
    rb'"(?:content|text|reasoning\w*|arguments)": ?"(?!")(%b)"' % _STRING
).search

_OPENINGS = ("response.created", "response.queued", "response.in_progress")
_MOST_HELD = 256


class _OpeningChoice(msgspec.Struct, gc=False):
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _Opening(msgspec.Struct, gc=False):
    choices: list[_OpeningChoice] | None = None
    type: Any = None


_decode_opening = msgspec.json.Decoder(_Opening).decode


def _only_opens(event: bytes) -> bool:
    """Some engines send a role, or `response.created`, before they have read the prompt."""
    try:
        opening = _decode_opening(parse_event(event)[1])
    except (ValueError, RecursionError):
        return False
    for choice in opening.choices or ():
        if choice.finish_reason or choice.delta is None:
            return False
        if any(value for name, value in choice.delta.items() if name != "role"):
            return False
    return opening.choices is not None or opening.type in _OPENINGS


class QuickChunks(msgspec.Struct, gc=False):
    """What the chunks that took the shortcut had, as it stood in their JSON."""

    may_merge: bool
    """Whether a chunk of several tokens may take it."""
    text: bytearray = bytearray()
    ids: bytearray = bytearray()
    """Each chunk's start with a bracket, which stands alone if it had none."""


class ChunkEditor(Protocol):
    """Sees each event that passes, and says what the caller gets in its place."""

    quick: QuickChunks
    quick_field: str | None
    ended: bool

    def add(self, event: bytes, data: bytes) -> bytes: ...
    def usage_event(self) -> bytes: ...


_Shape = tuple[
    bytes,  # of the last ordinary chunk: what stood before its text
    bytes,  # and after its text and ids
    Callable[[bytes, int, int], re.Match[bytes] | None],  # what reads the rest
    bytes,  # what stood between its text and ids
    tuple[bytes, bytes] | None,  # what the caller got around its text
    QuickChunks | None,
]
"""A plain tuple, which is the fastest to unpack."""


class StreamJudge:
    def __init__(
        self,
        wants_usage: bool,
        per_prompt: int = 1,
        editor: ChunkEditor | None = None,
        model: str | None = None,
    ) -> None:
        """`per_prompt` is the request's `n`. `model` replaces the name that the engine gives."""
        self._splitter = EventSplitter()
        self._wants_usage, self._per_prompt = wants_usage, per_prompt
        self._editor, self._model = editor, model
        self._choices: dict[int | None, bool] = {}  # whether each has finished
        # Openings wait for the first output, so that they do not pass for a first token.
        self._held: list[bytes] | None = []
        self._shape: _Shape | None = None
        self.chunks = 0
        self.done = False
        self.progress = 0
        """Counts the events that show work. A keep-alive shows none."""
        self.kept_alive = False
        """Whether the last bytes ended a keep-alive."""
        self._usage: dict[int | None, Tokens] = {}  # by choice, and with None of the whole answer
        self.failure: EngineFailure | None = None

    @property
    def complete(self) -> bool:
        return bool(self._choices) and all(self._choices.values())

    @property
    def usage(self) -> Tokens | None:
        whole = self._usage.get(None)
        if each := [tokens for index, tokens in self._usage.items() if index is not None]:
            total = of_choices(each, self._per_prompt)
            return total.at_least(whole) if whole else total
        return whole

    def shortcut(self, data: bytes) -> bytes | None:
        """Most chunks differ from the last only in their text, so they have the same verdict."""
        if self._shape is None:
            return None
        before, after, has_text, between, passed_as, kept = self._shape
        if not (data.startswith(before) and data.endswith(after)):
            return None
        if not (found := has_text(data, len(before), len(data) - len(after))):
            return None
        if kept is None:
            self.chunks += 1
            return data if passed_as is None else found[1].join(passed_as)
        text, middle, ids = found.groups()
        if middle != between:
            return None
        self.chunks += 1
        kept.text += text
        kept.ids += ids or b"["
        return text.join(passed_as) if passed_as else b""

    def feed(self, data: bytes) -> bytes:
        """Whole events to pass on, each with its blank line."""
        self.kept_alive = False
        try:
            events = self._splitter.feed(data)
        except EngineFailure as failure:
            self.failure, self.done = failure, True
            return b""
        passed = self._judge(events)
        if self.done or not self._splitter.between_events:
            self._shape = None
        return passed

    def end(self) -> bytes:
        return self._judge(self._splitter.end())

    def _judge(self, events: list[bytes]) -> bytes:
        passed = []
        try:
            for event in events:
                if self.done:
                    break
                if self._shape and (quick := self.shortcut(event + b"\n\n")) is not None:
                    self.progress += 1
                    passed.append(quick)
                    continue
                chunks, self._shape = self.chunks, None
                out = self._edited(event.strip(b"\n"))
                passed.append(out and out + b"\n\n")
                if self._held is not None and out:
                    if len(self._held) < _MOST_HELD and _only_opens(out):
                        self._held.append(passed.pop())
                        continue
                    passed[-1:-1], self._held = self._held, None
                if self.chunks > chunks:
                    self._learn_shape(event + b"\n\n", passed[-1])
        except EngineFailure as failure:
            self.failure, self.done = failure, True
        return b"".join(passed)

    def _edited(self, event: bytes) -> bytes:
        name, data = parse_event(event)
        if self._model and (renamed := with_model(data, self._model)) is not data:
            data = renamed.replace(b"\n", b" ")
            event = b"event: %b\ndata: %b" % (name, data) if name else b"data: " + data
        editor = self._editor
        judged = split_prompt_ids(data)[0] if editor and not self.chunks else data
        passes = self._passes(name, judged)
        if not data:
            self.kept_alive = bool(event)
        if passes is None or editor is None:
            return event if passes else b""
        out = editor.add(event, data)
        if editor.ended:
            self._choices[0] = self.done = True
            return out + b"\n\n" + editor.usage_event() if out and self._wants_usage else out
        return out if passes else b""

    def _learn_shape(self, event: bytes, passed: bytes) -> None:
        editor = self._editor
        if (editor and not editor.quick_field) or not (text := _find_text(event)):
            return
        start, end = text.span(1)
        has_text, between, passed_as = _is_text, b"", None
        if editor and (ids := _find_ids(event, end)):
            has_text = _is_text_and_ids if editor.quick.may_merge else _is_text_and_id
            between, end = event[end : ids.start(1)], ids.end(1)
        if passed and (editor or self._model):
            if not (text := _find_text(passed)):
                return
            passed_as = passed[: text.start(1)], passed[text.end(1) :]
        kept = editor.quick if editor else None
        self._shape = event[:start], event[end:], has_text, between, passed_as, kept

    def _passes(self, name: bytes, data: bytes) -> bool | None:
        """Whether the caller gets the event. None if it is no part of the answer."""
        if name == b"error":
            raise read_error(data, None)
        if data == b"[DONE]":
            self.done = True
        if self.done or not data:
            return None
        chunk = read_answer(data)
        if chunk.type == "ping":
            self.kept_alive = True
            return None
        self.progress += 1
        if usage := chunk.usage or (chunk.x_groq and chunk.x_groq.usage):
            # Beside one of several choices, it counts that choice alone.
            indexes = [choice.index or 0 for choice in chunk.choices or ()]
            if not indexes:  # llama.cpp follows each choice's end with that choice's usage
                ended = [index or 0 for index, over in self._choices.items() if over]
                indexes = [index for index in ended if index not in self._usage]
            self._count(indexes[0] if len(indexes) == 1 else None, usage)
            if not chunk.choices:
                return self._wants_usage
        if chunk.choices:
            self.chunks += 1
            for choice in chunk.choices:
                if choice.usage is not None:
                    self._count(choice.index or 0, choice.usage)
                if not (reason := choice.finish_reason):
                    self._choices.setdefault(choice.index, False)
                elif reason in BROKEN_FINISHES:
                    raise aborted(reason)
                else:
                    self._choices[choice.index] = True
        elif isinstance(chunk.type, str):
            self._see_response_event(chunk, data)
        return True

    def _count(self, choice: int | None, usage: Usage) -> None:
        tokens, before = usage.tokens(), self._usage.get(choice)
        self._usage[choice] = tokens.at_least(before) if before else tokens

    def _see_response_event(self, event: Answer, data: bytes) -> None:
        kind = event.type.removeprefix("response.")
        if kind in ("error", "failed"):
            raise read_error(data, None)
        if kind in RESPONSE_ENDS:
            response = event.response
            if response and response.usage:
                self._count(None, response.usage)
            if response and response.status in ("cancelled", "failed"):  # vLLM, when it aborts
                raise aborted(response.status)
            self._choices[0] = self.done = True
        elif kind.endswith(".delta"):
            self.chunks += 1
