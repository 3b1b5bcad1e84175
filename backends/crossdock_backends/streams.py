"""Checks an engine's stream as it arrives, and picks the events that the caller should get."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec

from crossdock_backends.answers import (
    BROKEN_FINISHES,
    RESPONSE_ENDS,
    Answer,
    aborted,
    read_answer,
    split_prompt_ids,
    weight_versions,
    with_model,
    with_usage,
    without_weight_versions,
)
from crossdock_backends.events import ToolCallIndexes
from crossdock_backends.failures import EngineFailure, read_error
from crossdock_backends.sse import EventSplitter, parse_event
from crossdock_backends.usage import Tokens, Usage, of_choices

_STRING = rb'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'
_match_text = re.compile(rb"(%b)" % _STRING).fullmatch
_find_text = re.compile(
    rb'"(?:content|text|reasoning\w*|arguments)": ?"(?!")(%b)"' % _STRING
).search
_OUTPUT = re.compile(rb'"(?:content|text|reasoning\w*|arguments|refusal)": ?("%b")' % _STRING)
_RESPONSE_OUTPUT = re.compile(rb'"delta": ?("%b")' % _STRING)
_TOKEN_IDS = re.compile(rb'(?<="token_ids":) ?\[[0-9, ]*+\]')
_find_reasoning = re.compile(rb'"reasoning(?:_content)?": ?"(?!")').search

_OPENINGS = ("response.created", "response.queued", "response.in_progress")
_MAX_HELD = 256
CHUNK_IDENTITY = ("id", "object", "created", "model")
"""The fields that are the same in every chunk of a stream."""


class _OpeningChoice(msgspec.Struct, gc=False):
    delta: dict[str, Any] | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Opening(msgspec.Struct, gc=False):
    choices: list[_OpeningChoice] | None = None
    type: Any = None


_decode_opening = msgspec.json.Decoder(_Opening).decode


def _only_opens(data: bytes) -> bool:
    """Whether an event has no output, like the role that some engines send before prefill."""
    try:
        opening = _decode_opening(data)
    except (ValueError, RecursionError):
        return False
    for choice in opening.choices or ():
        if choice.finish_reason or choice.text or (choice.delta is None and choice.text is None):
            return False
        if any(value for name, value in (choice.delta or {}).items() if name != "role"):
            return False
    return opening.choices is not None or opening.type in _OPENINGS


_Match = Callable[[bytes, int, int], re.Match[bytes] | None]
_Shape = tuple[bytes, bytes, _Match, tuple[bytes, bytes] | None]
"""What stood before and after the last chunk's text and ids, what matches those, and what the
caller got around the text if that differed. A plain tuple is the fastest to unpack."""


@lru_cache(maxsize=64)
def _text_and_ids(between: bytes) -> _Match:
    return re.compile(
        rb"(%b)%b ?\[[0-9]++(?:, ?[0-9]++)*+\]" % (_STRING, re.escape(between))
    ).fullmatch


def output_strings(events: bytes) -> list[bytes]:
    """Returns the JSON strings that hold the output in these events, with their quotes."""
    # A Responses stream repeats the text of its deltas in other events.
    return _RESPONSE_OUTPUT.findall(events) or _OUTPUT.findall(events)


class StreamJudge:
    """Checks one stream from an engine. It forwards most chunks unparsed."""

    def __init__(
        self,
        wants_usage: bool,
        *,
        per_prompt: int = 1,
        model: str | None = None,
        hides_ids: bool = False,
        on_chunk: Callable[[bytes], None] | None = None,
    ) -> None:
        """`per_prompt` is the request's `n`, and `model` replaces the name that the engine gives.

        `hides_ids` takes out token ids that the caller did not ask for. `on_chunk` gets each event
        of the answer as the engine sent it, but without the prompt's ids.
        """
        self._splitter = EventSplitter()
        self._wants_usage, self._per_prompt, self._model = wants_usage, per_prompt, model
        self._hides_ids, self._on_chunk = hides_ids, on_chunk
        self._choices: dict[int | None, bool] = {}  # whether each has finished
        self._usage: dict[int | None, Tokens] = {}  # by choice, and with None of the whole answer
        self._calls: dict[int, ToolCallIndexes] = {}
        # Openings wait for the first output, so that they do not count as the first token.
        self._held: list[bytes] | None = []
        self._has_sent_usage = False
        self._shape: _Shape | None = None
        self._last_chunk = b"{}"
        self.prompt_ids: memoryview | None = None
        """The prompt's token ids, as the JSON text between the list's brackets."""
        self.versions: list[str] = []
        """The weight versions that the engine has named."""
        self.hides_versions = False
        self.has_reasoning = False
        """Whether the answer opens with reasoning."""
        self.chunks = 0
        """The number of chunks with output. It estimates the tokens if no usage comes."""
        self.done = False
        self.progress = 0
        """The number of parsed events, not counting keep-alives."""
        self.kept_alive = False
        """Whether the last bytes ended a keep-alive."""
        self.failure: EngineFailure | None = None

    @property
    def has_output(self) -> bool:
        return self._held is None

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
        """The bytes to forward, if `data` differs from the last chunk only in its text and ids."""
        if self._shape is None:
            return None
        before, after, match, passed_as = self._shape
        if not (data.startswith(before) and data.endswith(after)):
            return None
        if not (found := match(data, len(before), len(data) - len(after))):
            return None
        self.chunks += 1
        if self._on_chunk is not None:
            self._on_chunk(data)
        return data if passed_as is None else found[1].join(passed_as)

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

    def closing_usage(self, tokens: Tokens) -> bytes:
        """A usage chunk, if the caller wants one and has had none from the engine."""
        if self._has_sent_usage or not self._wants_usage:
            return b""
        fields = msgspec.json.decode(self._last_chunk, type=dict[str, msgspec.Raw])
        chunk = {name: fields[name] for name in CHUNK_IDENTITY if name in fields}
        closing = chunk | {"choices": [], "usage": tokens.as_usage()}
        return b"data: %b\n\n" % msgspec.json.encode(closing)

    def _judge(self, events: list[bytes]) -> bytes:
        passed = []
        try:
            for event in events:
                if self.done:
                    break
                if self._shape and (quick := self.shortcut(event + b"\n\n")) is not None:
                    self.progress += 1
                    passed.append(quick)
                elif out := self._read(event.strip(b"\n")):
                    passed.append(out)
        except EngineFailure as failure:
            self.failure, self.done = failure, True
        return b"".join(passed)

    def _read(self, event: bytes) -> bytes:
        """Parses one event, and returns what the caller gets for it."""
        self._shape = None
        name, given = parse_event(event)
        if name == b"error":
            raise read_error(given, None)
        self.done = given == b"[DONE]"
        if self.done or not given:
            self.kept_alive = bool(event) and not given
            return b""
        data, prompt_ids = split_prompt_ids(given)
        self.prompt_ids = self.prompt_ids or prompt_ids
        chunk = read_answer(data)
        if chunk.type == "ping":
            self.kept_alive = True
            return b""
        self.progress += 1
        is_wanted = self._note(chunk, data)
        if self._on_chunk is not None:
            self._on_chunk(b"data: %b\n\n" % data.replace(b"\n", b" "))
        if not is_wanted:
            return b""
        ours = self._for_caller(chunk, _TOKEN_IDS.sub(b"null", data) if self._hides_ids else given)
        out = event + b"\n\n"
        if b'"weight_versions"' in data:
            self.versions += weight_versions(data)
            ours = without_weight_versions(ours) if self.hides_versions else ours
        if ours != given:
            line = b"data: %b\n\n" % ours.replace(b"\n", b" ")
            out = b"event: %b\n%b" % (name, line) if name else line
        if self._held is not None:
            if len(self._held) < _MAX_HELD and _only_opens(ours):
                self._held.append(out)
                self.chunks -= bool(chunk.choices) and not _TOKEN_IDS.search(data)
                return b""
            self.has_reasoning = bool(_find_reasoning(data))
        if chunk.choices and not (prompt_ids or chunk.usage or chunk.choices[0].finish_reason):
            self._learn_shape(event + b"\n\n", out)
        held, self._held = self._held, None
        return b"".join([*held, out]) if held else out

    def _learn_shape(self, event: bytes, out: bytes) -> None:
        if not (text := _find_text(event)):
            return
        match: _Match = _match_text
        (start, end), passed_as = text.span(1), None
        if ids := _TOKEN_IDS.search(event, end):
            if b"{" in (between := event[end : ids.start()]):
                return  # log-probabilities, which differ in every chunk
            match, end = _text_and_ids(between), ids.end()
        if out != event:
            if (ids and not self._hides_ids) or not (text := _find_text(out)):
                return
            passed_as = out[: text.start(1)], out[text.end(1) :]
        self._shape = event[:start], event[end:], match, passed_as

    def _for_caller(self, chunk: Answer, data: bytes) -> bytes:
        """Puts the counts and the tool calls' indexes in OpenAI's form, and renames the model."""
        if chunk.usage and chunk.choices is not None:
            tokens = chunk.usage.tokens()
            self._has_sent_usage |= tokens is not None
            if tokens is None or not chunk.usage.is_standard(tokens):
                data = with_usage(data, tokens)
        if b'"tool_calls"' in data and chunk.choices:
            data = self._with_call_indexes(data)
        if self._model:
            data = with_model(data, self._model)
        if chunk.choices:
            self._last_chunk = data
        return data

    def _with_call_indexes(self, data: bytes) -> bytes:
        """SDKs join a call's pieces by index, which some engines leave out or never raise."""
        chunk, changed = msgspec.json.decode(data), False
        try:
            for choice in chunk["choices"]:
                indexes = self._calls.setdefault(choice.get("index") or 0, ToolCallIndexes())
                calls = (choice.get("delta") or {}).get("tool_calls") or ()
                for position, call in enumerate(calls):
                    function = call.get("function") or {}
                    name, arguments = function.get("name"), function.get("arguments")
                    index = indexes.index_of(
                        call.get("index"), call.get("id"), name, arguments, position
                    )
                    changed, call["index"] = changed or index != call.get("index"), index
        except (AttributeError, TypeError):
            return data  # The caller may understand a shape that we do not.
        return msgspec.json.encode(chunk) if changed else data

    def _note(self, chunk: Answer, data: bytes) -> bool:
        """Notes a chunk's counts and finish reasons. Returns whether the caller gets the chunk."""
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
        if tokens is not None:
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
            self._choices[0] = self.done = self._has_sent_usage = True
        elif kind.endswith(".delta"):
            self.chunks += 1
