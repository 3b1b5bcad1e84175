"""No place that prints a URL prints its password."""

import pytest

from crossdock import Client
from crossdock_backends.urls import with_printable_urls
from crossdock_router.calls.traces import Traces
from crossdock_router.errors import StartupError
from crossdock_router.store.blobs import Blobs
from crossdock_router.store.redis import Redis

PASSWORDS = [f"{start}{mark}hidden" for start in ("hidden", "4242") for mark in "/?#@[,&"]
PASSWORDS += ["a@hidden/hidden", "[hidden]", "hidden?hidden=1"]


def printed(make):
    try:
        return make()
    except (StartupError, ValueError) as error:
        return str(error)


def test_an_exporters_url_that_it_would_log_in_parts_is_refused(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://localhost:hidden/x@127.0.0.1:1")
    assert "Percent-encode" in printed(Traces) and "hidden" not in printed(Traces)


@pytest.mark.parametrize("password", PASSWORDS)
def test_no_part_of_a_password_is_printed(password):
    texts = [
        printed(lambda url=url: Redis(url.format(password)).address)
        for url in (
            "redis://:{}@127.0.0.1:1",
            "rediss://me:{}@127.0.0.1:1/0",
            "redis://127.0.0.1:1?password={}",
            "redis+sentinel://:{}@127.0.0.1:1,127.0.0.1:2/main",
            "unix://:{}@/run/redis.sock",
            ":{}@127.0.0.1:1",
        )
    ]
    texts += [
        printed(lambda: Blobs(f"s3://me:{password}@bucket/a").location),
        printed(lambda: Blobs(f"nope://bucket/a?sig={password}").location),
        printed(lambda: Client(f"https://me:{password}@127.0.0.1:1")),
        with_printable_urls(f"Error in GET https://me:{password}@host/a?sig={password} - failed"),
    ]
    assert [text for text in texts if "hidden" in text or "4242" in text] == []
