"""Sends the requests that need TLS, a proxy or redirects, through aiohttp."""

import asyncio
import socket
import ssl
from types import SimpleNamespace

import aiohttp
from yarl import URL

from crossdock_backends.exchange import (
    ANSWER_TOO_LARGE,
    CONNECT_SECONDS,
    IDLE_SECONDS,
    MAX_ANSWER_BYTES,
    Channel,
    Exchange,
)
from crossdock_backends.failures import Disconnected, EngineFailure, StaleConnection, cannot_connect
from crossdock_backends.keepalive import enable_keepalive
from crossdock_backends.proxy import checked_proxy
from crossdock_backends.urls import printable

_MAX_REDIRECTS = 20
_MAX_HEADER_BYTES = 64 * 1024


class Session:
    """An aiohttp session that reaches only one endpoint.

    `base` is the endpoint's origin as its certificate and its redirects name it, and `address` is
    the host to connect to. Each request is in `channels` while it runs.
    """

    def __init__(
        self,
        base: str,
        address: str,
        headers: str,
        tls: ssl.SSLContext | None,
        proxy: str | None,
        channels: set[Channel],
    ) -> None:
        self._base, self._address, self._headers, self._proxy = base, address, headers, proxy
        self.channels = channels
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_reuseconn.append(_note_reuse)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                ssl=tls or True,
                limit=0,
                keepalive_timeout=IDLE_SECONDS,
                use_dns_cache=False,
                socket_factory=_new_socket,
            ),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_field_size=_MAX_HEADER_BYTES,
            middlewares=[self._stay_on_endpoint],
            trace_configs=[tracing],
        )
        self._closed = asyncio.Event()
        self._closing = asyncio.create_task(self._close_when_asked())

    def send(self, exchange: Exchange, location: str = "") -> None:
        """Starts the exchange, at `location` if its request was redirected there."""
        exchange.channel = _Transfer(self, exchange, location)

    def close(self) -> None:
        self._closed.set()

    async def request(self, transfer: "_Transfer", exchange: Exchange) -> aiohttp.ClientResponse:
        target, extra_headers, body = exchange.request
        lines = (self._headers + extra_headers).split("\r\n")[:-1]
        headers = [(name, value) for name, _, value in (line.partition(": ") for line in lines)]
        if body is not None:
            headers.append(("content-type", "application/json"))
        return await self._session.request(
            "GET" if body is None else "POST",
            URL(self._base + target).join(URL(transfer.location)),
            data=body,
            headers=headers,
            proxy=self._proxy and checked_proxy(self._proxy),
            server_hostname=URL(self._base).raw_host,
            max_redirects=_MAX_REDIRECTS,
            trace_request_ctx=transfer,
        )

    async def _stay_on_endpoint(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Runs before each hop. The key and the prompt must not reach another origin."""
        url, base = request.url, URL(self._base)
        if (url.scheme, url.host, url.port) != (base.scheme, base.host, base.port):
            raise _redirected_away(url)
        request.url = url.with_host(self._address)
        response = await send(request)
        if response.status in (301, 302):
            response.status = 307  # aiohttp would otherwise turn the POST into a GET
        return response

    async def _close_when_asked(self) -> None:
        async with self._session:
            await self._closed.wait()


class _Transfer(Channel):
    """The task that runs one exchange through a session."""

    def __init__(self, session: Session, exchange: Exchange, location: str) -> None:
        super().__init__()
        self.location, self.reused = location, False
        self._session, self._exchange = session, exchange
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self._task = asyncio.create_task(self._run(exchange))
        session.channels.add(self)

    def drop(self) -> None:
        self._detach()
        self._task.cancel()

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        (self._unpaused.clear if paused else self._unpaused.set)()

    def _detach(self) -> None:
        super()._detach()
        self._session.channels.discard(self)

    async def _run(self, exchange: Exchange) -> None:
        try:
            async with await self._request(exchange) as response:
                self._active, self._headers = True, dict(response.raw_headers)
                self._read_head(exchange, response.status)
                await self._read_body(exchange, response.content)
            if exchange.status == 408 and self.reused:
                raise StaleConnection("The engine closed the connection as idle.")
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
            exchange.fail(Disconnected("The engine closed the connection before it finished."))
        except Exception as error:  # The task that awaits the exchange handles it.
            exchange.fail(error)
        else:
            self._detach()
            if not exchange.done.done():
                exchange.done.set_result(None)

    async def _request(self, exchange: Exchange) -> aiohttp.ClientResponse:
        try:
            return await self._session.request(self, exchange)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _failure_before_answer(error, self.reused) from None

    async def _read_body(self, exchange: Exchange, content: aiohttp.StreamReader) -> None:
        body = bytearray()
        async for piece in content.iter_any():
            if not exchange.streamed:
                body += piece
                # Some APIs keep the connection of an unstreamed call alive with blank lines.
                self._active |= not piece.isspace()
                if len(body) > MAX_ANSWER_BYTES:
                    raise EngineFailure(ANSWER_TOO_LARGE)
            elif exchange.on_stream is not None and exchange.on_stream(piece):
                self._active = self.has_output = True
            await self._unpaused.wait()
        exchange.body = bytes(body)


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    enable_keepalive(connection := socket.socket(*address[:3]))
    return connection


async def _note_reuse(session: object, context: SimpleNamespace, parameters: object) -> None:
    context.trace_request_ctx.reused = True


def _redirected_away(url: object) -> EngineFailure:
    return EngineFailure(
        f"The engine redirects to another origin, {printable(str(url))[:200]}. "
        "If that is right, put it in the pool's endpoints."
    )


def _failure_before_answer(error: Exception, reused: bool) -> EngineFailure:
    """Our class for an error of aiohttp, whose own messages may hold a URL's secrets."""
    match error:
        case aiohttp.TooManyRedirects():
            return EngineFailure(f"The engine redirected {_MAX_REDIRECTS} times in a row.")
        case aiohttp.RedirectClientError() | aiohttp.NonHttpUrlClientError():
            return _redirected_away(error.args[0])
        case aiohttp.ClientHttpProxyError():
            cause = f"the proxy of HTTPS_PROXY answered {error.status}"
        case aiohttp.ClientProxyConnectionError():
            cause = f"the proxy of HTTPS_PROXY is unreachable ({error.strerror})"
        case aiohttp.ClientConnectorCertificateError():
            cause = str(error.certificate_error)
        case aiohttp.ClientConnectorError():
            cause = error.strerror or "it closed the connection at once"
        case TimeoutError():
            cause = "timed out"
        case aiohttp.ClientResponseError():
            return EngineFailure("The engine's answer is not valid HTTP.")
        case aiohttp.ClientConnectionError() | OSError():
            kind = StaleConnection if reused else Disconnected
            return kind("The engine closed the connection before it answered.")
        case _:
            cause = "its URL, or one that it redirects to, is not valid"
    return cannot_connect(cause, error)
