"""Judges an engine's stream as it arrives, and picks the events that the caller should get."""

import re
from typing import Any

import msgspec

from crossdock_backends.answers import (
    BROKEN_FINISHES,
    RESPONSE_ENDS,
    Answer,
    aborted,
    read_answer,
)
from crossdock_backends.failures import EngineFailure, read_error
from crossdock_backends.sse import EventSplitter, parse_event
from crossdock_backends.usage import Tokens, Usage, of_choices

_STRING = rb'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'
_is_string = re.compile(_STRING).fullmatch
_find_text = re.compile(rb'"(?:content|text|reasoning\w*|arguments)": ?"(%b)"' % _STRING).search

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


class StreamJudge:
    def __init__(self, wants_usage: bool, per_prompt: int = 1) -> None:
        """`per_prompt` is the request's `n`."""
        self._splitter = EventSplitter()
        self._wants_usage, self._per_prompt = wants_usage, per_prompt
        self._choices: dict[int | None, bool] = {}  # whether each has finished
        # Openings wait for the first output, so that they do not pass for a first token.
        self._held: list[bytes] | None = []
        # The bytes around the text of the last ordinary chunk.
        self._before = self._after = b""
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

    def feed(self, data: bytes) -> bytes:
        """Whole events to pass on, each with its blank line."""
        before, after = self._before, self._after
        # Most chunks differ from the last only in their text, so they have the same verdict.
        if (
            before
            and data.startswith(before)
            and data.endswith(after)
            and _is_string(data, len(before), len(data) - len(after))
        ):
            self.chunks += 1
            self.progress += 1
            return data
        chunks, self.kept_alive = self.chunks, False
        try:
            passed = self._judge(self._splitter.feed(data))
        except EngineFailure as failure:
            self.failure, self.done, passed = failure, True, b""
        if self.done or not self._splitter.between_events:
            self._before = b""
        elif passed == data and self.chunks == chunks + 1 and (text := _find_text(data)):
            self._before, self._after = data[: text.start(1)], data[text.end(1) :]
        return passed

    def end(self) -> bytes:
        return self._judge(self._splitter.end())

    def _judge(self, events: list[bytes]) -> bytes:
        passed = []
        try:
            for event in events:
                if not self.done and self._passes(event):
                    passed.append(event.strip(b"\n"))
        except EngineFailure as failure:
            self.failure, self.done = failure, True
        if self._held is not None and passed:
            if len(self._held) < _MOST_HELD and all(map(_only_opens, passed)):
                self._held += passed
                return b""
            passed, self._held = self._held + passed, None
        return b"\n\n".join(passed) + b"\n\n" if passed else b""

    def _passes(self, event: bytes) -> bool:
        name, data = parse_event(event)
        if name == b"error":
            raise read_error(data, None)
        if data == b"[DONE]":
            self.done = True
        if self.done or not data:
            self.kept_alive = not self.done and event.strip() != b""
            return False
        chunk = read_answer(data)
        if chunk.type == "ping":
            self.kept_alive = True
            return False
        self.progress += 1
        if usage := chunk.usage or (chunk.x_groq and chunk.x_groq.usage):
            # Beside one of several choices, it counts that choice alone.
            indexes = [choice.index or 0 for choice in chunk.choices or ()]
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
