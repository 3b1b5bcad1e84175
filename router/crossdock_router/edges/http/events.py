"""Sends a call's answer as server-sent events."""

import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import msgspec

from crossdock_router.calls.relay import Reply
from crossdock_router.calls.upstream import Upstream
from crossdock_router.edges.http.exchange import HttpExchange
from crossdock_router.errors import RouterError, reading_an_answer
from crossdock_router.telemetry.completion import Completion

_EVENTS = "text/event-stream; charset=utf-8"
_PLAIN = string.punctuation.replace("%", "") + " "


@lru_cache(maxsize=1024)
def _header_lines(lane: str, rule: str, pool: str, device: str, revision: str) -> str:
    named = {"lane": lane, "rule": rule, "pool": pool, "device": device, "revision": revision}
    return "".join(f"x-crossdock-{k}: {quote(v, _PLAIN)}\r\n" for k, v in named.items() if v)


def placement_headers(row: Completion) -> str:
    if not row.attempts:
        return _header_lines(row.lane, row.rule, "", "", "")
    last = row.attempts[-1]
    lines = _header_lines(row.lane, row.rule, last.pool, last.device, last.revision)
    return f"{lines}x-crossdock-resumes: {row.resumes}\r\n" if row.resumes else lines


def omitted_tools_header(kinds: Iterable[str]) -> str:
    """Names the hosted tools that were offered, and that the model was not shown."""
    names = ", ".join(kinds)
    return f"x-crossdock-omitted-tools: {names}\r\n" if names else ""


def resumes_of(row: Completion) -> dict[str, Any]:
    """What the last event of a translated stream adds, if the answer was resumed."""
    return {"crossdock": {"resumes": row.resumes}} if row.resumes else {}


def named_events(events: Iterable[dict[str, Any]]) -> bytes:
    return b"".join(
        b"event: %b\ndata: %b\n\n" % (str(event.get("type")).encode(), msgspec.json.encode(event))
        for event in events
    )


class EventStream:
    """Passes chat's events on. A translating edge subclasses `TranslatedStream`."""

    __slots__ = ("_failure", "_http")

    def __init__(self, http: HttpExchange) -> None:
        self._http = http
        self._failure: RouterError | None = None

    def send(self, events: bytes) -> None:
        self._http.stream(events)

    def keep_alive(self) -> None:
        self._http.stream(b": keep-alive\n\n")

    def open(self, upstream: Upstream, set_paused: Callable[[bool], None]) -> None:
        self._http.on_backpressure = set_paused
        if self._http.started:
            set_paused(self._http.write_paused)
            return
        self._http.stream_type = _EVENTS
        claim, attempt = upstream.slot.claim, upstream.attempt
        placement = _header_lines(
            claim.lane, claim.rule, attempt.pool, attempt.device, attempt.revision
        )
        self._http.response_headers += (
            f"{placement}cache-control: no-cache\r\nx-accel-buffering: no\r\n"
        )

    def is_whole(self, reply: Reply) -> bool:
        """Whether the reply is one body. Raises an error while it can still be the status."""
        if self._http.started:
            return False
        self._http.response_headers += placement_headers(reply.completion)
        if error := reply.error or self._failure:
            raise error
        return not reply.request.stream

    def end(self, reply: Reply) -> None:
        last = msgspec.json.encode(reply.error.as_openai()) if reply.error else b"[DONE]"
        self._http.stream(b"data: %b\n\n" % last, last=True)


class TranslatedStream(EventStream, ABC):
    """A stream whose events an edge translates. The edge implements `_send` and replaces `end`."""

    def send(self, events: bytes) -> None:
        """Keeps a failure for the end, since nothing may be raised in a connection's callback."""
        if self._failure is None:
            try:
                with reading_an_answer():
                    self._send(events)
            except RouterError as error:
                self._failure = error.detached()

    def begin_without_engine(self, reply: Reply) -> None:
        """Makes the reply a stream, though no engine has begun one."""
        self._http.stream_type = _EVENTS
        self._http.response_headers += placement_headers(reply.completion)

    @abstractmethod
    def _send(self, events: bytes) -> None: ...
