"""What RFC 9110 and 9112 ask of a server."""

import asyncio
import re
from email.utils import parsedate_to_datetime

import pytest

from crossdock_router.settings import web_origin
from support.stack import job_file, policy

HEALTH = b"GET /healthz HTTP/1.1\r\nhost: x\r\n\r\n"
CHUNKED = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n"
LAST = b"GET /healthz HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n"


def get(target, *lines):
    return b"\r\n".join([b"GET %b HTTP/1.1" % target, b"host: x", *lines, b"\r\n"])


CASES = {
    "absolute form": (get(b"HTTP://x:80/v1/models?a=b"), [200, 200]),
    "escaped letters": (get(b"/v1/%6Dodels"), [200, 200]),
    "head": (b"HEAD /v1/models HTTP/1.1\r\nhost: x\r\n\r\n", [200, 200]),
    "options": (b"OPTIONS * HTTP/1.1\r\nhost: x\r\n\r\n", [200, 200]),
    "zeros before a limit": (get(b"/v1/batches?limit=000000001999"), [400, 200]),
    "zeros before a length": (
        CHUNKED.replace(
            b"transfer-encoding: chunked", b"content-length: %b9999999999" % (b"0" * 5000)
        ),
        [413],
    ),
    "no host": (b"GET /healthz HTTP/1.1\r\n\r\n", [400]),
    "two hosts": (get(b"/healthz", b"host: y"), [400]),
    "another version": (b"GET /healthz HTTP/2.0\r\nhost: x\r\n\r\n", [400]),
    "chunks in 1.0": (CHUNKED.replace(b"1.1", b"1.0") + b"0\r\n\r\n", [400]),
    "a transfer coding": (CHUNKED.replace(b"chunked", b"gzip, chunked") + b"0\r\n\r\n", [501]),
    "a content coding": (get(b"/healthz", b"content-encoding: gzip"), [415]),
    "connect": (b"CONNECT x:1 HTTP/1.1\r\nhost: x\r\n\r\n", [501]),
    "a long target": (get(b"/" + b"a" * 70_000), [414]),
    "many fields": (get(b"/healthz", *[b"a:"] * 3000), [431]),
    "a long trailer": (CHUNKED + b"0\r\nx: " + b"a" * 2**23 + b"\r\n\r\n", [431]),
    "many trailers": (CHUNKED + b"0\r\n" + b"x: a\r\n" * 3000 + b"\r\n", [431]),
    "a long extension": (CHUNKED + b"1;" + b"a" * 2**20 + b"\r\n", [431]),
    "a bad chunk": (CHUNKED + b"zz\r\n", [400]),
    "a bad request after a good one": (HEALTH + b"nonsense\r\n\r\n", [200, 400]),
    "a long pipeline": (HEALTH * 300, [200] * 256),
    "a fault behind an upgrade": (
        get(b"/healthz", b"connection: upgrade", b"upgrade: h2c", b"content-encoding: br"),
        [415],
    ),
    "an upgrade in 1.0": (
        b"GET /healthz HTTP/1.0\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n",
        [200],
    ),
}


async def test_each_request_gets_the_status_that_the_rfcs_give_it(front):
    got = {}
    for name, (data, _) in CASES.items():
        reader, writer = await asyncio.open_connection(*front.router.http_address)
        writer.write(data + LAST)
        answers = await asyncio.wait_for(reader.read(), 20)
        got[name] = [int(status) for status in re.findall(rb"HTTP/1.1 (\d{3}) ", answers)]
        writer.close()
    assert got == {name: statuses for name, (_, statuses) in CASES.items()}


async def test_head_of_a_streamed_file_has_a_date_and_no_body(front):
    file = await front.openai.files.create(file=("a.jsonl", job_file(["a"])), purpose="batch")
    reader, writer = await asyncio.open_connection(*front.router.http_address)
    writer.write(b"HEAD /v1/files/%b/content HTTP/1.1\r\nhost: x\r\n\r\n" % file.id.encode() + LAST)
    head, following, _ = (await reader.read()).decode().split("\r\n\r\n")
    writer.close()
    assert head.startswith("HTTP/1.1 200") and following.startswith("HTTP/1.1 200")
    assert parsedate_to_datetime(re.search("date: (.*)", head)[1]).tzinfo


@pytest.mark.parametrize(
    ("origins", "allowed"),
    [
        ((), None),
        (("https://b.test",), None),
        (("https://a.test",), "https://a.test"),
        (("*",), "*"),
    ],
)
async def test_only_the_named_origins_may_call_from_a_page(stack, engine, origins, allowed):
    front = await stack.router(policy(engine), cors_origin=origins)
    asked = {"origin": "https://a.test", "access-control-request-method": "POST"}
    before = await front.request("OPTIONS", "/v1/chat/completions", headers=asked)
    failed = await front.post([], origin="https://a.test")
    assert (before.status, failed.status) == (200, 400)
    for answer in (before, failed):
        assert answer.headers.get("access-control-allow-origin") == allowed
    assert ("authorization" in before.headers.get("access-control-allow-headers", "")) == bool(
        allowed
    )


def test_an_origin_is_read_as_a_browser_writes_it():
    assert web_origin("HTTPS://App.test:443/") == "https://app.test"
    assert web_origin("http://[::1]:8080") == "http://[::1]:8080"
    with pytest.raises(ValueError, match="SCHEME://HOST"):
        web_origin("https://app.test/page")
