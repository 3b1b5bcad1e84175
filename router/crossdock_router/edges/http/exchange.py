"""One HTTP request and its response. Handlers see only this, never the transport."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from crossdock_router import limits
from crossdock_router.edges.body_memory import Hold
from crossdock_router.errors import RouterError

JSON = "application/json"
_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus
}
# Little is taken in before a handler has asked for the body, since it may refuse the request.
_UNASKED_BYTES = 128 * 1024


@lru_cache(maxsize=1)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)


class HttpExchange(msgspec.Struct, eq=False):
    """A request's head and body, and the methods that write its response."""

    _transport: asyncio.Transport
    method: str
    path: str
    _query_text: str
    headers: dict[str, str]
    keep_alive: bool
    _chunked: bool
    response_headers: str = ""  # whole lines, sent with whatever response follows
    stream_type: str = JSON
    refusal: RouterError | None = None  # the request is not valid HTTP
    wants_body: bool = True
    complete: bool = False  # the request has arrived whole
    started: bool = False
    finished: bool = False
    write_paused: bool = False
    on_backpressure: Callable[[bool], None] | None = None
    _pieces: list[bytes] = []
    _buffered: int = 0
    _read_ahead: int = _UNASKED_BYTES
    _waiter: asyncio.Future[None] | None = None

    def __repr__(self) -> str:
        return f"<{self.method} {self.path}>"  # its headers hold a key

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self._query_text))

    @property
    def awaiting_body(self) -> bool:
        return self._waiter is not None and not self.complete

    # The connection's side.

    @property
    def is_full(self) -> bool:
        return self._buffered > self._read_ahead

    def receive(self, piece: bytes) -> None:
        if self.wants_body and not self.finished:
            self._pieces.append(piece)
            self._buffered += len(piece)
            if self._waiter is not None:
                self.wake()

    def set_write_paused(self, paused: bool) -> None:
        self.write_paused = paused
        if self.on_backpressure is not None:
            self.on_backpressure(paused)
        self.wake()

    def wake(self, error: Exception | None = None) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_exception(error) if error else self._waiter.set_result(None)

    # The handler's side.

    async def chunks(self) -> AsyncIterator[bytes]:
        waits = self._chunked and self.headers.get("expect", "").lower() == "100-continue"
        if waits and not (self.complete or self._transport.is_closing()):
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._read_ahead = limits.MIB
        while self._pieces or not self.complete:
            if self.refusal is not None:
                raise self.refusal
            data, self._pieces, self._buffered = b"".join(self._pieces), [], 0
            if not (self.complete or self._transport.is_closing()):
                self._transport.resume_reading()
            if data:
                yield data
            else:
                await self._wait()

    def whole_body(self) -> bytes | None:
        """The body, if it is all here already."""
        if not self.complete:
            return None
        data, self._pieces = b"".join(self._pieces), []
        return data

    def respond(self, status: int, body: bytes, content_type: str = JSON) -> None:
        head = self._head(status, content_type, f"content-length: {len(body)}\r\n")
        self.finished = True
        if not self._transport.is_closing():
            self._transport.write(head if self.method == "HEAD" else head + body)

    def respond_json(self, value: Any, status: int = 200) -> None:
        self.respond(status, msgspec.json.encode(value))

    def stream(self, data: bytes, last: bool = False) -> None:
        """Sends part of a 200 response of `stream_type`, whose length is not known."""
        if self._chunked:
            data = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
            if last:
                data += b"0\r\n\r\n"
        if not self.started:
            self.keep_alive &= self._chunked
            framing = "transfer-encoding: chunked\r\n" if self._chunked else ""
            data = self._head(200, self.stream_type, framing) + data
        self.finished = last
        if not self._transport.is_closing():
            self._transport.write(data)

    async def send_all(self, chunks: AsyncIterable[bytes], content_type: str, hold: Hold) -> None:
        self.stream_type = content_type
        if self.method == "HEAD":
            self.finished = True
            if not self._transport.is_closing():
                self._transport.write(self._head(200, content_type, ""))
            return
        async for chunk in chunks:
            self.stream(chunk)
            await self.wait_until_sent(hold)
        self.stream(b"", last=True)

    async def wait_until_sent(self, hold: Hold) -> None:
        """Waits until the caller has read nearly all that was written, which counts meanwhile."""
        while self.write_paused:
            hold.count_at_least(self._transport.get_write_buffer_size())
            await self._wait()

    def _head(self, status: int, content_type: str, framing: str) -> bytes:
        self.started = True
        self.keep_alive &= self.complete
        connection = "keep-alive" if self.keep_alive else "close"
        return (
            f"{_STATUS_LINES[status]}content-type: {content_type}\r\n{framing}"
            f"date: {_date(int(time.time()))}\r\nconnection: {connection}\r\n"
            f"{self.response_headers}\r\n"
        ).encode()

    async def _wait(self) -> None:
        self._waiter = asyncio.get_running_loop().create_future()
        try:
            await self._waiter
        finally:
            self._waiter = None
