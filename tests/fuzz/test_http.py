"""Our HTTP server beside h11, the protocol code of Uvicorn and Hypercorn, on the same bytes."""

import asyncio
import contextlib
import json
import re
from unittest.mock import Mock

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossdock_backends.client import Origin
from crossdock_backends.failures import EngineFailure
from crossdock_router.edges.http.server import HttpServer, _CallerConnection
from crossdock_router.errors import RouterError
from crossdock_router.limits import Limits
from crossdock_router.timings import Timings
from support.fuzzing import cut, cuts, damaged

FIELDS = (
    *(b"content-length: 3\r\n", b"transfer-encoding: chunked\r\n", b"host: y\r\n"),
    *(b"transfer-encoding: gzip\r\n", b"connection: close\r\n", b"expect: 100-continue\r\n"),
    *(b"connection: upgrade\r\nupgrade: h2c\r\n", b"0\r\n\r\n", b"HTTP/1.0", b"HTTP/2.0"),
)


@st.composite
def framed(draw):
    pieces = draw(st.lists(st.sampled_from([b"a", b"\r\n", b"GET / HTTP/1.1\r\n\r\n"]), max_size=3))
    if draw(st.booleans()):
        return b"Content-Length: %d\r\n\r\n%b" % (len(b"".join(pieces)), b"".join(pieces))
    extension = draw(st.sampled_from([b"", b";a=b", b';a="b"']))
    chunks = b"".join(b"%x%b\r\n%b\r\n" % (len(piece), extension, piece) for piece in pieces)
    trailer = draw(st.sampled_from([b"", b"x-sum: 1\r\n"]))
    return b"Transfer-Encoding: chunked\r\n\r\n%b0\r\n%b\r\n" % (chunks, trailer)


request = st.builds(
    lambda *parts: b"%b %b HTTP/1.1\r\nHost: x\r\n%b%b" % parts,
    st.sampled_from([b"GET", b"POST", b"DELETE", b"OPTIONS"]),
    st.sampled_from([b"/", b"/a/b?c=d", b"http://x/a", b"/%41"]),
    st.sampled_from([b"", b"x-a:\tb \r\n", b"x-a:\r\n", FIELDS[5], FIELDS[6]]),
    framed(),
)
requests = st.lists(request, min_size=1, max_size=3).map(b"".join)


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


async def settle():
    for _ in range(12):
        await asyncio.sleep(0)


class Wire:
    """A transport whose reads end exactly where the test says."""

    def __init__(self):
        self.sent, self.closed = b"", False
        self.pause_reading = self.resume_reading = self.set_write_buffer_limits = lambda *_: None

    def write(self, data):
        self.sent += data

    def close(self):
        self.closed = True

    abort = write_eof = close

    def is_closing(self):
        return self.closed

    def can_write_eof(self):
        return True

    def get_extra_info(self, name):
        return Mock()

    def get_write_buffer_size(self):
        return 0


async def ours(pieces):
    """The requests that reach a handler whole."""
    taken, crashes = [], []

    async def handle(http):
        try:
            if http.refusal:
                raise http.refusal
            body = b"".join([chunk async for chunk in http.chunks()])
        except RouterError as error:
            http.respond_json(error.as_openai(), error.status.http)
        else:
            taken.append((http.method, body))
            http.respond(200, json.dumps(http.path).encode())

    asyncio.get_running_loop().set_exception_handler(lambda _, context: crashes.append(context))
    connection, wire = (
        _CallerConnection(HttpServer(handle, lambda _: True, Timings(), Limits())),
        Wire(),
    )
    connection.connection_made(wire)
    for piece in pieces:
        if not wire.closed:
            connection.data_received(piece)
            await settle()
    connection.connection_lost(None)
    await settle()
    assert not crashes and b"callback" not in wire.sent
    assert wire.sent.count(b"HTTP/1.1 200 OK\r\n") == len(taken)
    return taken


def theirs(data):
    """The requests that h11 takes, and why it then stopped."""
    server, taken = h11.Connection(h11.SERVER), []
    server.receive_data(data)
    try:
        while (event := server.next_event()) not in (h11.NEED_DATA, h11.ConnectionClosed()):
            if isinstance(event, h11.Request):
                method, body = event.method.decode(), b""
            elif isinstance(event, h11.Data):
                body += event.data
            elif isinstance(event, h11.EndOfMessage):
                taken.append((method, body))
                server.send(h11.Response(status_code=400, headers=[("content-length", "0")]))
                server.send(h11.EndOfMessage())
                if server.our_state is h11.MUST_CLOSE:
                    return taken, "closed"
                server.start_next_cycle()
    except h11.RemoteProtocolError as error:
        return taken, str(error)
    return taken, ""


# What RFC 9112 lets a server take, and h11 does not: empty lines before a request, more spaces in
# its first line, HTTP/1.0's keep-alive, and any number of zeros before a length.
LENIENT = re.compile("no request line|illegal request line|closed")


@given(requests, cuts)
def test_valid_requests_are_read_as_h11_reads_them(run, data, places):
    assert run(ours(cut(data, places))) == theirs(data)[0] != []


@given(damaged(requests, FIELDS), cuts)
def test_damaged_requests_are_refused_or_read_as_h11_reads_them(run, data, places):
    taken, (expected, stop) = run(ours([data])), theirs(data)
    assert taken[: len(expected)] == expected[: len(taken)]
    assert len(taken) <= len(expected) or LENIENT.match(stop), stop
    assert run(ours(cut(data, places))) == taken


answers = st.builds(
    lambda *parts: b"%bHTTP/1.1 %b\r\n%b%b" % parts,
    st.sampled_from([b"", b"HTTP/1.1 103 Early Hints\r\ncontent-type: text/event-stream\r\n\r\n"]),
    st.sampled_from([b"200 OK", b"429 Later"]),
    st.sampled_from(
        [b"", b"retry-after: Sun, 06 Nov 2094 08:49:37 GMT\r\n", b"retry-after: 3\r\n"]
    ),
    framed(),
)


async def received(pieces):
    origin, wire = Origin("http://127.0.0.1:1"), Wire()

    async def connect(factory, *_, **__):
        connect.protocol = factory()
        connect.protocol.connection_made(wire)
        return wire, connect.protocol

    origin._loop = Mock(wraps=origin._loop, create_connection=connect)
    exchange = origin.post("/", b"", "", 1, lambda _: True)
    await settle()
    for piece in pieces:
        if not wire.closed:
            connect.protocol.data_received(piece)
    connect.protocol.connection_lost(None)
    try:
        await exchange.done
    except EngineFailure:
        return None
    finally:
        exchange.close()
    return exchange.status, exchange.body


def h11_received(data):
    client, status, body = h11.Connection(h11.CLIENT), 0, b""
    client.send(h11.Request(method="GET", target="/", headers=[("host", "x")]))
    client.receive_data(data)
    client.receive_data(b"")
    with contextlib.suppress(h11.RemoteProtocolError):
        while not isinstance(event := client.next_event(), h11.EndOfMessage):
            status = getattr(event, "status_code", status)
            body += getattr(event, "data", b"")
        return status, body
    return None


@given(answers, cuts)
def test_the_client_reads_valid_answers_as_h11_does(run, data, places):
    assert run(received(cut(data, places))) == h11_received(data) is not None


@given(damaged(answers, FIELDS), cuts)
def test_the_client_fails_on_a_damaged_answer_or_reads_it_as_h11_does(run, data, places):
    got, expected = run(received(cut(data, places))), h11_received(data)
    assert got is None or expected is None or got == expected
