"""The client of one endpoint: it opens connections, keeps them alive and follows redirects."""

import asyncio
import contextlib
import math
import re
import ssl
import string
from urllib.parse import quote, urljoin, urlsplit

from crossdock_backends.connection import Connection, Connections, Exchange, OnStream
from crossdock_backends.failures import (
    Disconnected,
    EngineFailure,
    Silent,
    StaleConnection,
    Unreachable,
)
from crossdock_backends.proxy import open_tunnel, proxy_for
from crossdock_backends.urls import printable

CONNECT_SECONDS = 5.0
_MOST_REDIRECTS = 20
_VERSION = re.compile(r"/v[0-9]+[a-z0-9]*$")


def _origin_of(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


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
        headers = f"host: {host}\r\nuser-agent: crossdock\r\naccept-encoding: identity\r\n"
        if key:
            headers += f"authorization: Bearer {key}\r\n"
        self._loop = asyncio.get_running_loop()
        self._connections = Connections(headers, self._follow)
        self._idle, self._open = self._connections.idle, self._connections.open
        self._opening_spares: asyncio.Task[None] | None = None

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
        exchange = await self.fetch(path, None, "", timeout)
        return exchange.status, exchange.body

    async def fetch(self, path: str, body: bytes | None, headers: str, timeout: float) -> Exchange:
        """A whole exchange of the router's own, which does no harm if it runs twice."""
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
        """Opens idle connections ahead of a burst of requests, which would all wait to connect."""
        if self._opening_spares is None or self._opening_spares.done():
            missing = count - len(self._idle)
            self._opening_spares = None if missing <= 0 else asyncio.create_task(self._add(missing))

    async def _add(self, count: int) -> None:
        with contextlib.suppress(OSError, UnicodeError):  # a request will report the cause
            async with asyncio.timeout(CONNECT_SECONDS):
                for _ in range(count):
                    (await self._open_connection()).park()

    def wrote_within(self, seconds: float, now: float) -> bool:
        return any(connection.wrote_within(seconds, now) for connection in self._open)

    def stalled_streams(self, seconds: float, now: float) -> int:
        """Those silent for so long. One may wait for its first token while others get theirs."""
        at_work = self.wrote_within(seconds, now)
        silent = (c for c in self._open if c.streaming and c.silence(now) >= seconds)
        return sum(connection.has_spoken or not at_work for connection in silent)

    def fail_silent(self, seconds: float, now: float) -> None:
        """Gives up on every exchange, if none has heard from the engine for `seconds`."""
        if all(connection.silence(now) >= seconds for connection in self._open):
            for connection in list(self._open):
                connection.fail(Disconnected("The engine has stopped answering."))

    def close(self) -> None:
        if self._opening_spares:
            self._opening_spares.cancel()
        for connection in list(self._open):
            connection.fail(Disconnected("The router closed the connection."))

    def _target(self, path: str) -> str:
        return self._prefix + (path.removeprefix("/v1") if self.path_is_versioned else path)

    def _follow(self, exchange: Exchange, location: str) -> None:
        """Only within this origin: the key and the prompt were meant for no other."""
        target, headers, body = exchange.request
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
        elif exchange.redirects == _MOST_REDIRECTS:
            exchange.fail(EngineFailure(f"The engine redirected {_MOST_REDIRECTS} times in a row."))
        else:
            parts = urlsplit(url)
            target = (parts.path or "/") + (parts.query and f"?{parts.query}")
            target = quote(target, string.punctuation, "latin-1")
            exchange.request = target, headers, None if exchange.status == 303 else body
            exchange.redirects += 1
            exchange.status, exchange.retry_after = 0, None
            self._send(exchange)

    def _send(self, exchange: Exchange) -> Exchange:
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
            exchange.fail(Unreachable(f"Cannot connect to the engine: {cause}."))
            return
        exchange.connecting = None
        if connection.usable:
            connection.send(exchange)
        else:
            exchange.fail(Unreachable("The engine closed the connection at once."))

    async def _open_connection(self) -> Connection:
        if not (self._proxy and self._tls):
            _, connection = await self._loop.create_connection(
                lambda: Connection(self._connections),
                *self._address,
                ssl=self._tls,
                server_hostname=self._server_name,
            )
            return connection
        tunnel, connection = (
            await open_tunnel(self._proxy, *self._address),
            Connection(self._connections),
        )
        connection.connection_made(tunnel)
        try:
            secured = await self._loop.start_tls(
                tunnel, connection, self._tls, server_hostname=self._server_name
            )
        except BaseException:
            self._open.discard(connection)
            tunnel.abort()
            raise
        connection.secured(secured or tunnel)
        return connection
