"""A plain HTTP/1.1 connection to an engine: an asyncio protocol over httptools.

A streamed body goes to a callback as it arrives, so relaying a chunk wakes no task.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import httptools

from crossdock_backends.exchange import ANSWER_TOO_LARGE, MAX_ANSWER_BYTES, Channel, Exchange
from crossdock_backends.failures import Disconnected, EngineFailure, StaleConnection

_MAX_HEAD_BYTES = 256 * 1024
_MAX_JOINED_BYTES = 1024 * 1024  # A longer body is sent apart from its head, to save a copy.
_REDIRECTS = (301, 302, 303, 307, 308)


@dataclass(slots=True)
class Connections:
    """The state that the connections to one endpoint share."""

    headers: str
    follow: Callable[[Exchange, str], None]
    """Sends an exchange on to where it was redirected."""
    idle: dict["Connection", None] = field(default_factory=dict)
    open: set[Channel] = field(default_factory=set)


class Connection(Channel, asyncio.Protocol):
    """A keep-alive connection, which carries one exchange after another."""

    def __init__(self, peers: Connections) -> None:
        super().__init__()
        self._peers = peers
        self._pieces: list[bytes] = []
        # The parser fills these without calling Python code, and most answers need no header.
        self.on_header, self.on_body = self._headers.__setitem__, self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self._received = 0
        self._reused = self._complete = self._keep_alive = False

    @property
    def usable(self) -> bool:
        return not self._transport.is_closing()

    def send(self, exchange: Exchange) -> None:
        self._exchange, exchange.channel = exchange, self
        self._received = 0
        self._headers.clear()
        self._complete = self.has_output = False
        self._active = True
        target, headers, body = exchange.request
        if body is None:
            self._transport.write(
                f"GET {target} HTTP/1.1\r\n{self._peers.headers}{headers}\r\n".encode()
            )
            return
        head = (
            f"POST {target} HTTP/1.1\r\n{self._peers.headers}{headers}"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        ).encode()
        if len(body) <= _MAX_JOINED_BYTES:
            self._transport.write(head + body)
        else:
            self._transport.writelines((head, body))

    def park(self) -> None:
        """Leaves the connection idle, for the next request."""
        self._reused = True
        self._peers.idle[self] = None

    def drop(self) -> None:
        self._detach()
        self._peers.idle.pop(self, None)
        self._transport.abort()

    def set_paused(self, paused: bool) -> None:
        if paused != self._paused and self.usable:
            self._paused = paused
            (self._transport.pause_reading if paused else self._transport.resume_reading)()

    def _finish(self, exchange: Exchange) -> None:
        exchange.body = b"".join(self._pieces)
        self._pieces.clear()
        exchange.channel = self._exchange = None
        if exchange.done.done():
            return
        if exchange.status in _REDIRECTS and (location := self._header(b"location")):
            self._peers.follow(exchange, location.decode("latin-1").strip())
        elif exchange.status == 408 and self._reused:
            exchange.fail(StaleConnection("The engine closed the connection as idle."))
        else:
            exchange.done.set_result(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._peers.open.add(self)

    def data_received(self, data: bytes) -> None:
        exchange = self._exchange
        if exchange is None:
            self.drop()
            return
        self._received += len(data)
        broken: Exception | None = None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            broken = self._parse_failure(error)
        if not exchange.streamed:
            # Some APIs keep the connection of an unstreamed call alive with blank lines.
            self._active |= not (self._pieces and self._pieces[-1].isspace())
            if self._received > MAX_ANSWER_BYTES:
                broken = EngineFailure(ANSWER_TOO_LARGE)
            elif not exchange.status and self._received > _MAX_HEAD_BYTES:
                broken = EngineFailure("The engine's headers are larger than 256 KiB.")
        elif self._pieces and exchange.on_stream is not None:
            # One call for all that one read held, so that writes merge under load.
            piece = b"".join(self._pieces)
            self._pieces.clear()
            try:
                if exchange.on_stream(piece):
                    self._active = self.has_output = True
            except Exception as error:  # The task that awaits the exchange handles it.
                broken = error
        if broken is not None:
            exchange.fail(broken)
        elif self._complete and self._exchange is exchange:
            self._finish(exchange)
            # An engine may answer before it has read the request, whose rest would then be next.
            if self._keep_alive and not self._transport.get_write_buffer_size():
                if self._paused:
                    self.set_paused(False)
                self.park()
            else:
                self._transport.abort()

    def _parse_failure(self, error: Exception) -> EngineFailure | None:
        if self._complete:
            self._keep_alive = False  # Bytes after a whole answer spoil only the connection.
            return None
        if isinstance(error.__context__, EngineFailure):
            return error.__context__
        return EngineFailure(f"The engine's answer is not valid HTTP: {error}")

    def connection_lost(self, exc: Exception | None) -> None:
        self._peers.idle.pop(self, None)
        self._peers.open.discard(self)
        del self._parser  # it refers back to this object
        exchange = self._exchange
        if exchange is None:
            return
        has_length = self._header(b"content-length") or self._header(b"transfer-encoding")
        if exchange.status and not has_length and exc is None:
            self._finish(exchange)
            return
        self._detach()
        if isinstance(exc, OSError) and not isinstance(exc, ConnectionError):
            exchange.fail(Disconnected(f"The engine's host has stopped answering: {exc.strerror}."))
        elif self._reused and not self._received:
            for idle in list(self._peers.idle):  # They have been idle for at least as long.
                idle.drop()
            exchange.fail(StaleConnection("The engine closed the connection before it answered."))
        else:
            exchange.fail(Disconnected("The engine closed the connection before it finished."))

    def on_headers_complete(self) -> None:
        if (exchange := self._exchange) is None:
            return
        if self._complete:
            raise EngineFailure("The engine answered twice.")
        status = self._parser.get_status_code()
        if status < 200:
            self._headers.clear()
            return
        self._read_head(exchange, status)

    def on_message_complete(self) -> None:
        self._complete = self._parser.get_status_code() >= 200
        self._keep_alive = self._parser.should_keep_alive()
