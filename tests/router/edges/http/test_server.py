import asyncio
import json

import pytest
from aiohttp import web

from crossdock_router.timings import Timings
from support.engine import EVENTS, chunk, event
from support.stack import chat, policy
from support.waiting import until

BODY = json.dumps(chat("raw bytes")).encode()


def head(*lines, length=None, version="1.1"):
    framing = [] if length is None else [f"content-length: {length}"]
    start = f"POST /v1/chat/completions HTTP/{version}"
    return "\r\n".join([start, "host: x", *lines, *framing, "", ""]).encode()


async def connect(front):
    return await asyncio.open_connection(*front.router.http_address)


async def read_response(reader):
    lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines[1:] if line)
    return int(lines[0].split()[1]), json.loads(
        await reader.readexactly(int(headers["content-length"]))
    )


async def exchange(front, *pieces):
    reader, writer = await connect(front)
    for piece in pieces:
        writer.write(piece)
        await writer.drain()
    try:
        return await read_response(reader)
    finally:
        writer.close()


@pytest.mark.parametrize(
    "pieces",
    [
        [head("transfer-encoding: chunked"), b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)],
        [head("connection: Upgrade, HTTP2-Settings", "upgrade: h2c", length=len(BODY)) + BODY],
        [head(length=len(BODY), version="1.0"), BODY],
        [bytes([byte]) for byte in head(length=len(BODY)) + BODY],
    ],
    ids=["chunked", "java offers HTTP/2", "HTTP/1.0", "a byte at a time"],
)
async def test_ordinary_clients_are_understood(front, pieces):
    status, answer = await exchange(front, *pieces)
    assert (status, answer["choices"][0]["message"]["content"]) == (200, "raw bytes")


async def test_pipelined_requests_are_answered_in_order(front):
    reader, writer = await connect(front)
    bodies = [json.dumps(chat(f"call {n}")).encode() for n in range(40)]
    writer.write(b"".join(head(length=len(body)) + body for body in bodies))
    for number in range(40):
        answer = (await read_response(reader))[1]
        assert answer["choices"][0]["message"]["content"] == f"call {number}"
    writer.close()


async def test_expect_100_continue_is_honoured(front):
    reader, writer = await connect(front)
    writer.write(head("expect: 100-continue", length=len(BODY)))
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(BODY)
    assert (await read_response(reader))[0] == 200
    writer.close()


@pytest.mark.parametrize(
    ("request_bytes", "status", "cause"),
    [
        (b"\x16\x03\x01 not http\r\n\r\n", 400, "Bad HTTP"),
        (head("transfer-encoding: chunked", length=5), 400, "Bad HTTP"),
        (head("x-big: " + "a" * 70_000, length=0), 431, "64 KiB"),
        (b"GET / HTTP/1.1\r\nx-big: " + b"a" * 200_000, 431, "64 KiB"),
        (head(length=10**10), 413, "64 MiB"),
        (head(length=4) + b"{bad", 400, "not valid JSON"),
        (head(length=2) + b"[]", 400, "Expected `object`"),
        (head(length=12) + b'{"model": 5}', 400, "$.model"),
        (head(length=200_005) + b'{"a":' + b"[" * 200_000, 400, "nested too deeply"),
        (head("x-crossdock-lane: fast", length=len(BODY)) + BODY, 400, "'interactive' or 'batch'"),
        (head("x-crossdock-deadline: soon", length=len(BODY)) + BODY, 400, "x-crossdock-deadline"),
        (head("x-crossdock-labels: a=1,b", length=len(BODY)) + BODY, 400, "'b' is not key=value"),
        (head("x-crossdock-pool: nope", length=len(BODY)) + BODY, 400, "gpu"),
        (b"GET /v1/chat/completions HTTP/1.1\r\nhost: x\r\n\r\n", 405, "takes POST"),
        (b"POST /chat/completions HTTP/1.1\r\nhost: x\r\n\r\n", 404, "should end in /v1"),
        (b"GET /v1/files/..%2f..%2fstore HTTP/1.1\r\nhost: x\r\n\r\n", 404, "no file"),
        (b"GET /v1/batches?limit=0 HTTP/1.1\r\nhost: x\r\n\r\n", 400, "from 1 to 100"),
        (b"POST /v1/files HTTP/1.1\r\nhost: x\r\n\r\n", 400, "multipart"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_gets_its_cause_in_openais_shape(front, request_bytes, status, cause):
    got, answer = await exchange(front, request_bytes)
    assert got == status
    assert cause in answer["error"]["message"]
    assert set(answer["error"]) == {"message", "type", "param", "code"}


async def test_a_large_body_passes_and_an_endless_one_is_refused(stack, engine):
    stack.use_limits(body_bytes=5 * 2**20)
    front = await stack.router(policy(engine))
    assert (await front.post(chat("hi", padding="x" * 5_000_000))).status == 200
    piece = b"%x\r\n%b\r\n" % (2**16, b" " * 2**16)
    assert (await exchange(front, head("transfer-encoding: chunked"), *[piece] * 128))[0] == 413


@pytest.mark.parametrize("sent", [b"POST /v1/chat", head(length=50) + b"{"])
@pytest.mark.full
async def test_a_client_that_stalls_mid_request_is_told_so(stack, engine, sent):
    stack.use_timings(slow_client=0.1)
    front = await stack.router(policy(engine))
    assert (await exchange(front, sent))[0] == 408


async def test_a_slow_reader_holds_back_only_its_own_stream(front, engine):
    written = 0

    async def floods(request, body):
        nonlocal written
        if not body.get("stream"):
            return
        response = web.StreamResponse(headers=EVENTS)
        await response.prepare(request)
        while True:
            await response.write(event(chunk("x" * 60_000)))
            written += 60_000
            await asyncio.sleep(0)

    engine.script = floods
    reader, writer = await connect(front)
    body = json.dumps(chat("hi", stream=True)).encode()
    writer.write(head(length=len(body)) + body)

    async def engine_is_held_back():
        before = written
        for _ in range(20):
            assert (await front.post(chat("others go on"))).status == 200
        return 0 < before == written

    await until(engine_is_held_back)
    stalled_at = written
    assert stalled_at < 40e6
    await reader.readexactly(stalled_at)
    await until(lambda: written > stalled_at)
    front.router.http.timings = Timings(slow_client=0.1)
    await until(lambda: engine.aborted == 1)
    writer.close()


async def test_a_request_id_is_kept_only_if_it_is_safe_to_repeat(front, engine):
    kept = await front.post(chat("hi"), x_request_id="trace-42")
    assert kept.headers["x-request-id"] == engine.seen[0].headers["x-request-id"] == "trace-42"
    replaced = await front.post(chat("hi"), x_request_id="two words")
    assert replaced.headers["x-request-id"].startswith("req_")
