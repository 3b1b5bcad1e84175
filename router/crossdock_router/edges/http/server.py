"""The HTTP/1.1 server: asyncio protocols over httptools. A hang-up cancels the handler."""

import asyncio
import socket
import ssl
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import cast

import httptools

from crossdock_router import limits
from crossdock_router.edges.http import heads
from crossdock_router.edges.http.exchange import HttpExchange
from crossdock_router.edges.http.keyless import KeylessConnections
from crossdock_router.edges.sockets import KeylessSockets, Peer, connection_share
from crossdock_router.errors import RouterError, invalid
from crossdock_router.timings import Timings

Handler = Callable[[HttpExchange], Awaitable[None]]

_BACKLOG = 16384
# Past this many unanswered requests the connection closes, and the client sends the rest again.
_MAX_PIPELINED = 256
_FIELD_OVERHEAD = 32  # as HTTP/2 counts it, which also bounds the number of fields
# How long to swallow a refused upload. Closing at once would reset it before it read our answer.
_LINGER_SECONDS = 5.0


class HttpServer:
    """The HTTP port and its open connections."""

    def __init__(
        self,
        handler: Handler,
        has_key: Callable[[dict[str, str]], bool],
        timings: Timings,
        own_limits: limits.Limits,
    ) -> None:
        self.timings = timings
        self.handler, self.has_key = handler, has_key
        self.keyless = KeylessConnections(own_limits)
        self.connections: set[_CallerConnection] = set()
        self.closing = False
        self._handshakes: KeylessSockets | None = None

    async def listen(self, host: str, port: int, tls: ssl.SSLContext | None) -> int:
        """Binds the port, and returns it. Nothing is accepted before `start`."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
        self._server = await asyncio.get_running_loop().create_server(
            lambda: _CallerConnection(self),
            sock=listener,
            ssl=tls,
            ssl_handshake_timeout=limits.HANDSHAKE_SECONDS if tls else None,
            backlog=_BACKLOG,
            start_serving=False,
        )
        port = int(listener.getsockname()[1])
        if tls:
            self._handshakes = KeylessSockets(connection_share() // 2, self._peers)
            self._handshakes.port = port
        return port

    async def evict_handshakes(self) -> None:
        if self._handshakes is not None:
            await self._handshakes.evict()

    def _peers(self) -> list[Peer]:
        names = (each.transport.get_extra_info("peername") for each in self.connections)
        return [name[:2] for name in names if name]

    async def start(self) -> None:
        await self._server.start_serving()

    async def sweep(self) -> None:
        now = time.monotonic()
        for connection in list(self.connections):
            connection.check_pace(now)

    async def stop(self, grace: float) -> None:
        """Accepts no more, lets calls finish for up to `grace` seconds, and closes."""
        self.closing = True
        self._server.close()
        give_up = time.monotonic() + grace
        try:
            while self.connections and time.monotonic() < give_up:
                for connection in list(self.connections):
                    connection.close_if_idle()
                await asyncio.sleep(0.02)
        finally:
            for connection in list(self.connections):
                connection.transport.abort()


class _CallerConnection(asyncio.Protocol):
    def __init__(self, server: HttpServer) -> None:
        self._server = server
        self._parser = httptools.HttpRequestParser(self)
        self._target = b""
        self._fields: list[bytes] = []  # names and values by turns
        self._headers: dict[str, str] = {}
        self._head_bytes = 0  # read since the last head or piece of a body
        self._ahead_bytes = 0  # read for requests that wait behind another
        self._good_host: str | None = ""
        self._keyless = True
        self._incoming: HttpExchange | None = None  # the one whose body is arriving
        self._queue: deque[HttpExchange] = deque()
        # One task serves the whole connection, since a task for each request would cost more.
        self._task: asyncio.Task[None] | None = None
        self._next_request: asyncio.Future[None] | None = None
        self._serving = False
        self._active = True
        self._write_paused = self._discarding = False
        self._quiet_since = self._head_since = 0.0
        self._unsent = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(limits.STREAM_BUFFER_BYTES)
        self._server.connections.add(self)
        self._server.keyless.add(self.transport, len(self._server.connections))

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._server.keyless.remove(self.transport)
        del self._parser  # it refers back to this object
        if self._task is not None:
            self._task.cancel()
            self._task = None

    def pause_writing(self) -> None:
        self._set_write_paused(True)

    def resume_writing(self) -> None:
        self._set_write_paused(False)
        self._next()

    def data_received(self, data: bytes) -> None:
        if self._discarding:
            return
        self._active = True
        self._head_bytes += len(data)
        rest = None
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            rest = data[upgrade.args[0] :]
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._refuse(
                cause if isinstance(cause, RouterError) else invalid(f"Bad HTTP: {error}.")
            )
        if rest is not None:
            self._decline_upgrade(rest)
        elif self._head_bytes + len(self._fields) * _FIELD_OVERHEAD // 2 > limits.HEADER_BYTES:
            self._refuse(heads.too_large(self._target))
        elif len(self._queue) > 1 or (self._queue and self._write_paused):
            self._ahead_bytes += len(data)
            if self._ahead_bytes > limits.HEADER_BYTES:
                self.transport.pause_reading()
        elif self._incoming is not None and self._incoming.is_full:
            self.transport.pause_reading()
        if self._keyless:
            self._weigh(len(data))
        self._next()

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields += name, value

    def _take_fields(self) -> list[str]:
        fields, self._fields = self._fields, []
        text = b"\n".join(map(bytes.strip, fields))
        if len(text) + len(fields) * _FIELD_OVERHEAD // 2 + len(self._target) > limits.HEADER_BYTES:
            raise heads.too_large(self._target)
        return text.decode(errors="replace").split("\n")

    def on_headers_complete(self) -> None:
        parser = self._parser
        headers = self._headers = heads.as_dict(self._take_fields())
        self._head_bytes, self._head_since = 0, 0.0
        if parser.should_upgrade():
            return
        version, host = parser.get_http_version(), headers.get("host")
        if version not in ("1.1", "1.0"):
            raise invalid("Bad HTTP: this port speaks HTTP/1.1 and HTTP/1.0.")
        if host is None or host != self._good_host:
            heads.check_host(host, version)
            self._good_host = host
        if "transfer-encoding" in headers or "content-encoding" in headers:
            heads.check_codings(headers, version)
        if len(self._queue) >= _MAX_PIPELINED:
            self._queue[-1].keep_alive = False
            raise invalid("Too many requests are pipelined.")
        target = self._target.decode(errors="replace")
        path, _, query = (target if target[0] == "/" else heads.origin_form(target)).partition("?")
        self._incoming = HttpExchange(
            self.transport,
            parser.get_method().decode(),
            path,
            query,
            headers,
            parser.should_keep_alive(),
            version == "1.1",
        )
        if self._keyless:
            if self._server.has_key(headers):
                self._keyless = False
                self._server.keyless.remove(self.transport)
            else:
                self._incoming.wants_body = False
        self._queue.append(self._incoming)
        self._target, self._headers = b"", {}

    def on_body(self, piece: bytes) -> None:
        self._head_bytes = 0
        if self._incoming is not None:
            self._incoming.receive(piece)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if self._fields:  # trailers, which are checked and dropped
            self._take_fields()
        if self._incoming is not None:
            self._incoming.complete = True
            if self._serving:
                self._incoming.wake()
            self._incoming = None

    def check_pace(self, now: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        if self._active or unsent != self._unsent:
            self._active, self._unsent, self._quiet_since = False, unsent, now
        in_head = self._incoming is None and (self._head_bytes or self._target)
        if in_head and not (self._head_since or self._discarding):
            self._head_since = now
        slow = now - self._quiet_since > self._server.timings.slow_client
        if slow and unsent:
            self.transport.abort()
        elif self._head_since and now - self._head_since > self._server.timings.slow_client:
            self._refuse(RouterError("request_timeout", "The headers took too long to arrive."))
        elif not self._serving and now - self._quiet_since > self._server.timings.idle_client:
            self.transport.close()
        elif slow and self._queue and self._queue[0].awaiting_body:
            self._queue[0].wake(RouterError("request_timeout", "The body stopped arriving."))

    def close_if_idle(self) -> None:
        for exchange in self._queue:
            exchange.keep_alive = False
        # A connection that was just in use may have its next request on the way.
        recent = self._active or time.monotonic() - self._quiet_since < 0.2
        self.check_pace(time.monotonic())
        if not (self._queue or self._head_bytes or recent):
            self.transport.close()

    def _set_write_paused(self, paused: bool) -> None:
        self._write_paused, self._active = paused, True
        if self._queue:
            self._queue[0].set_write_paused(paused)

    def _next(self) -> None:
        if self._queue and not (self._serving or self._write_paused):
            self._serving = True
            if self._next_request is None:
                self._task = asyncio.create_task(self._serve())
            elif not self._next_request.done():
                self._next_request.set_result(None)

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._next_request = next_request = loop.create_future()
            self._queue[0].keep_alive &= not self._server.closing
            try:
                await self._server.handler(self._queue[0])
            finally:
                self._end(self._queue.popleft())
            if self.transport.is_closing():
                return
            await next_request

    def _end(self, exchange: HttpExchange) -> None:
        self._serving, self._active = False, True
        if not exchange.finished:
            self.transport.abort()  # the only way left to say that the response is cut short
        elif not exchange.complete or (self._queue and not exchange.keep_alive):
            self._linger()
        elif not exchange.keep_alive:
            self.transport.close()
        elif not self.transport.is_closing():
            if len(self._queue) <= 1:
                self._ahead_bytes = 0
                self.transport.resume_reading()
            if self._queue:
                self._next()
        if self._keyless:
            self._weigh(0)

    def _weigh(self, just_read: int) -> None:
        held = (
            self._head_bytes
            + len(self._fields) * _FIELD_OVERHEAD
            + len(self._target)
            + self._ahead_bytes
        )
        if self._queue:
            held += just_read + 1024 * len(self._queue)
        if not self.transport.is_closing():
            self._server.keyless.holds(
                self.transport, held + self.transport.get_write_buffer_size()
            )

    def _refuse(self, error: RouterError) -> None:
        """Nothing more is read. The requests before the bad one get their answers first."""
        if self._discarding:
            return
        self._discarding = True
        self._head_bytes, self._head_since = 0, 0.0
        if self._incoming is None:
            path = heads.origin_form(self._target[:200].decode(errors="replace"))
            method = self._parser.get_method().decode() if path else "GET"
            self._incoming = HttpExchange(
                self.transport, method, path, "", self._headers, False, False
            )
            self._queue.append(self._incoming)
        self._incoming.refusal = error
        self._incoming.wake()
        self._next()

    def _linger(self) -> None:
        self._discarding, self._incoming = True, None
        self._queue.clear()
        if not self.transport.is_closing():
            self.transport.resume_reading()
            if self.transport.can_write_eof():
                self.transport.write_eof()
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.transport.close)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 on every call. The parser then stops before the body."""
        if self._headers.pop("upgrade", None) is None:
            self._refuse(RouterError("not_implemented", "This is not a proxy."))
            return
        version = self._parser.get_http_version().encode()
        start = b"%b %b HTTP/%b\r\n" % (self._parser.get_method(), self._target, version)
        lines = "".join(f"{name}: {text}\r\n" for name, text in self._headers.items())
        self._parser, self._target, self._headers = httptools.HttpRequestParser(self), b"", {}
        self.data_received(b"%b%b\r\n%b" % (start, lines.encode(), rest))
