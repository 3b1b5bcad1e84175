"""What replicas do for each other: take over a killed one's lines, restart in turn, yield slots."""

import asyncio
import contextlib
import itertools
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import uvloop

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from steady_chat import over_grpc, over_http, steady_chat

from support.real_engines import temporary_stack
from support.stack import Stack, chat, collect, job_file, policy, pool
from support.waiting import until

ROUNDS = 3
RATE = 100
# A balancer that lags, as Kubernetes does: it polls readiness once a second.
PROBE_SECONDS = 1


async def kill(stack: Stack) -> None:
    """The victim alone holds the lines. The clock stops when all have started elsewhere."""
    engine, redis = await stack.engine(), await stack.redis()
    rules, waits = policy(pool(engine, max_concurrency=64)), []
    victim = await stack.router_process(rules, redis=redis)
    for _ in range(ROUNDS):
        engine.release.clear()
        job = await victim.client.submit_job(job_file([f"hold {n}" for n in range(30)]))
        await until(lambda: engine.running == 30)
        heir = await stack.router_process(rules, redis=redis)
        await asyncio.sleep(random.uniform(0, 3))  # anywhere between two renewals
        engine.seen.clear()
        victim.process.kill()
        killed = time.monotonic()
        await until(lambda: len({seen.prompt for seen in engine.seen}) == 30, 120)
        waits.append(time.monotonic() - killed)
        engine.release.set()
        assert (await heir.client.wait_for_job(job.id)).completed == 30
        victim = heir
    print(f"kill -9: the lines run elsewhere after {', '.join(f'{s:.1f}' for s in waits)} s")


async def rolling_restart(stack: Stack) -> None:
    redis = await stack.redis()
    gpu, tpu = [await stack.engine_process("--token", wait) for wait in (0.1, 0.3)]
    rules = policy(pool(gpu.url, max_concurrency=256), pool(tpu.url))
    fronts = [
        await stack.router_process(rules, "--drain-delay", "3s", redis=redis) for _ in range(3)
    ]
    ready, turns = list(fronts), itertools.count()
    job = await fronts[0].client.submit_job(job_file(["line"] * 8000))

    async def balance() -> None:
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            ready[:] = [
                front for front in fronts if front not in stopped and await front.is_ready()
            ]

    async def call() -> float:
        turn = next(turns)
        front = ready[turn // 5 % len(ready)]
        if turn % 5 == 0:
            await front.client.get_job(job.id)
            return time.perf_counter()
        return await (over_http(stack.session, front) if turn % 2 else over_grpc(front))

    stopped = set()
    balancer = asyncio.create_task(balance())
    async with steady_chat(call, RATE) as calls:
        for front in fronts * ROUNDS:
            assert await front.process.stop(signal.SIGTERM) == 0
            stopped.add(front)  # a new pod has a new address, so no client is still backing off
            await front.start()
            stopped.remove(front)
            await until(lambda front=front: front in ready)
    balancer.cancel()
    job = await fronts[0].client.wait_for_job(job.id)
    results = await collect(fronts[0].client.result_lines(job.id))
    print(f"{ROUNDS} rolling restarts of 3 replicas: {calls} {dict(Counter(calls.failures)) or ''}")
    print(f"  the job beside them: {job.completed} of {job.total} done, {len(results)} results")


async def win_back(stack: Stack) -> None:
    """One replica backfills all 32 slots, and then 24 chat calls arrive at the other."""
    engine, redis = await stack.engine(), await stack.redis()
    rules = policy(pool(engine, max_concurrency=32), pool(), batch={"backfill": ["gpu"]})
    busy = await stack.router_process(rules, redis=redis)
    await busy.client.submit_job(job_file(["hold line"] * 64))
    await until(lambda: engine.running == 32)
    other, waits = await stack.router_process(rules, redis=redis), []
    for _ in range(3 * ROUNDS):
        await until(lambda: engine.running == 32)
        await asyncio.sleep(random.uniform(1, 2))
        engine.seen.clear()
        started = time.monotonic()
        calls = asyncio.gather(*(other.post(chat("hold chat")) for _ in range(24)))
        await until(lambda: sum(seen.prompt == "hold chat" for seen in engine.seen) == 24)
        await until(lambda: engine.running <= 32)
        waits.append(time.monotonic() - started)
        calls.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await calls
        await asyncio.sleep(1)
    print(f"chat wins slots from another replica in {min(waits):.2f} to {max(waits):.2f} s")


async def main() -> None:
    random.seed(0)
    for scenario in (kill, rolling_restart, win_back):
        async with temporary_stack() as stack:
            await scenario(stack)


if __name__ == "__main__":
    uvloop.run(main())
