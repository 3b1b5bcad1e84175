import asyncio
import base64
import contextlib
import gzip

import pytest
from aiohttp import web

from crossdock_backends.client import Origin
from crossdock_backends.failures import EngineFailure
from crossdock_backends.proxy import proxy_for
from support.certificates import Certificates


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


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_a_redirect_within_the_origin_is_followed(serve, status):
    port = await serve(redirecting(status, "Next one?t=1#part"))
    method, body = ("GET", "") if status == 303 else ("POST", "{}")
    expected = f"{method} /Next%20one?t=1 Bearer sk-pool {body}"
    assert await post(f"http://127.0.0.1:{port}") == (200, expected)


async def test_a_redirect_to_another_origin_or_in_a_circle_fails_with_its_cause(serve):
    reached = []
    other = await serve(reached.append)
    port = await serve(redirecting(307, f"//127.0.0.1:{other}/x?token=secret"))
    with pytest.raises(EngineFailure, match=f"another origin, http://127.0.0.1:{other}/x\\. "):
        await post(f"http://127.0.0.1:{port}")
    assert not reached
    with pytest.raises(EngineFailure, match="20 times"):
        await post(f"http://127.0.0.1:{await serve(redirecting(307, '/start'))}")


async def test_it_asks_for_no_compression_and_says_so_if_it_gets_some(serve):
    async def compresses(request):
        assert request.headers["accept-encoding"] == "identity"
        return web.Response(body=gzip.compress(b"{}"), headers={"content-encoding": "gzip"})

    with pytest.raises(EngineFailure, match="in gzip"):
        await post(f"http://127.0.0.1:{await serve(compresses)}")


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
        with pytest.raises(EngineFailure, match=cause) as failure:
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
