"""Judges an engine's answer. Success means a finish reason and no error."""

from typing import Any

import msgspec

from crossdock_backends.failures import EngineFailure, read_error
from crossdock_backends.sse import EventSplitter, parse_event

_BROKEN_FINISHES = ("abort", "error")
_RESPONSE_ENDS = ("completed", "incomplete")


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None

    @property
    def tokens(self) -> tuple[int, int]:
        return (
            self.prompt_tokens or self.input_tokens or 0,
            self.completion_tokens or self.output_tokens or 0,
        )


class _Choice(msgspec.Struct, gc=False):
    index: int | None = 0
    finish_reason: str | None = None


class _Response(msgspec.Struct, gc=False):
    usage: Usage | None = None


class _Answer(msgspec.Struct, gc=False):
    """The few fields that decide, in a whole answer or in one event. The rest is skipped."""

    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: Any = None
    status: Any = None
    type: Any = None
    response: _Response | None = None
    data: msgspec.Raw = msgspec.Raw()


_decode = msgspec.json.Decoder(_Answer).decode


def _read(data: bytes) -> _Answer:
    try:
        answer = _decode(data)
    except (ValueError, RecursionError) as error:
        raise EngineFailure(f"The engine's answer is not OpenAI-shaped JSON: {error}") from None
    if answer.error or answer.object == "error":
        raise read_error(data, None)
    return answer


def _aborted(reason: str) -> EngineFailure:
    return EngineFailure(f"The engine gave up on the request (finish reason {reason!r}).")


def judge_answer(body: bytes, route: str) -> Usage | None:
    """Raises unless `body` is a complete answer."""
    answer = _read(body)
    if route == "embeddings":
        complete = bytes(answer.data).startswith(b"[")
    elif route == "responses":
        complete = answer.status in _RESPONSE_ENDS
    else:
        complete = bool(answer.choices)
        for choice in answer.choices or ():
            if choice.finish_reason in _BROKEN_FINISHES:
                raise _aborted(choice.finish_reason)
            complete = complete and bool(choice.finish_reason)
    if not complete:
        raise EngineFailure("The engine's answer is incomplete: it has no finish reason.")
    return answer.usage


class StreamJudge:
    """Picks the events that the caller should get, and keeps the stream's verdict."""

    __slots__ = ("_choices", "_splitter", "_wants_usage", "chunks", "done", "failure", "usage")

    def __init__(self, wants_usage: bool) -> None:
        self._splitter = EventSplitter()
        self._wants_usage = wants_usage
        self._choices: dict[int | None, bool] = {}  # whether each has finished
        self.chunks = 0
        self.done = False
        self.usage: Usage | None = None
        self.failure: EngineFailure | None = None

    @property
    def complete(self) -> bool:
        return bool(self._choices) and all(self._choices.values())

    def feed(self, data: bytes | None) -> list[bytes]:
        """The events to pass on. None marks the end of the stream."""
        passed = []
        try:
            for event in self._splitter.end() if data is None else self._splitter.feed(data):
                if not self.done and self._passes(event):
                    passed.append(event.strip(b"\n"))
        except EngineFailure as failure:
            self.failure, self.done = failure, True
        return passed

    def _passes(self, event: bytes) -> bool:
        if event.startswith(b"data: {") and b"\n" not in event:
            data = event[6:]
        else:
            name, data = parse_event(event)
            if name == b"error":
                raise read_error(data, None)
            if data == b"[DONE]":
                self.done = True
            if self.done or not data:
                return False
        chunk = _read(data)
        if chunk.usage is not None:
            self.usage = chunk.usage
            if not chunk.choices:
                return self._wants_usage
        if chunk.choices:
            self.chunks += 1
            for choice in chunk.choices:
                if not (reason := choice.finish_reason):
                    self._choices.setdefault(choice.index, False)
                elif reason in _BROKEN_FINISHES:
                    raise _aborted(reason)
                else:
                    self._choices[choice.index] = True
        elif isinstance(chunk.type, str):
            self._see_response_event(chunk, data)
        return True

    def _see_response_event(self, event: _Answer, data: bytes) -> None:
        kind = event.type.removeprefix("response.")
        if kind in ("error", "failed"):
            raise read_error(data, None)
        if kind in _RESPONSE_ENDS:
            self._choices[0] = self.done = True
            self.usage = event.response.usage if event.response else None
        elif kind.endswith(".delta"):
            self.chunks += 1
