"""The HTTP client of one endpoint.

Plain, direct HTTP goes over our own connections, which cost less CPU for each streamed chunk.
TLS, proxies and redirects go through aiohttp.
"""

import asyncio
import contextlib
import math
import re
import ssl
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from crossdock_backends.connection import Connection, Connections
from crossdock_backends.exchange import CONNECT_SECONDS, Exchange, OnStream
from crossdock_backends.failures import (
    Disconnected,
    Silent,
    StaleConnection,
    Unreachable,
    cannot_connect,
)
from crossdock_backends.keepalive import enable_keepalive
from crossdock_backends.proxy import proxy_for

if TYPE_CHECKING:
    from crossdock_backends.session import Session

_VERSION = re.compile(r"/v[0-9]+[a-z0-9]*$")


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
        """`host_name` is the DNS name that the URL's address was resolved from."""
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        self._address = (parts.hostname or "", parts.port or (443 if secure else 80))
        self._tls = (tls or ssl.create_default_context()) if secure else None
        self._prefix = parts.path.rstrip("/")
        self.has_path = bool(self._prefix)
        self.path_is_versioned = bool(_VERSION.search(self._prefix))
        """Whether the URL's path takes the place of /v1, as in /api/paas/v4."""
        host = parts.netloc
        if host_name:
            host = f"{host_name}:{parts.port}" if parts.port else host_name
        self._base = f"{parts.scheme}://{host}"
        self._proxy = proxy_for(*self._address, host_name) if secure else None
        headers = f"host: {host}\r\nuser-agent: crossdock\r\naccept-encoding: identity\r\n"
        if key:
            headers += f"authorization: Bearer {key}\r\n"
        self._loop = asyncio.get_running_loop()
        self._connections = Connections(headers, self._follow)
        self._idle, self._open = self._connections.idle, self._connections.open
        self._opening_spares: asyncio.Task[None] | None = None
        self._session: Session | None = None
        self.probe_headers = ""
        """Header lines for the router's own requests, which a gateway may require."""

    @property
    def in_use(self) -> bool:
        return len(self._open) > len(self._idle)

    def post(
        self, path: str, body: bytes, headers: str, timeout: float, on_stream: OnStream | None
    ) -> Exchange:
        """Starts a POST. `headers` are whole lines, and `on_stream` gets a 200 event stream."""
        request = self._target(path), headers, body
        return self._send(Exchange(self._loop.create_future(), request, on_stream, timeout))

    async def get(self, path: str, timeout: float) -> tuple[int, bytes]:
        exchange = await self.fetch(path, None, self.probe_headers, timeout)
        return exchange.status, exchange.body

    async def fetch(self, path: str, body: bytes | None, headers: str, timeout: float) -> Exchange:
        """Runs an idempotent request to its end, within `timeout` seconds in all."""
        request = self._target(path), headers, body
        exchange = self._send(Exchange(self._loop.create_future(), request, None, math.inf))
        try:
            async with asyncio.timeout(timeout):
                await exchange.done
        except TimeoutError:
            raise Silent(f"No answer within {timeout:g} s.") from None
        except StaleConnection:
            return await self.fetch(path, body, headers, timeout)  # on a new connection
        finally:
            exchange.close()
        return exchange

    def sweep(self, now: float) -> None:
        for connection in list(self._open):
            connection.check_silence(now)

    def keep_spare(self, count: int) -> None:
        """Opens idle plain connections, so that a burst of requests need not wait to connect."""
        if not self._tls and (self._opening_spares is None or self._opening_spares.done()):
            missing = count - len(self._idle)
            self._opening_spares = None if missing <= 0 else asyncio.create_task(self._add(missing))

    async def _add(self, count: int) -> None:
        with contextlib.suppress(OSError, UnicodeError):  # a request will report the cause
            async with asyncio.timeout(CONNECT_SECONDS):
                for _ in range(count):
                    (await self._open_connection()).park()

    def decoded_within(self, seconds: float, now: float) -> bool:
        return any(connection.decoded_within(seconds, now) for connection in self._open)

    def stalled_streams(self, seconds: float, now: float) -> int:
        """The number of streams that have been silent for `seconds`.

        A stream that awaits its first token is only queued if the engine is decoding others.
        """
        at_work = self.decoded_within(seconds, now)
        silent = (c for c in self._open if c.streaming and c.silence(now) >= seconds)
        return sum(connection.has_output or not at_work for connection in silent)

    def fail_silent(self, seconds: float, now: float) -> None:
        """Gives up on every exchange, if the engine has sent no token for `seconds`."""
        if not self.decoded_within(seconds, now):
            for connection in list(self._open):
                connection.fail(Disconnected("The engine has stopped answering."))

    def drop_idle(self) -> None:
        """Closes the idle connections, which a load balancer has each tied to one engine."""
        for connection in list(self._idle):
            connection.drop()

    def close(self) -> None:
        if self._opening_spares:
            self._opening_spares.cancel()
        for connection in list(self._open):
            connection.fail(Disconnected("The router closed the connection."))
        if self._session:
            self._session.close()
            self._session = None

    def _target(self, path: str) -> str:
        return self._prefix + (path.removeprefix("/v1") if self.path_is_versioned else path)

    def _follow(self, exchange: Exchange, location: str) -> None:
        if exchange.status == 303:
            exchange.request = *exchange.request[:2], None
        exchange.status, exchange.retry_after = 0, None
        self._open_session().send(exchange, location)

    def _open_session(self) -> "Session":
        if self._session is None:
            # A fleet of plain endpoints is spared the time and memory that aiohttp takes to load.
            from crossdock_backends.session import Session

            host, headers = self._address[0], self._connections.headers
            self._session = Session(self._base, host, headers, self._tls, self._proxy, self._open)
        return self._session

    def _send(self, exchange: Exchange) -> Exchange:
        if self._tls:
            self._open_session().send(exchange)
            return exchange
        while self._idle:
            connection = self._idle.popitem()[0]
            if connection.usable:
                connection.send(exchange)
                return exchange
        exchange.connecting = self._loop.create_task(self._connect(exchange))
        return exchange

    async def _connect(self, exchange: Exchange) -> None:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                connection = await self._open_connection()
        except (OSError, UnicodeError) as error:
            exchange.connecting = None
            cause = getattr(error, "strerror", None) or str(error) or "timed out"
            exchange.fail(cannot_connect(cause, error))
            return
        exchange.connecting = None
        if connection.usable:
            connection.send(exchange)
        else:
            exchange.fail(Unreachable("The engine closed the connection at once."))

    async def _open_connection(self) -> Connection:
        transport, connection = await self._loop.create_connection(
            lambda: Connection(self._connections), *self._address
        )
        if connection.usable:
            enable_keepalive(transport.get_extra_info("socket"))
        return connection
