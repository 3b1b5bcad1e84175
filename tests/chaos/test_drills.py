"""Faults under load, with routers and engines as real processes."""

import asyncio
import itertools
import json
import signal

import pytest

from support.stack import chat, collect, job_file, policy, pool
from support.steady_chat import over_grpc, over_http, steady_chat
from support.waiting import until
from support.writer import answer_to

pytestmark = pytest.mark.full


async def test_a_rolling_restart_fails_no_call_and_loses_no_line(stack):
    redis = await stack.redis()
    gpu, tpu = [await stack.engine_process("--token", wait) for wait in (0.1, 0.05)]
    rules = policy(pool(gpu.url, max_concurrency=256), pool(tpu.url))
    fronts = [
        await stack.router_process(rules, "--drain-delay", "3s", redis=redis) for _ in range(3)
    ]
    ready, stopped, turns = list(fronts), set(), itertools.count()
    job = await fronts[0].client.submit_job(job_file(["line"] * 4000))

    async def balance():
        """Learns of readiness late, as a Kubernetes Service does."""
        while True:
            await asyncio.sleep(1)
            ready[:] = [f for f in fronts if f not in stopped and await f.is_ready()]

    def call():
        turn = next(turns)
        front = ready[turn // 2 % len(ready)]
        return over_http(stack.session, front) if turn % 2 else over_grpc(front)

    stack.cleanup.callback(asyncio.create_task(balance()).cancel)
    async with steady_chat(call, rate=30) as calls:
        for front in fronts:
            assert await front.process.stop(signal.SIGTERM) == 0
            stopped.add(front)  # A new pod has a new address, so no client is in backoff.
            await front.start()
            stopped.remove(front)
            await until(lambda front=front: front in ready)
    assert calls.failures == [] and len(calls.first_token) > 100
    assert (await fronts[0].client.wait_for_job(job.id)).completed == 4000
    assert len(await collect(fronts[0].client.result_lines(job.id))) == 4000


async def test_a_hundred_streams_outlive_their_killed_engine(stack):
    doomed, spare = [
        await stack.engine_process("--token", 0.02, module="support.writer") for _ in range(2)
    ]
    # The spare engine joins late, so that every stream starts on the one that is killed.
    front = await stack.router_process(policy(pool(doomed, max_concurrency=100)))
    questions, decoding = [f"write 400 chat {number}" for number in range(100)], set()

    async def read(question):
        text, url = "", f"{front.url}/v1/chat/completions"
        async with stack.session.post(url, json=chat(question, stream=True)) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    for choice in json.loads(line[5:])["choices"]:
                        text += choice["delta"].get("content") or ""
                if text:
                    decoding.add(question)
        decoding.remove(question)
        return text

    answers = asyncio.gather(*map(read, questions))
    await until(lambda: len(decoding) == 100)
    await front.apply(policy(pool(doomed, spare, max_concurrency=100)))
    doomed.kill()
    assert len(decoding) == 100
    assert await answers == [answer_to(question) for question in questions]
