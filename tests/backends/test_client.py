import asyncio
import base64
import contextlib
import gzip

import pytest
from aiohttp import web

from crossdock_backends.client import Origin
from crossdock_backends.failures import (
    Disconnected,
    EngineFailure,
    Silent,
    StaleConnection,
    Unreachable,
)
from crossdock_backends.proxy import proxy_for
from support.certificates import Certificates
from support.waiting import free_port, until


@pytest.fixture
def serve(stack):
    async def serve(handler, tls=None):
        runner = web.ServerRunner(web.Server(handler))
        await runner.setup()
        stack.cleanup.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        return runner.addresses[0][1]

    return serve


async def post(url, body=b"{}", **options):
    origin = Origin(url, key="sk-pool", **options)
    exchange = origin.post("/start", body, "", 5, None)
    try:
        await exchange.done
    finally:
        exchange.close()
        origin.close()
    return exchange.status, exchange.body.decode()


async def echo(request):
    said = request.method, request.raw_path, request.headers["authorization"], await request.text()
    return web.Response(text=" ".join(said))


def redirecting(status, location):
    async def handle(request):
        if request.path != "/start":
            return await echo(request)
        return web.Response(status=status, headers={"location": location}, text="moved")

    return handle


@pytest.fixture(params=["http", "https"])
def scheme(request):
    return request.param


@pytest.fixture
def connect(stack, serve, scheme, tmp_path):
    """Serves a handler, and returns a client for it, as for an address resolved from a name."""
    certificates = Certificates(tmp_path, "engine.localhost")

    async def connect(handler):
        port = await serve(handler, certificates.server_context if scheme == "https" else None)
        url, tls = f"{scheme}://127.0.0.1:{port}", certificates.client_context
        origin = Origin(url, key="sk-pool", tls=tls, host_name="engine.localhost")
        stack.cleanup.callback(origin.close)
        return origin

    return connect


async def answer(origin, on_stream=None):
    exchange = origin.post("/start", b"{}", "x-request-id: 7\r\n", 5, on_stream)
    with contextlib.closing(exchange):
        await exchange.done
    return exchange


async def start_stream(request):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    await response.write(b"data: 1\n\n")
    return response


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_a_redirect_within_the_origin_is_followed(connect, status):
    exchange = await answer(await connect(redirecting(status, "Next one?t=1#part")))
    method, body = ("GET", "") if status == 303 else ("POST", "{}")
    expected = f"{method} /Next%20one?t=1 Bearer sk-pool {body}"
    assert (exchange.status, exchange.body.decode()) == (200, expected)


async def test_a_redirect_to_the_endpoints_name_stays_on_its_address(connect, scheme):
    async def handle(request):
        if request.path == "/start":
            return web.Response(status=307, headers={"location": f"{scheme}://{request.host}/b"})
        return web.Response(text=f"{request.url.host} {request.headers['x-request-id']}")

    assert (await answer(await connect(handle))).body == b"engine.localhost 7"


async def test_a_redirect_to_another_origin_or_in_a_circle_fails_with_its_cause(
    serve, connect, scheme
):
    reached = []
    other = f"127.0.0.1:{await serve(reached.append)}/x"
    for start in ("//", "ftp://"):
        with pytest.raises(EngineFailure, match=f"another origin, \\w+://{other}\\. "):
            await answer(await connect(redirecting(307, f"{start}{other}?token=secret")))
    assert not reached
    with pytest.raises(EngineFailure, match="20 times"):
        await answer(await connect(redirecting(307, "/start")))


async def test_it_asks_for_no_compression_and_says_so_if_it_gets_some(connect):
    async def compresses(request):
        assert request.headers["accept-encoding"] == "identity"
        return web.Response(body=gzip.compress(b"{}"), headers={"content-encoding": "gzip"})

    with pytest.raises(EngineFailure, match="in gzip"):
        await answer(await connect(compresses))


async def test_a_refusal_keeps_its_body_and_retry_after(connect):
    async def refuses(request):
        return web.Response(status=429, headers={"Retry-After": "3"}, text="later")

    exchange = await answer(await connect(refuses))
    assert (exchange.status, exchange.retry_after, exchange.body) == (429, 3, b"later")


@pytest.mark.parametrize("end", ["closed", "silent"])
async def test_giving_up_on_a_stream_closes_its_connection(connect, end):
    transports, pieces = [], []

    async def stalls(request):
        transports.append(request.transport)
        response = await start_stream(request)
        await until(transports[0].is_closing)
        return response

    origin = await connect(stalls)
    exchange = origin.post("/", b"{}", "", 5, lambda piece: not pieces.append(piece))
    await until(lambda: pieces)
    origin.sweep(0)
    assert origin.in_use and origin.decoded_within(1, 0) and origin.stalled_streams(4, 4) == 1
    if end == "closed":
        exchange.close()
    else:
        origin.sweep(5)
        with pytest.raises(Silent):
            await exchange.done
    await until(lambda: transports[0].is_closing() and not origin.in_use)
    assert pieces == [b"data: 1\n\n"]


