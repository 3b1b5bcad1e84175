"""Chat and job calls at two replicas while Redis is frozen, and then down with its data lost.

The fake engine takes 20 ms to a first token. A slow job runs on a pool of its own throughout.
"""

import argparse
import asyncio
import itertools
import signal
import sys
import time
from pathlib import Path

import uvloop

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import openai
from steady_chat import over_grpc, over_http, steady_chat

from crossdock import CrossdockError
from support.real_engines import temporary_stack
from support.stack import Front, Stack, collect, job_file, policy, pool

RATE = 100


async def job_calls(front: Front, job_id: str) -> list[tuple[float, str | None]]:
    """Each kind of job call at once: how long it took, and its error."""

    async def timed(call) -> tuple[float, str | None]:
        started = time.monotonic()
        try:
            await call
        except (CrossdockError, openai.APIStatusError) as error:
            return time.monotonic() - started, str(error)
        return time.monotonic() - started, None

    calls = (
        front.client.submit_job(job_file(["hi"])),
        front.client.get_job(job_id),
        front.client.resume_job(job_id),
        collect(front.client.list_jobs()),
        collect(front.client.result_lines(job_id)),
        front.openai.batches.retrieve(job_id),
        front.openai.files.create(file=("job.jsonl", job_file(["hi"])), purpose="batch"),
    )
    return await asyncio.gather(*map(timed, calls))


async def main(stack: Stack, seconds: float) -> None:
    redis = await stack.redis()
    gpu, tpu = [await stack.engine_process("--prefill", wait) for wait in (0.02, 1)]
    rules = policy(pool(gpu.url), pool(tpu.url, max_concurrency=8))
    fronts = [await stack.router_process(rules, redis=redis) for _ in range(2)]
    job = await fronts[0].client.submit_job(job_file(["line"] * 5000))
    turns = itertools.cycle(itertools.product(fronts, (True, False)))

    def call():
        front, http = next(turns)
        return over_http(stack.session, front) if http else over_grpc(front)

    async def phase(name: str, length: float, normal: float | None = None) -> float:
        outcomes, end = [], time.monotonic() + length
        async with steady_chat(call, RATE) as calls:
            while time.monotonic() < end:
                outcomes += await job_calls(fronts[0], job.id)
                await asyncio.sleep(min(5, end - time.monotonic()))
        p95 = calls.milliseconds(0.95)
        ratio = f" ({p95 / normal:.2f} times normal)" if normal else ""
        errors = [error for _, error in outcomes if error]
        named = sum("Redis at" in error for error in errors)
        print(
            f"{name}: chat {calls}, p95 first token {p95:.1f} ms{ratio} {calls.failures[:1] or ''}"
        )
        print(
            f"  {len(outcomes)} job calls, {len(errors)} failed, {named} naming Redis, "
            f"the slowest in {max(outcomes, key=lambda outcome: outcome[0])[0]:.2f} s"
        )
        return p95

    async def recovery() -> None:
        started = time.monotonic()
        while any(error for _, error in await job_calls(fronts[0], job.id)):
            await asyncio.sleep(0.05)
        calls = time.monotonic() - started
        await asyncio.sleep(1)  # results held through the outage are recorded first
        before = (await fronts[0].client.get_job(job.id)).completed
        await fronts[0].job_reaches(job.id, lambda job: job.completed > before + 16)
        lines = time.monotonic() - started
        print(
            f"  back: job calls work after {calls:.2f} s, 16 more lines are done at {lines:.1f} s"
        )

    await phase("warm-up", 2)
    normal = await phase("normal", seconds / 2)
    redis.send(signal.SIGSTOP)
    await phase("frozen", seconds, normal)
    redis.send(signal.SIGCONT)
    await recovery()
    redis.kill()
    await phase("down", seconds, normal)
    await redis.start()
    await recovery()


async def run(seconds: float) -> None:
    async with temporary_stack() as stack:
        await main(stack, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="the length of each outage")
    uvloop.run(run(parser.parse_args().seconds))
