"""One HTTP request and its response. Handlers see only this, never the transport."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from crossdock_router import limits
from crossdock_router.errors import RouterError

JSON = "application/json"
_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus
}
_READ_AHEAD_BYTES = limits.MIB


class HttpExchange(msgspec.Struct, eq=False):
    _transport: asyncio.Transport
    method: str
    path: str
    _query_text: str
    headers: dict[str, str]
    keep_alive: bool
    _chunked: bool
    response_headers: str = ""  # whole lines, sent with whatever response follows
    stream_type: str = JSON
    complete: bool = False  # the request has arrived whole
    started: bool = False
    finished: bool = False
    write_paused: bool = False
    on_backpressure: Callable[[bool], None] | None = None
    _pieces: list[bytes] = []
    _buffered: int = 0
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

    def receive(self, piece: bytes) -> None:
        if not self.finished:
            self._pieces.append(piece)
            self._buffered += len(piece)
            if self._buffered > _READ_AHEAD_BYTES:
                self._transport.pause_reading()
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
        if not self.complete and self.headers.get("expect", "").lower() == "100-continue":
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while self._pieces or not self.complete:
            if not self._pieces:
                await self._wait()
                continue
            data, self._pieces = b"".join(self._pieces), []
            if self._buffered > _READ_AHEAD_BYTES:
                self._transport.resume_reading()
            self._buffered = 0
            yield data

    async def read(self) -> bytes:
        if self.complete and self._buffered <= _READ_AHEAD_BYTES:
            data, self._pieces = b"".join(self._pieces), []
            return data
        stated = self.headers.get("content-length", "")
        body, size = bytearray(), int(stated) if stated.isdigit() else 0
        if size <= limits.BODY_BYTES:
            async for chunk in self.chunks():
                body += chunk
                if (size := len(body)) > limits.BODY_BYTES:
                    break
        if size > limits.BODY_BYTES:
            raise RouterError(
                "too_large", f"A body may have {limits.BODY_BYTES // limits.MIB} MiB."
            )
        return bytes(body)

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

    async def send_all(self, chunks: AsyncIterable[bytes], content_type: str) -> None:
        self.stream_type = content_type
        async for chunk in chunks:
            self.stream(chunk)
            while self.write_paused:
                await self._wait()
        self.stream(b"", last=True)

    def _head(self, status: int, content_type: str, framing: str) -> bytes:
        self.started = True
        self.keep_alive &= self.complete
        connection = "keep-alive" if self.keep_alive else "close"
        return (
            f"{_STATUS_LINES[status]}content-type: {content_type}\r\n{framing}"
            f"connection: {connection}\r\n{self.response_headers}\r\n"
        ).encode()

    async def _wait(self) -> None:
        self._waiter = asyncio.get_running_loop().create_future()
        try:
            await self._waiter
        finally:
            self._waiter = None