async def test_a_paused_stream_holds_the_engine_back_and_does_not_time_out(connect):
    transports, sizes, chunk = [], [], b"x" * 2**20

    async def floods(request):
        transports.append(request.transport)
        response = await start_stream(request)
        for _ in range(32):
            await response.write(chunk)
        return response

    def pause_once(piece):
        exchange.set_paused(not sizes)
        sizes.append(len(piece))
        return True

    origin = await connect(floods)
    exchange = origin.post("/", b"{}", "", 5, pause_once)
    await until(lambda: sizes and transports[0].get_write_buffer_size())
    origin.sweep(0)
    origin.sweep(60)
    assert len(sizes) == 1
    exchange.set_paused(False)
    await exchange.done
    assert sum(sizes) == 32 * len(chunk) + len(b"data: 1\n\n")


async def test_a_broken_connection_is_stale_only_if_reused_and_unanswered(connect):
    script = iter(["drop", "answer", "drop", "answer", "cut"])

    async def handle(request):
        await request.read()
        step = next(script)
        response = await start_stream(request) if step == "cut" else web.Response(text="{}")
        if step != "answer":
            request.transport.close()
        return response

    origin, outcomes = await connect(handle), []
    for _ in range(5):
        try:
            outcomes.append((await answer(origin, bool)).status)
        except EngineFailure as failure:
            outcomes.append(type(failure))
    assert outcomes == [Disconnected, 200, StaleConnection, 200, Disconnected]


async def test_an_error_of_the_streams_reader_reaches_the_caller(connect):
    with pytest.raises(ZeroDivisionError):
        await answer(await connect(start_stream), lambda piece: 1 / 0)


async def test_a_closed_port_is_unreachable(scheme):
    with pytest.raises(Unreachable, match="Cannot connect"):
        await post(f"{scheme}://127.0.0.1:{free_port()}")


async def test_a_certificate_for_another_name_is_refused(serve, tmp_path):
    certificates = Certificates(tmp_path)
    url = f"https://127.0.0.1:{await serve(echo, certificates.server_context)}"
    with pytest.raises(Unreachable, match="certificate"):
        await post(url, tls=certificates.client_context, host_name="other.localhost")


@pytest.fixture
async def proxy(stack):
    """It takes every name for loopback."""

    async def pipe(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def tunnel(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if base64.b64encode(b"me:pass/word") not in head or b"sk-pool" in head:
            writer.write(b"HTTP/1.1 407 Who?\r\n\r\n")
            writer.close()
            return
        port = int(head.split()[1].removeprefix(b"engine.localhost:"))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.0 200 Connection established\r\n\r\n")
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    server = await asyncio.start_server(tunnel, "127.0.0.1", 0)
    stack.cleanup.callback(server.close)
    return f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def test_https_goes_through_the_proxy_whose_password_is_never_told(
    serve, proxy, tmp_path, monkeypatch
):
    certificates = Certificates(tmp_path, "engine.localhost")
    url = f"https://engine.localhost:{await serve(echo, certificates.server_context)}"
    options = {
        "tls": certificates.client_context,
    }
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("https_proxy", f"http://me:pass%2Fword@{proxy}")
    assert await post(url, **options) == (200, "POST /start Bearer sk-pool {}")
    with pytest.raises(EngineFailure, match="certificate"):
        await post(url)
    for password, cause in (("hunter2", "answered 407"), ("1/hunter2", "percent-encode")):
        monkeypatch.setenv("https_proxy", f"http://me:{password}@{proxy}")
        with pytest.raises(Unreachable, match=cause) as failure:
            await post(url, **options)
        assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    ("host", "listed", "direct"),
    [
        ("api.example.com", "other.com, .example.com", True),
        ("example.com", "*.example.com", True),
        ("badexample.com", "example.com", False),
        ("example.com", "EXAMPLE.com:443", True),
        ("example.com", "example.com:8443", False),
        ("10.1.2.3", "10.0.0.0/8", True),
        ("fd00::1", "[fd00::1]:443", True),
        ("example.com", "*", True),
        ("127.0.0.1", "", True),
    ],
)
def test_no_proxy(monkeypatch, host, listed, direct):
    monkeypatch.setenv("https_proxy", "http://proxy:1")
    monkeypatch.setenv("no_proxy", listed)
    assert (proxy_for(host, 443, None) is None) == direct
