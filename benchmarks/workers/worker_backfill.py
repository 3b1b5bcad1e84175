"""What a job that backfills one real worker costs chat, and what chat costs the job.

    python -m benchmarks worker-backfill [--framework jax]

Everything goes through a router whose policy sets no latency goal. Chat arrives at random, at the
rate that keeps an otherwise idle worker busy 20% of the time. It runs alone, then the job runs
alone, then both run, with chat's first arrival times and lengths.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from collections.abc import Awaitable

from benchmarks.workers.timed_chat import Answer, chat
from benchmarks.workers.workload import MODEL, story_request
from support.real_engines import start_engine, temporary_stack, worker_command
from support.stack import policy, pool
from support.waiting import until

CHAT_LOAD = 0.2
CHAT_TOKENS = 16
SLOTS = 16
JOB_LINES = 5000  # More than can finish.


class Scenario:
    """Chat and a job on one real worker, run alone or together."""

    def __init__(self, session, front) -> None:
        self._session = session
        self._front = front
        self._chance = random.Random(0)  # Every prompt has new text, so none is already cached.

    async def one_chat(self, sentences: int) -> Answer:
        request = story_request(self._chance, sentences, CHAT_TOKENS)
        return await chat(self._session, self._front.url, request, ignore_eos=True)

    async def chats(self, gaps: list[float], skip_idle_time: bool = False) -> list[Answer]:
        calls = []
        for index, gap in enumerate(gaps):
            calls.append(asyncio.create_task(self.one_chat(2 + index % 5)))
            await (asyncio.wait(calls, timeout=gap) if skip_idle_time else asyncio.sleep(gap))
        return await asyncio.gather(*calls)

    async def start_job(self) -> None:
        lines = []
        for number in range(JOB_LINES):
            sizes = self._chance.randint(1, 16), self._chance.randint(16, 128)
            request = story_request(self._chance, *sizes)
            body = {"model": MODEL, "messages": request.messages, "max_tokens": request.max_tokens}
            body |= {"temperature": 0, "ignore_eos": True}
            lines.append({"custom_id": str(number), "url": "/v1/chat/completions", "body": body})
        await self._front.client.submit_job("\n".join(map(json.dumps, lines)).encode())

        async def past_the_opening_prompts() -> bool:
            return await self._kept_tokens() > 32 * SLOTS

        await until(past_the_opening_prompts, 300)

    async def job_rate_during(self, work: Awaitable):
        """The job's output tokens/s, and what `work` gave."""
        tokens, started = await self._kept_tokens(), time.perf_counter()
        result = await work
        return (await self._kept_tokens() - tokens) / (time.perf_counter() - started), result

    async def _kept_tokens(self) -> int:
        rows = (await self._front.admin("GetReport", by=["lane"])).rows
        kept = [row for row in rows if row.kind == "work" and row.group["lane"] == "batch"]
        return sum(row.completion_tokens for row in kept)


def describe(name: str, answers: list[Answer]) -> float:
    firsts = [1000 * (answer.first_token_at - answer.sent) for answer in answers]
    p95 = statistics.quantiles(firsts, n=20, method="inclusive")[-1]
    gap = statistics.median(
        1000 * (it.ended - it.first_token_at) / (it.tokens - 1) for it in answers
    )
    print(
        f"{name}: {len(answers)} calls, first token median {statistics.median(firsts):.0f} ms, "
        f"p95 {p95:.0f} ms, then {gap:.0f} ms a token"
    )
    return p95


async def measure(framework: str, threads: int, calls: int, solo_seconds: float) -> bool:
    async with temporary_stack() as stack:
        worker = await start_engine(stack, worker_command(framework, f"--threads={threads}"))
        chat_pool = pool(worker, engine="crossdock", max_concurrency=SLOTS)
        front = await stack.router_process(policy(chat_pool, pool(), batch={"backfill": ["gpu"]}))
        scenario = Scenario(stack.session, front)
        samples = [await scenario.one_chat(4) for _ in range(7)]
        service = statistics.median(answer.ended - answer.sent for answer in samples)
        chance = random.Random(1)
        gaps = [chance.expovariate(1) for _ in range(calls)]
        gaps = [gap * service / CHAT_LOAD / statistics.mean(gaps) for gap in gaps]
        print(f"a call takes {service:.2f} s, so {calls} arrive in {sum(gaps):.0f} s", flush=True)

        idle = await scenario.chats(gaps, skip_idle_time=True)
        await scenario.start_job()
        solo, _ = await scenario.job_rate_during(asyncio.sleep(solo_seconds))
        shared, loaded = await scenario.job_rate_during(scenario.chats(gaps))

    slowdown = describe("chat with the job", loaded) / describe("chat alone", idle)
    print(f"the job's output tokens/s: {solo:.0f} alone, {shared:.0f} with chat")
    print(f"chat p95 first token: {slowdown:.2f} times idle (target: at most 1.5)")
    print(f"the job keeps {shared / solo:.0%} of its throughput (target: at least 50%)")
    return slowdown <= 1.5 and shared / solo >= 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--framework", default="torch", choices=["torch", "jax"])
    parser.add_argument("--threads", type=int, default=1, help="leave a core for the router")
    parser.add_argument("--calls", type=int, default=50)
    parser.add_argument("--solo-seconds", type=float, default=80)


def main(options: argparse.Namespace) -> None:
    sys.exit(0 if asyncio.run(measure(**vars(options))) else 1)
