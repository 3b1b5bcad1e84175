import asyncio
import contextlib
import re

import pytest

from support.stack import chat, keyed, policy
from support.waiting import until

TENANTS = {"a": keyed("a")}
MODELS = b"GET /v1/models HTTP/1.1\r\nhost: x\r\nauthorization: Bearer a\r\n\r\n"


@pytest.mark.parametrize(
    ("limit", "value", "sent"),
    [
        ("keyless_connections", 8, b""),
        ("keyless_bytes", 8 * 51_000, b"GET / HTTP/1.1\r\nx: " + b"a" * 50_000),
    ],
    ids=["connections", "bytes"],
)
async def test_callers_with_no_key_make_way_and_tenants_stay(stack, engine, limit, value, sent):
    stack.use_limits(**{limit: value})
    front = await stack.router(policy(engine, tenants=TENANTS))

    async def connect(data):
        reader, writer = await asyncio.open_connection(*front.router.http_address)
        stack.cleanup.callback(writer.close)
        writer.write(data)
        return reader, writer

    reader, writer = await connect(MODELS)
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
    strangers = [await connect(sent) for _ in range(40)]
    with contextlib.suppress(ConnectionResetError):
        assert await asyncio.wait_for(strangers[0][0].read(), 5) == b""
    await until(lambda: len(front.router.http.connections) == 9)
    writer.write(MODELS)
    assert (await reader.readline()).startswith(b"HTTP/1.1 200")
    assert (await front.post(chat("hi"), authorization="Bearer a")).status == 200


async def test_a_burst_may_fill_what_the_descriptors_can_serve(stack, engine, monkeypatch):
    monkeypatch.setattr("crossdock_router.edges.http.keyless.connection_share", lambda: 10)
    front = await stack.router(policy(engine, tenants=TENANTS))

    async def connect(count):
        made = [await asyncio.open_connection(*front.router.http_address) for _ in range(count)]
        for _, writer in made:
            stack.cleanup.callback(writer.close)
        return made

    for reader, writer in await connect(18):
        writer.write(MODELS)
        assert (await reader.readline()).startswith(b"HTTP/1.1 200")
    silent = await connect(30)
    assert await asyncio.wait_for(silent[19][0].read(), 5) == b""
    await until(lambda: len(front.router.http.connections) == 18 + 10)
