"""One HTTP/1.1 connection to an engine: an asyncio protocol over httptools.

A streamed body goes to a callback as it arrives, so relaying a chunk wakes no task.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from typing import cast

import httptools

from crossdock_backends.failures import Disconnected, EngineFailure, Silent, StaleConnection

MAX_ANSWER_BYTES = 256 * 1024 * 1024
# vLLM closes an idle connection after 5 seconds. Closing first avoids the race.
_IDLE_SECONDS = 3.0
_LONGEST_RETRY_SECONDS = 3600.0
_LONGEST_HEAD = 256 * 1024
_JOINED_BYTES = 1024 * 1024  # a longer body is written apart from its head, to save a copy
_REDIRECTS = (301, 302, 303, 307, 308)

Request = tuple[str, str, bytes | None]
"""The target, further header lines, and the body if it is a POST."""

OnStream = Callable[[bytes], bool]
"""Says whether the bytes were progress. If not, the engine still counts as silent."""


def _seconds_from_now(retry_after: str) -> float | None:
    try:
        date = parsedate_tz(retry_after)
        seconds = mktime_tz(date) - time.time() if date else float(retry_after)
    except (ValueError, OverflowError):
        return None
    return min(seconds, _LONGEST_RETRY_SECONDS) if seconds > 0 else None


class Exchange:
    """One request and its answer. Await `done`, and always call `close`."""

    __slots__ = (
        "body",
        "connecting",
        "connection",
        "done",
        "on_stream",
        "patience",
        "redirects",
        "request",
        "retry_after",
        "status",
        "streamed",
    )

    def __init__(
        self,
        done: asyncio.Future[None],
        request: Request,
        on_stream: OnStream | None,
        patience: float,
    ) -> None:
        self.done = done
        self.on_stream = on_stream
        self.patience = patience  # the longest silence, in seconds
        self.status = 0
        self.streamed = False
        self.body = b""
        self.retry_after: float | None = None
        self.request = request
        self.redirects = 0
        self.connection: Connection | None = None
        self.connecting: asyncio.Task[None] | None = None

    def fail(self, error: Exception) -> None:
        if not self.done.done():
            self.done.set_exception(error)
        self.close()

    def close(self) -> None:
        """Hangs up if the answer is still coming, which makes the engine stop."""
        self.on_stream = None
        if self.connecting is not None:
            self.connecting.cancel()
            self.connecting = None
        if self.connection is not None:
            self.connection.drop()

    def set_paused(self, paused: bool) -> None:
        if self.connection is not None:
            self.connection.set_paused(paused)


@dataclass(slots=True)
class Connections:
    """What the connections to one endpoint share."""

    headers: str
    follow: Callable[[Exchange, str], None]
    """Sends an exchange on to where it was redirected."""
    idle: dict["Connection", None] = field(default_factory=dict)
    open: set["Connection"] = field(default_factory=set)


class Connection(asyncio.Protocol):
    def __init__(self, peers: Connections) -> None:
        self._peers = peers
        # The parser fills these without calling Python code, and most answers need no header.
        self._headers: dict[bytes, bytes] = {}
        self._pieces: list[bytes] = []
        self.on_header, self.on_body = self._headers.__setitem__, self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self._exchange: Exchange | None = None
        self._received = 0
        self._reused = self._paused = False
        self._complete = self._keep_alive = self.has_spoken = False
        # Reading the clock for each chunk would cost more than a flag that the sweep resets.
        self._active = True
        self._quiet_since = 0.0

    @property
    def usable(self) -> bool:
        return not self._transport.is_closing()

    @property
    def streaming(self) -> bool:
        return self._exchange is not None and self._exchange.on_stream is not None

    def send(self, exchange: Exchange) -> None:
        self._exchange, exchange.connection = exchange, self
        self._received = 0
        self._headers.clear()
        self._complete = self.has_spoken = False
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
        if len(body) <= _JOINED_BYTES:
            self._transport.write(head + body)
        else:
            self._transport.writelines((head, body))

    def park(self) -> None:
        """Leaves the connection idle, for the next request."""
        self._reused = True
        self._peers.idle[self] = None

    def secured(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def drop(self) -> None:
        self._detach()
        self._peers.idle.pop(self, None)
        self._transport.abort()

    def fail(self, error: Exception) -> None:
        if self._exchange is not None:
            self._exchange.fail(error)
        else:
            self.drop()

    def set_paused(self, paused: bool) -> None:
        if paused != self._paused and self.usable:
            self._paused = paused
            (self._transport.pause_reading if paused else self._transport.resume_reading)()

    def silence(self, now: float) -> float:
        return 0.0 if self._active else now - self._quiet_since

    def wrote_within(self, seconds: float, now: float) -> bool:
        """One that waits for a slow caller shows nothing about the engine."""
        return self.has_spoken and not self._paused and self.silence(now) < seconds

    def check_silence(self, now: float) -> None:
        if self._active or self._paused:
            self._active, self._quiet_since = False, now
            return
        limit = self._exchange.patience if self._exchange else _IDLE_SECONDS
        if self.silence(now) >= limit:
            self.fail(Silent(f"The engine was silent for {limit:g} s."))

    def _detach(self) -> None:
        if self._exchange is not None:
            self._exchange.connection = None
            self._exchange = None

    def _finish(self, exchange: Exchange) -> None:
        exchange.body = b"".join(self._pieces)
        self._pieces.clear()
        self._detach()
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
            if self._complete:
                self._keep_alive = False  # what follows a whole answer spoils only the connection
            elif isinstance(error.__context__, EngineFailure):
                broken = error.__context__
            else:
                broken = EngineFailure(f"The engine's answer is not valid HTTP: {error}")
        if not exchange.streamed:
            # Some APIs keep a plain call's connection alive with blank lines.
            self._active |= not (self._pieces and self._pieces[-1].isspace())
            if self._received > MAX_ANSWER_BYTES:
                broken = EngineFailure("The engine's answer is larger than 256 MiB.")
            elif not exchange.status and self._received > _LONGEST_HEAD:
                broken = EngineFailure("The engine's headers are larger than 256 KiB.")
        elif self._pieces and exchange.on_stream is not None:
            # One call for all that one read held, so that writes merge under load.
            piece = b"".join(self._pieces)
            self._pieces.clear()
            try:
                if exchange.on_stream(piece):
                    self._active = self.has_spoken = True
            except Exception as error:  # the task that awaits the exchange judges it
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
        if self._reused and not self._received:
            for idle in list(self._peers.idle):  # they are no younger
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
        exchange.status = status
        if b"content-encoding" in self._headers or b"Content-Encoding" in self._headers:
            coding = self._header(b"content-encoding").strip().lower()
            if status == 200 and coding in (b"gzip", b"x-gzip", b"deflate", b"br", b"zstd"):
                raise EngineFailure(
                    f"The engine answered in {coding.decode()}, though asked not to compress."
                )
        if status != 200:
            exchange.retry_after = _seconds_from_now(self._header(b"retry-after").decode("latin-1"))
        elif exchange.on_stream is not None:
            exchange.streamed = (
                self._header(b"content-type").lower().startswith(b"text/event-stream")
            )

    def on_message_complete(self) -> None:
        self._complete = self._parser.get_status_code() >= 200
        self._keep_alive = self._parser.should_keep_alive()

    def _header(self, name: bytes) -> bytes:
        return next((value for key, value in self._headers.items() if key.lower() == name), b"")
