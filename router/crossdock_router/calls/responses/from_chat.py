"""A chat answer as a response, whole or event by event."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from crossdock_router.errors import RouterError

Json = dict[str, Any]

_ECHOED = ("instructions", "metadata", "max_output_tokens", "temperature", "top_p", "text", "user")
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# By the type of a part: its item's type, and the field that holds its text.
_PARTS = {
    "reasoning_text": ("reasoning", "text"),
    "output_text": ("message", "text"),
    "refusal": ("message", "refusal"),
}


@contextmanager
def reading_an_answer() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        message = f"The engine's answer has a shape that cannot be read: {error!r}"
        raise RouterError("engine_failed", message) from None


@reading_an_answer()
def from_chat(request: Json, data: bytes) -> Json:
    builder, answer = ResponseBuilder(request), msgspec.json.decode(data)
    choice = answer["choices"][0]
    delta = dict(choice.get("message") or {})
    delta["tool_calls"] = [c | {"index": n} for n, c in enumerate(delta.get("tool_calls") or ())]
    builder.feed(answer | {"choices": [choice | {"delta": delta}]})
    builder.end()
    return builder.response


class ResponseBuilder:
    """Events refer to no object that changes later, so they may be encoded at any time."""

    def __init__(self, request: Json) -> None:
        self.response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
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
        self._items: list[Json] = []
        self._texts: dict[int, list[str]] = {}  # of the items that are open, by their place
        self._part: tuple[str, int] | None = None
        self._logprobs: list[Json] = []
        self._calls: dict[int, int] = {}
        self._finish: str | None = None
        self._sequence = 0

    def feed(self, chunk: Json) -> list[Json]:
        return self._numbered(self._feed(chunk))

    def end(self) -> list[Json]:
        return self._numbered(self._end())

    def _numbered(self, events: Iterator[tuple[str, Json]]) -> list[Json]:
        numbered = [
            {"type": f"response.{kind}", "sequence_number": number, **fields}
            for number, (kind, fields) in enumerate(events, self._sequence)
        ]
        self._sequence += len(numbered)
        return numbered

    def _feed(self, chunk: Json) -> Iterator[tuple[str, Json]]:
        if not self._sequence:
            self.response["model"] = chunk.get("model") or self.response["model"]
            yield "created", {"response": dict(self.response)}
            yield "in_progress", {"response": dict(self.response)}
        if usage := chunk.get("usage"):
            self.response["usage"] = _usage(usage)
        for choice in (chunk.get("choices") or ())[:1]:
            delta = choice.get("delta") or {}
            if thought := delta.get("reasoning") or delta.get("reasoning_content"):
                yield from self._write("reasoning_text", thought, {})
            if text := delta.get("content"):
                scores = [_score(s) for s in (choice.get("logprobs") or {}).get("content") or ()]
                yield from self._write("output_text", text, {"logprobs": scores})
                self._logprobs += scores
            if refusal := delta.get("refusal"):
                yield from self._write("refusal", refusal, {})
            for call in delta.get("tool_calls") or ():
                yield from self._call(call)
            self._finish = choice.get("finish_reason") or self._finish

    def _write(self, kind: str, text: str, extra: Json) -> Iterator[tuple[str, Json]]:
        if self._part is None or self._part[0] != kind:
            yield from self._close_part("completed")
            own: Json = {"summary": []} if kind == "reasoning_text" else {"role": "assistant"}
            self._part = kind, len(self._items)
            yield self._open({"type": _PARTS[kind][0], "content": [], **own})
            yield "content_part.added", self._in_part() | {"part": self._content(kind, "")}
        self._texts[self._part[1]].append(text)
        yield f"{kind}.delta", self._in_part() | {"delta": text, **extra}

    def _call(self, call: Json) -> Iterator[tuple[str, Json]]:
        """Calls stay open to the end, because an engine may write several by turns."""
        function, number = call.get("function") or {}, call.get("index") or 0
        if number not in self._calls:
            yield from self._close_part("completed")
            self._calls[number] = len(self._items)
            named = {"call_id": call.get("id") or _new_id("call"), "name": function.get("name", "")}
            yield self._open({"type": "function_call", "arguments": "", **named})
        if arguments := function.get("arguments"):
            place = self._calls[number]
            self._texts[place].append(arguments)
            yield "function_call_arguments.delta", self._at(place) | {"delta": arguments}

    def _end(self) -> Iterator[tuple[str, Json]]:
        reason = _INCOMPLETE.get(self._finish or "")
        status = "incomplete" if reason else "completed"
        if not self._items:
            yield from self._write("output_text", "", {"logprobs": []})
        for place in self._calls.values():
            written = {"arguments": "".join(self._texts.pop(place))}
            name = self._items[place]["name"]
            yield "function_call_arguments.done", self._at(place) | written | {"name": name}
            yield self._close(place, written | {"status": status})
        yield from self._close_part(status)
        details = {"reason": reason} if reason else None
        self.response |= {"status": status, "incomplete_details": details, "output": self._items}
        yield status, {"response": self.response}

    def _open(self, item: Json) -> tuple[str, Json]:
        prefix = {"message": "msg", "reasoning": "rs", "function_call": "fc"}[item["type"]]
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


def _score(score: Json) -> Json:
    def with_bytes(one: Json) -> Json:
        return one | {"bytes": one.get("bytes") or list(one["token"].encode())}

    return with_bytes(score) | {"top_logprobs": [*map(with_bytes, score.get("top_logprobs") or ())]}


def _usage(usage: Json) -> Json:
    read, written = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    thought = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": thought},
        "total_tokens": read + written,
    }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"
