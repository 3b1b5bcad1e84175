"""Sends a call's answer as server-sent events."""

import string
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import msgspec

from crossdock_router.calls.call import Call
from crossdock_router.calls.responses.from_chat import reading_an_answer
from crossdock_router.edges.http.exchange import HttpExchange
from crossdock_router.errors import RouterError

_EVENTS = "text/event-stream; charset=utf-8"
_PLAIN = string.punctuation.replace("%", "") + " "


@lru_cache(maxsize=1024)
def _header_lines(lane: str, rule: str, pool: str, device: str) -> str:
    named = {"lane": lane, "rule": rule, "pool": pool, "device": device}
    return "".join(f"x-crossdock-{k}: {quote(v, _PLAIN)}\r\n" for k, v in named.items() if v)


def placement_headers(call: Call) -> str:
    if call.decision is None:
        return ""
    endpoint = call.attempts[-1].endpoint if call.attempts else None
    pool, device = (endpoint.pool, endpoint.device) if endpoint else ("", "")
    return _header_lines(call.decision.lane, call.decision.rule, pool, device)


def named_events(events: Iterable[dict[str, Any]]) -> bytes:
    return b"".join(
        b"event: %b\ndata: %b\n\n" % (str(event.get("type")).encode(), msgspec.json.encode(event))
        for event in events
    )


class EventStream:
    """Passes chat's events on. A translating edge calls `_translate_with` and replaces `end`."""

    __slots__ = ("_call", "_failure", "_http", "send")

    def __init__(self, http: HttpExchange, call: Call) -> None:
        self._http = http
        self._call = call
        self.send: Callable[[bytes], None] = http.stream
        self._failure: RouterError | None = None

    def _translate_with(self, translate: Callable[[bytes], None]) -> None:
        """Its failure is kept for the end: nothing may be raised in a connection's callback."""

        def send(events: bytes) -> None:
            if self._failure is None:
                try:
                    with reading_an_answer():
                        translate(events)
                except RouterError as error:
                    self._failure = error

        self.send = send

    def keep_alive(self) -> None:
        self._http.stream(b": keep-alive\n\n")

    def open(self, set_paused: Callable[[bool], None]) -> None:
        self._http.on_backpressure = set_paused
        if self._http.started:
            set_paused(self._http.write_paused)
            return
        self._http.stream_type = _EVENTS
        self._http.response_headers += (
            f"{placement_headers(self._call)}cache-control: no-cache\r\nx-accel-buffering: no\r\n"
        )

    def fail(self, error: RouterError) -> None:
        """Raises it while it can still be the response's status."""
        if not self._http.started:
            self._http.response_headers += placement_headers(self._call)
            raise error
        self.end(error)

    def end(self, error: RouterError | None = None) -> None:
        last = msgspec.json.encode(error.as_openai()) if error else b"[DONE]"
        self._http.stream(b"data: %b\n\n" % last, last=True)
