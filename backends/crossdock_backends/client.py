"""The upstream HTTP/1.1 client: asyncio protocols over httptools, with kept-alive connections.

A streamed body goes to a callback as it arrives, so relaying a chunk wakes no task.
"""

import asyncio
import math
import re
import ssl
import string
import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from typing import cast
from urllib.parse import quote, urljoin, urlsplit

import httptools

from crossdock_backends.failures import (
    Disconnected,
    EngineFailure,
    Silent,
    StaleConnection,
    Unreachable,
)
from crossdock_backends.proxy import open_tunnel, proxy_for
from crossdock_backends.urls import printable

MAX_ANSWER_BYTES = 256 * 1024 * 1024
CONNECT_SECONDS = 5.0
# vLLM closes an idle connection after 5 seconds. Closing first avoids the race.
_IDLE_SECONDS = 3.0
_LONGEST_RETRY_SECONDS = 3600.0
_LONGEST_HEAD = 256 * 1024
_JOINED_BYTES = 1024 * 1024  # a longer body is written apart from its head, to save a copy
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 20
_VERSION = re.compile(r"/v[0-9]+[a-z0-9]*$")

_Request = tuple[str, str, bytes | None]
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


def _origin_of(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


class Exchange:
    """One request and its answer. Await `done`, and always call `close`."""

    __slots__ = (
        "_connecting",
        "_connection",
        "_redirects",
        "_request",
        "body",
        "done",
        "on_stream",
        "patience",
        "retry_after",
        "status",
        "streamed",
    )

    def __init__(
        self,
        done: asyncio.Future[None],
        request: _Request,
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
        self._request = request
        self._redirects = 0
        self._connection: _Connection | None = None
        self._connecting: asyncio.Task[None] | None = None

    def fail(self, error: Exception) -> None:
        if not self.done.done():
            self.done.set_exception(error)
        self.close()

    def close(self) -> None:
        """Hangs up if the answer is still coming, which makes the engine stop."""
        self.on_stream = None
        if self._connecting is not None:
            self._connecting.cancel()
            self._connecting = None
        if self._connection is not None:
            self._connection.drop()

    def set_paused(self, paused: bool) -> None:
        if self._connection is not None:
            self._connection.set_paused(paused)


class Origin:
    """The connections to one endpoint. Call `sweep` about once a second."""

    def __init__(
        self,
        url: str,
        *,
        key: str | None = None,
        tls: ssl.SSLContext | None = None,
        host_name: str | None = None,
    ) -> None:
        """`host_name` is the name that the URL's address was looked up from."""
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        self._address = (parts.hostname or "", parts.port or (443 if secure else 80))
        self._tls = (tls or ssl.create_default_context()) if secure else None
        self._server_name = (host_name or parts.hostname) if secure else None
        self._prefix = parts.path.rstrip("/")
        self.has_path = bool(self._prefix)
        self.path_is_versioned = bool(_VERSION.search(self._prefix))
        """Whether the URL's path takes the place of /v1, as in /api/paas/v4."""
        host = parts.netloc
        if host_name:
            host = f"{host_name}:{parts.port}" if parts.port else host_name
        self._base = f"{parts.scheme}://{host}"
        self._proxy = proxy_for(*self._address, host_name) if secure else None
        self._headers = f"host: {host}\r\nuser-agent: crossdock\r\naccept-encoding: identity\r\n"
        if key:
            self._headers += f"authorization: Bearer {key}\r\n"
        self._loop = asyncio.get_running_loop()
        self._idle: dict[_Connection, None] = {}
        self._open: set[_Connection] = set()

    @property
    def in_use(self) -> bool:
        return len(self._open) > len(self._idle)

    def post(
        self, path: str, body: bytes, headers: str, patience: float, on_stream: OnStream | None
    ) -> Exchange:
        """`headers` are whole lines. `on_stream` gets the body of a 200 event stream."""
        request = self._target(path), headers, body
        return self._send(Exchange(self._loop.create_future(), request, on_stream, patience))

    async def get(self, path: str, timeout: float) -> tuple[int, bytes]:
        request = self._target(path), "", None
        exchange = self._send(Exchange(self._loop.create_future(), request, None, math.inf))
        try:
            async with asyncio.timeout(timeout):
                await exchange.done
        except TimeoutError:
            raise Silent(f"No answer within {timeout:g} s.") from None
        except StaleConnection:
            return await self.get(path, timeout)  # on a new connection; a GET may run twice
        finally:
            exchange.close()
        return exchange.status, exchange.body

    def sweep(self, now: float) -> None:
        for connection in list(self._open):
            connection.check_silence(now)

    def stalled_streams(self, seconds: float, now: float) -> int:
        """Those silent for so long. One may wait for its first token while others get theirs."""
        at_work = any(c.has_spoken and c.silence(now) < seconds for c in self._open)
        silent = (c for c in self._open if c.streaming and c.silence(now) >= seconds)
        return sum(connection.has_spoken or not at_work for connection in silent)

    def fail_silent(self, seconds: float, now: float) -> None:
        """Gives up on every exchange, if none has heard from the engine for `seconds`."""
        if all(connection.silence(now) >= seconds for connection in self._open):
            for connection in list(self._open):
                connection.fail(Disconnected("The engine has stopped answering."))

    def close(self) -> None:
        for connection in list(self._open):
            connection.fail(Disconnected("The router closed the connection."))

    def _target(self, path: str) -> str:
        return self._prefix + (path.removeprefix("/v1") if self.path_is_versioned else path)

    def _follow(self, exchange: Exchange, location: str) -> None:
        """Only within this origin: the key and the prompt were meant for no other."""
        target, headers, body = exchange._request
        try:
            url = urljoin(self._base + target, location)
            stays = _origin_of(url) == _origin_of(self._base)
        except ValueError:
            url, stays = location, False
        if not stays:
            exchange.fail(
                EngineFailure(
                    f"The engine redirects to another origin, {printable(url)[:200]}. "
                    "If that is right, put it in the pool's endpoints."
                )
            )
        elif exchange._redirects == _MOST_REDIRECTS:
            exchange.fail(EngineFailure(f"The engine redirected {_MOST_REDIRECTS} times in a row."))
        else:
            parts = urlsplit(url)
            target = (parts.path or "/") + (parts.query and f"?{parts.query}")
            target = quote(target, string.punctuation, "latin-1")
            exchange._request = target, headers, None if exchange.status == 303 else body
            exchange._redirects += 1
            exchange.status, exchange.retry_after = 0, None
            self._send(exchange)

    def _send(self, exchange: Exchange) -> Exchange:
        while self._idle:
            connection = self._idle.popitem()[0]
            if connection.usable:
                connection.send(exchange)
                return exchange
        exchange._connecting = self._loop.create_task(self._connect(exchange))
        return exchange

    async def _connect(self, exchange: Exchange) -> None:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                connection = await self._open_connection()
        except (OSError, UnicodeError) as error:
            exchange._connecting = None
            cause = getattr(error, "strerror", None) or str(error) or "timed out"
            exchange.fail(Unreachable(f"Cannot connect to the engine: {cause}."))
            return
        exchange._connecting = None
        if connection.usable:
            connection.send(exchange)
        else:
            exchange.fail(Unreachable("The engine closed the connection at once."))

    async def _open_connection(self) -> "_Connection":
        if not (self._proxy and self._tls):
            _, connection = await self._loop.create_connection(
                lambda: _Connection(self),
                *self._address,
                ssl=self._tls,
                server_hostname=self._server_name,
            )
            return connection
        tunnel, connection = await open_tunnel(self._proxy, *self._address), _Connection(self)
        connection.connection_made(tunnel)
        try:
            secured = await self._loop.start_tls(
                tunnel, connection, self._tls, server_hostname=self._server_name
            )
        except BaseException:
            self._open.discard(connection)
            tunnel.abort()
            raise
        connection._transport = secured or tunnel
        return connection


class _Connection(asyncio.Protocol):
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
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
        self._exchange, exchange._connection = exchange, self
        self._received = 0
        self._headers.clear()
        self._complete = self.has_spoken = False
        self._active = True
        target, headers, body = exchange._request
        if body is None:
            self._transport.write(
                f"GET {target} HTTP/1.1\r\n{self._origin._headers}{headers}\r\n".encode()
            )
            return
        head = (
            f"POST {target} HTTP/1.1\r\n{self._origin._headers}{headers}"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        ).encode()
        if len(body) <= _JOINED_BYTES:
            self._transport.write(head + body)
        else:
            self._transport.writelines((head, body))

    def drop(self) -> None:
        self._detach()
        self._origin._idle.pop(self, None)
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

    def check_silence(self, now: float) -> None:
        if self._active or self._paused:
            self._active, self._quiet_since = False, now
            return
        limit = self._exchange.patience if self._exchange else _IDLE_SECONDS
        if self.silence(now) >= limit:
            self.fail(Silent(f"The engine was silent for {limit:g} s."))

    def _detach(self) -> None:
        if self._exchange is not None:
            self._exchange._connection = None
            self._exchange = None

    def _finish(self, exchange: Exchange) -> None:
        exchange.body = b"".join(self._pieces)
        self._pieces.clear()
        self._detach()
        if exchange.done.done():
            return
        if exchange.status in _REDIRECTS and (location := self._header(b"location")):
            self._origin._follow(exchange, location.decode("latin-1").strip())
        elif exchange.status == 408 and self._reused:
            exchange.fail(StaleConnection("The engine closed the connection as idle."))
        else:
            exchange.done.set_result(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._origin._open.add(self)

    def data_received(self, data: bytes) -> None:
        exchange = self._exchange
        if exchange is None:
            self.drop()
            return
        self._received += len(data)
        broken = None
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
            if exchange.on_stream(piece):
                self._active = self.has_spoken = True
        if broken is not None:
            exchange.fail(broken)
        elif self._complete and self._exchange is exchange:
            self._finish(exchange)
            # An engine may answer before it has read the request, whose rest would then be next.
            if self._keep_alive and not self._transport.get_write_buffer_size():
                if self._paused:
                    self.set_paused(False)
                self._reused = True
                self._origin._idle[self] = None
            else:
                self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._origin._idle.pop(self, None)
        self._origin._open.discard(self)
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
            for idle in list(self._origin._idle):  # they are no younger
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
