"""What a fleet costs Redis: CPU and traffic for each replica, chat call and job line.

Each load runs on three replicas against a Redis with append-only persistence. What idle replicas
cost is taken off. Redis is mostly asleep here, so the costs are higher than on a busy one.
"""

import argparse
import asyncio
import itertools
import time
from collections.abc import Awaitable

import uvloop
from redis import asyncio as aioredis

from support.real_engines import temporary_stack
from support.stack import Stack, chat, job_file, policy, pool
from support.steady_chat import over_http, steady_chat

SECONDS = 10
REPLICAS = 3


async def measure(stack: Stack) -> None:
    server = await stack.redis("--appendonly", "yes")
    redis = await stack.cleanup.enter_async_context(aioredis.from_url(server.url))

    async def spent() -> tuple[float, ...]:
        info = await redis.info()
        traffic = info["total_net_input_bytes"] + info["total_net_output_bytes"]
        return time.monotonic(), info["used_cpu_sys"] + info["used_cpu_user"], traffic

    async def cost(name: str, load: Awaitable[float], base=(0.0, 0.0)) -> tuple[float, float]:
        """`load` returns its number of units. Returns the CPU and bytes of each second."""
        before = await spent()
        units = await load
        seconds, cpu, size = (b - a for a, b in zip(before, await spent(), strict=True))
        each = (cpu - base[0] * seconds) / units * 1e6, (size - base[1] * seconds) / units
        print(f"{name:44} {each[0]:8.1f} µs of CPU {each[1]:9,.0f} bytes   ({units:,.0f} units)")
        return cpu / seconds, size / seconds

    async def rest(units_per_second: float) -> float:
        await asyncio.sleep(SECONDS)
        return SECONDS * units_per_second

    async def chats() -> float:
        async with steady_chat(lambda: over_http(stack.session, next(turns)), 500) as calls:
            await asyncio.sleep(SECONDS)
        return len(calls.first_token)

    async def waiting_calls() -> float:
        async def caller() -> None:
            for _ in range(SECONDS // 2):
                reply = await next(turns).post(chat("one two"), x_crossdock_lane="batch")
                assert reply.status == 200

        await asyncio.gather(*(caller() for _ in range(512)))
        return 512 * (SECONDS // 2)

    async def lines(words: int, count: int, jobs: int = 1) -> float:
        """A line takes 0.25 s a word, or no time if it has none."""
        data = job_file(["word " * words] * (count // jobs))
        for job in [await next(turns).client.submit_job(data) for _ in range(jobs)]:
            while not (await fronts[0].client.get_job(job.id)).ended:
                await asyncio.sleep(0.5)
        return count

    empty = await cost("Redis alone, each second", rest(1))
    gpu, tpu = await stack.engine_process(), await stack.engine_process("--token", 0.25)
    rules = policy(pool(gpu.url), pool(tpu.url, max_concurrency=256))
    fronts = [await stack.router_process(rules, redis=server) for _ in range(REPLICAS)]
    turns = itertools.cycle(fronts)
    idle = await cost("an idle replica, each second", rest(REPLICAS), empty)
    await cost("an interactive call", chats(), idle)
    await cost("a batch-lane call that waits", waiting_calls(), idle)
    await cost("a job line, when ranges finish at once", lines(0, 50_000), idle)
    await cost("a job line that takes 2 s", lines(8, 2000), idle)
    before = (await redis.info("memory"))["used_memory"]
    await cost("a job of one line", lines(0, 500, jobs=500), idle)
    kept = ((await redis.info("memory"))["used_memory"] - before) / 500
    print(f"an ended job and its files keep {kept:,.0f} bytes")
    for _ in range(50):
        await fronts[0].client.submit_job(job_file(["word " * 4000]))
    await cost("a running job, each second at each replica", rest(50 * REPLICAS), idle)


async def run() -> None:
    async with temporary_stack() as stack:
        await measure(stack)


def main(options: argparse.Namespace) -> None:
    uvloop.run(run())
