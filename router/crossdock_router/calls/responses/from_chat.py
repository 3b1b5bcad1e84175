"""A chat answer as a response, whole or event by event."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property

from crossdock_backends.events import (
    Event,
    EventReader,
    Logprob,
    Reasoning,
    Refusal,
    Text,
    ToolCall,
)
from crossdock_backends.usage import Tokens
from crossdock_router.calls.responses.fields import Json
from crossdock_router.calls.responses.tools import Tool, Toolbox
from crossdock_router.errors import reading_an_answer
from crossdock_router.store import clock

_ECHOED = ("instructions", "metadata", "max_output_tokens", "temperature", "top_p", "text", "user")
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
# By the type of a part: its item's type, and the field that holds its text.
_PARTS = {
    "reasoning_text": ("reasoning", "text"),
    "output_text": ("message", "text"),
    "refusal": ("message", "refusal"),
}


@reading_an_answer()
def from_chat(request: Json, answer: bytes, tokens: Tokens) -> Json:
    """The response for a whole chat answer. `tokens` is the router's final count."""
    builder = ResponseBuilder(request)
    builder.feed(answer, whole=True)
    builder.end(tokens)
    return builder.response


class ResponseBuilder:
    """A response, and the events of its stream, as they grow from a chat answer.

    Events refer to no object that changes later, so they may be encoded at any time.
    """

    def __init__(self, request: Json) -> None:
        self.response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(clock.now()),
            "model": request.get("model") or "",
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
            "tool_choice": request.get("tool_choice") or "auto",
            "tools": request.get("tools") or [],
            "reasoning": request.get("reasoning"),
            "usage": None,
        } | {name: request.get(name) for name in _ECHOED}
        self._request, self._reader = request, EventReader()
        self._items: list[Json] = []
        self._texts: dict[int, list[str]] = {}  # of the items that are open, by their place
        self._part: tuple[str, int] | None = None
        self._logprobs: list[Json] = []
        self._calls: dict[int, tuple[int, Tool]] = {}
        self._finish = ""
        self._sequence = 0

    @cached_property
    def toolbox(self) -> Toolbox:
        """Read it only for a request that has a chat form."""
        return Toolbox(self._request)

    def feed(self, data: bytes, whole: bool = False) -> list[Json]:
        """The events for the next server-sent events of a chat stream, or for a `whole` answer."""
        read = self._reader.read_whole if whole else self._reader.read_stream
        return self._numbered(self._feed(list(read(data))))

    def end(self, tokens: Tokens) -> list[Json]:
        self.response["usage"] = _usage(tokens)
        return self._numbered(self._end())

    def _numbered(self, events: Iterator[tuple[str, Json]]) -> list[Json]:
        numbered = [
            {"type": f"response.{kind}", "sequence_number": number, **fields}
            for number, (kind, fields) in enumerate(events, self._sequence)
        ]
        self._sequence += len(numbered)
        return numbered

    def _feed(self, events: Iterable[Event]) -> Iterator[tuple[str, Json]]:
        if not self._sequence:
            self.response["model"] = self._reader.model or self.response["model"]
            yield "created", {"response": dict(self.response)}
            yield "in_progress", {"response": dict(self.response)}
        for event in events:
            if isinstance(event, Text):
                # Tokens with no text of their own count only inside the text, not in reasoning.
                if event.text or (self._part and self._part[0] == "output_text"):
                    scores = [_score(logprob) for logprob in event.logprobs]
                    yield from self._write("output_text", event.text, {"logprobs": scores})
                    self._logprobs += scores
            elif isinstance(event, Reasoning):
                yield from self._write("reasoning_text", event.text, {})
            elif isinstance(event, Refusal):
                yield from self._write("refusal", event.text, {})
            elif isinstance(event, ToolCall):
                yield from self._call(event)
            else:
                self._finish = event.reason

    def _write(self, kind: str, text: str, extra: Json) -> Iterator[tuple[str, Json]]:
        if self._part is None or self._part[0] != kind:
            yield from self._close_part("completed")
            own: Json = {"summary": []} if kind == "reasoning_text" else {"role": "assistant"}
            self._part = kind, len(self._items)
            yield self._open({"type": _PARTS[kind][0], "content": [], **own})
            yield "content_part.added", self._in_part() | {"part": self._content(kind, "")}
        self._texts[self._part[1]].append(text)
        yield f"{kind}.delta", self._in_part() | {"delta": text, **extra}

    def _call(self, call: ToolCall) -> Iterator[tuple[str, Json]]:
        """Calls stay open to the end, because an engine may write several by turns."""
        if call.index not in self._calls:
            yield from self._close_part("completed")
            tool = self.toolbox.called(call.name)
            self._calls[call.index] = len(self._items), tool
            named = tool.call_item() | {"call_id": call.id or _new_id("call")}
            yield self._open(named | tool.call_input(""))
        place, tool = self._calls[call.index]
        self._texts[place].append(call.arguments)
        if call.arguments and tool.kind == "function":
            yield "function_call_arguments.delta", self._at(place) | {"delta": call.arguments}

    def _end(self) -> Iterator[tuple[str, Json]]:
        reason = _INCOMPLETE.get(self._finish)
        status = "incomplete" if reason else "completed"
        if not self._items:
            yield from self._write("output_text", "", {"logprobs": []})
        for place, tool in self._calls.values():
            written = tool.call_input("".join(self._texts.pop(place)))
            if tool.kind == "function":
                yield (
                    "function_call_arguments.done",
                    self._at(place) | written | {"name": tool.name},
                )
            elif tool.kind == "custom":  # its text is known only once the arguments are whole
                yield "custom_tool_call_input.delta", self._at(place) | {"delta": written["input"]}
                yield "custom_tool_call_input.done", self._at(place) | written
            yield self._close(place, written | {"status": status})
        yield from self._close_part(status)
        details = {"reason": reason} if reason else None
        self.response |= {"status": status, "incomplete_details": details, "output": self._items}
        yield status, {"response": self.response}

    def _open(self, item: Json) -> tuple[str, Json]:
        prefix = _ID_PREFIXES[item["type"]]
        place, item = len(self._items), {"id": _new_id(prefix), "status": "in_progress", **item}
        self._items.append(item)
        self._texts[place] = []
        return "output_item.added", {"output_index": place, "item": item}

    def _close(self, place: int, fields: Json) -> tuple[str, Json]:
        self._items[place] = self._items[place] | fields
        return "output_item.done", {"output_index": place, "item": self._items[place]}

    def _close_part(self, status: str) -> Iterator[tuple[str, Json]]:
        if self._part:
            kind, place = self._part
            part = self._content(kind, "".join(self._texts.pop(place)))
            written = {k: v for k, v in part.items() if k not in ("type", "annotations")}
            yield f"{kind}.done", self._in_part() | written
            yield "content_part.done", self._in_part() | {"part": part}
            yield self._close(place, {"content": [part], "status": status})
            self._part, self._logprobs = None, []

    def _content(self, kind: str, text: str) -> Json:
        notes = {"annotations": [], "logprobs": list(self._logprobs)}
        return {"type": kind, _PARTS[kind][1]: text} | (notes if kind == "output_text" else {})

    def _at(self, place: int) -> Json:
        return {"item_id": self._items[place]["id"], "output_index": place}

    def _in_part(self) -> Json:
        assert self._part is not None
        return self._at(self._part[1]) | {"content_index": 0}


def _score(score: Logprob) -> Json:
    def entry(one: Logprob) -> Json:
        encoded = one.bytes or list(one.token.encode())
        return {"token": one.token, "logprob": one.logprob, "bytes": encoded}

    return entry(score) | {"top_logprobs": [*map(entry, score.top_logprobs or ())]}


def _usage(tokens: Tokens) -> Json:
    return {
        "input_tokens": tokens.prompt,
        "input_tokens_details": {"cached_tokens": tokens.cached, "cache_write_tokens": 0},
        "output_tokens": tokens.completion,
        "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
        "total_tokens": tokens.prompt + tokens.completion,
    }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"
