"""Engines that give no output while their health route passes: hung ones, and merely busy ones."""

import asyncio

import aiohttp
import pytest

from support.engine import Engine, is_test
from support.stack import chat, collect, job_file, policy, pool, text_of
from support.waiting import until
from support.writer import Writer, answer_to


@pytest.fixture(autouse=True)
def quick(stack):
    stack.use_timings(probe_after_silence=0.3, probe_overdue=0.3, stalled_stream=0.5)


def hang(engine):
    """Returns an event that lets the engine go on."""
    mended = asyncio.Event()

    async def script(request, body):
        await mended.wait()

    engine.script = script
    return mended


def stalls_of(front, engine):
    return next(e.stalls for e in front.router.endpoints.all() if e.url == engine.url)


async def ask(stack, front, seconds, **fields):
    """Returns the pool that served the call, or None if its caller gave up."""
    url, timeout = f"{front.url}/v1/chat/completions", aiohttp.ClientTimeout(total=seconds)
    try:
        async with stack.session.post(url, json=chat("a b", **fields), timeout=timeout) as reply:
            await reply.read()
            return reply.headers["x-crossdock-pool"]
    except TimeoutError:
        return None


@pytest.mark.parametrize("stream", [False, True])
async def test_callers_who_give_up_lead_both_replicas_to_the_spill_pool(stack, engine, tpu, stream):
    redis, rules = await stack.redis(), policy(engine, tpu, interactive={"spill": ["tpu"]})
    first, second = [await stack.router(rules, redis) for _ in range(2)]
    mended = hang(engine)
    while not stalls_of(first, engine).is_stalled:
        await ask(stack, first, 0.4, stream=stream)
    await until(lambda: stalls_of(second, engine).is_stalled)
    for front in (first, second):
        assert await ask(stack, front, 20, stream=stream) == "tpu"
    mended.set()
    await until(lambda: not stalls_of(first, engine).is_stalled)
    assert await ask(stack, first, 20, stream=stream) == "gpu"


async def test_streams_and_lines_leave_an_engine_that_hangs_in_mid_answer(stack):
    stack.use_timings(short_seconds=0)
    hung, spare = [await stack.engine(Writer, token=0.01, parses=False) for _ in range(2)]
    front = await stack.router(policy(hung))
    job = await front.client.submit_job(job_file(["write 300"]))
    stream = front.client.stream_generate("write 300 more")
    text = (await anext(stream)).text
    await until(lambda: hung.running == 2)
    await front.apply(policy(pool(hung, spare)))
    hang(hung)
    hung.token = 3600
    text += "".join(reply.text for reply in await collect(stream))
    assert text == answer_to("write 300 more")
    await front.client.wait_for_job(job.id, timeout=30)
    assert list(map(text_of, await collect(front.client.results(job.id)))) == [
        answer_to("write 300")
    ]


async def test_work_leaves_a_silent_endpoint_that_is_no_longer_listed(stack, engine, tpu):
    stack.use_timings(health_timeout=0.3, probe_after_silence=3600)
    front = await stack.router(policy(engine))
    call = asyncio.create_task(front.post(chat("hold on")))
    await until(lambda: engine.running)
    await front.apply(policy(tpu))
    tpu.release.set()
    engine.awake.clear()
    assert (await asyncio.wait_for(call, 30)).status == 200
    await until(lambda: not front.router.endpoints._leaving)


@pytest.mark.parametrize(
    "body",
    [chat("hold " * 30_000, stream=True, max_tokens=2), chat("hold on", max_tokens=20_000)],
    ids=["a long prefill", "a long unstreamed answer"],
)
async def test_long_work_that_blocks_the_probe_is_not_cut(stack, tpu, body):
    busy = await stack.engine(Engine, slots=1)
    front = await stack.router(policy(busy, tpu, interactive={"spill": ["tpu"]}))
    await front.post(chat("fast " * 5000))
    call = asyncio.create_task(front.post(body))
    await until(lambda: stalls_of(front, busy).silent_seconds > 2)
    assert await ask(stack, front, 20) == "tpu"
    assert not (await front.admin("ListProblems")).problems
    busy.release.set()
    assert (await call).headers["x-crossdock-pool"] == "gpu"
    assert len(busy.seen) == 2


async def test_the_last_endpoint_keeps_getting_calls_while_it_is_stalled(stack, engine):
    front = await stack.router(policy(engine))
    mended = hang(engine)
    calls = [asyncio.create_task(front.post(chat("a", stream=True)))]
    await until(lambda: stalls_of(front, engine).is_hung)
    calls.append(asyncio.create_task(front.post(chat("b"))))
    await until(lambda: len(engine.seen) == 2)
    mended.set()
    assert [reply.status for reply in await asyncio.gather(*calls)] == [200, 200]


async def test_a_pool_with_a_token_price_is_not_probed_for_unstreamed_work(stack, engine):
    probes = []

    async def count_probes(request, body):
        probes.extend([body] * is_test(request))

    paid = pool(engine.url, engine="openai", usd_per_million_tokens={"input": 1, "output": 1})
    front = await stack.router(policy(paid))
    engine.script, engine.prefill = count_probes, 2
    assert (await front.post(chat("hi"))).status == 200
    assert probes == []
