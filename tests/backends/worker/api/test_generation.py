import asyncio

import pytest

from backends.worker.serving import events, until
from crossdock_backends.worker.engine import Load
from crossdock_backends.worker.errors import RequestError

ENDLESS = {"model": "tiny", "prompt": [1, 2], "max_tokens": 50_000}


@pytest.mark.parametrize("stream", [True, False])
async def test_a_hang_up_frees_the_slot_and_its_pages(paper_worker, decoder, stream):
    async def call():
        async with paper_worker.http.post("/v1/completions", json=body) as reply:
            await reply.read()

    body = ENDLESS | {"stream": stream, "n": 6}
    caller = asyncio.create_task(call())
    await until(lambda: len(decoder.steps) > 3)
    caller.cancel()
    await until(
        lambda: paper_worker.engine.load() == Load(cache_tokens=decoder.limits.kv_pages * 16)
    )
    assert len(decoder.steps) < 50_000


async def test_headers_wait_for_the_first_token_so_an_early_failure_has_a_status(
    paper_worker, decoder
):
    decoder.unpaused.clear()
    post = paper_worker.http.post("/v1/completions", json=ENDLESS | {"stream": True})
    caller = asyncio.ensure_future(post)
    await until(decoder.entered.is_set)
    paper_worker.engine.stop(RequestError("Gone.", status=503))
    async with await caller as reply:
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")


async def test_a_failure_in_mid_stream_is_an_error_event_and_not_done(paper_worker):
    async with paper_worker.http.post("/v1/completions", json=ENDLESS | {"stream": True}) as reply:
        paper_worker.engine.stop(RequestError("The device fell over.", status=500))
        *chunks, last = await events(reply)
    assert chunks
    assert last["error"]["message"] == "The device fell over."


async def test_the_priority_field_lets_a_call_pass_a_full_batch(paper_worker):
    batch = ENDLESS | {"stream": True, "n": 4, "priority": 100}
    async with paper_worker.http.post("/v1/completions", json=batch):
        await until(lambda: paper_worker.engine.load().running == 4)
        reply = await paper_worker.sdk.completions.create(model="tiny", prompt=[3], max_tokens=2)
        assert reply.usage.completion_tokens == 2
        await until(lambda: paper_worker.engine.load().running == 4)
