"""llm-d's scenario on one real worker: chat beside a job, with the router or a concurrency limit.

    python -m benchmarks worker-backfill --device gpu [--framework jax]

llm-d ran 4 chats a second of 280 tokens in and 128 out, beside 4,000 lines of 770 in and 256 out
that took 280 s. Here the worker's speed on such lines is measured first. The job is sized to last
--seconds, and chat arrives at random, in llm-d's proportion to that speed, until the job ends.

The router's policy has no goal and no setting but the worker's slots. The other contenders call the
worker directly, with no priorities. The limit on the job's concurrency is swept downwards. The best
limit has the lowest median TTFT of those that slow the job no more than llm-d's tuned queue did.
The model has random weights, so nothing is downloaded.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import resource
import statistics
import sys
import time
from collections.abc import Awaitable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import aiohttp

from benchmarks.report import print_table
from benchmarks.workers import random_model
from benchmarks.workers.timed_chat import chat
from benchmarks.workers.workload import Request
from support.real_engines import start_engine, temporary_stack
from support.stack import CROSSDOCK, policy, pool

CHAT_TOKENS, LINE_TOKENS = (280, 128), (770, 256)
CHATS_PER_LINE = 4 * 280 / 4000
TUNED_SLOWDOWN = 374 / 280
LIMIT_SHARES = (7 / 8, 3 / 4, 1 / 2, 3 / 8, 1 / 4, 1 / 8)
AIM_MEDIAN, AIM_JOB = 1.5, 1.15


class Result(NamedTuple):
    """Chat's latency while one contender ran the job, and the job's time."""

    chats: int
    median_ms: float
    p99_ms: float
    token_ms: float
    seconds: float


class Scenario:
    """Chat and a job. Every prompt has new text, so none is in the prefix cache."""

    def __init__(self, session: aiohttp.ClientSession, options: argparse.Namespace) -> None:
        self._session, self._shrink = session, options.shrink
        self._words, self._chance = random_model.words(options.size), random.Random(0)

    def _request(self, prompt_tokens: int, answer_tokens: int) -> Request:
        text = " ".join(self._chance.choices(self._words, k=max(prompt_tokens // self._shrink, 1)))
        return Request(text, max(answer_tokens // self._shrink, 2))

    def lines(self, count: int) -> list[dict]:
        shared = {"model": random_model.NAME, "temperature": 0, "ignore_eos": True}
        requests = (self._request(*LINE_TOKENS) for _ in range(count))
        return [shared | {"messages": it.messages, "max_tokens": it.max_tokens} for it in requests]

    async def send(self, url: str, lines: list[dict], limit: int) -> None:
        slots = asyncio.Semaphore(limit)

        async def one(body: dict) -> None:
            async with slots, self._session.post(f"{url}/v1/chat/completions", json=body) as reply:
                reply.raise_for_status()
                await reply.read()

        await asyncio.gather(*map(one, lines))

    async def chat_during(self, work: Awaitable, url: str, chats_per_second: float) -> Result:
        """Every contender gets the same arrival times."""
        arrivals, calls = random.Random(1), []
        job = asyncio.ensure_future(work)
        started = due = time.perf_counter()
        while not job.done():
            request = self._request(*CHAT_TOKENS)
            call = chat(self._session, url, request, model=random_model.NAME, ignore_eos=True)
            calls.append(asyncio.create_task(call))
            due += arrivals.expovariate(chats_per_second)
            await asyncio.wait([job], timeout=max(due - time.perf_counter(), 0))
        seconds = time.perf_counter() - started
        answers = await asyncio.gather(*calls)
        await job
        if len(answers) < 2:
            raise SystemExit("Fewer than two chats arrived. Raise --seconds or --shrink.")
        firsts = [1000 * (it.first_token_at - it.sent) for it in answers]
        gaps = [1000 * (it.ended - it.first_token_at) / (it.tokens - 1) for it in answers]
        p99 = statistics.quantiles(firsts, n=100, method="inclusive")[-1]
        return Result(len(firsts), statistics.median(firsts), p99, statistics.median(gaps), seconds)


async def run_job(front, lines: list[dict]) -> None:
    rows = (
        {"custom_id": str(number), "url": "/v1/chat/completions", "body": body}
        for number, body in enumerate(lines)
    )
    job = await front.client.submit_job("\n".join(map(json.dumps, rows)).encode())
    job = await front.client.wait_for_job(job.id)
    if job.completed != len(lines):
        raise SystemExit(f"The job completed only {job.completed} of {len(lines)} lines.")


async def start_worker(stack, options: argparse.Namespace):
    folder, dtype = str(stack.path("model")), "float32" if options.device == "cpu" else "bfloat16"
    # With torch in this process, garbage collections would be long enough to show in a TTFT.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as writer:
        writer.submit(random_model.write_model, folder, options.size, dtype).result()
    flags = [f"--framework={options.framework}", f"--device={options.device}", f"--model={folder}"]
    flags += [f"--served-name={random_model.NAME}", f"--max-batch={options.slots}"]
    flags += ["--max-model-len=2048", "--http=127.0.0.1:{port}"]
    if options.device == "cpu":
        flags.append(f"--threads={options.threads}")
    return await start_engine(stack, [*CROSSDOCK, "worker", *flags], HF_HUB_OFFLINE="1")


async def measure(options: argparse.Namespace) -> tuple[dict[str, Result], dict[int, Result]]:
    """The results of the named contenders, and of each concurrency limit."""
    async with (
        temporary_stack() as stack,
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
        ) as session,
    ):
        worker, slots = await start_worker(stack, options), options.slots
        scenario = Scenario(session, options)
        await scenario.send(worker.url, scenario.lines(4), 4)
        lines, started = scenario.lines(2 * slots), time.perf_counter()
        await scenario.send(worker.url, lines, len(lines))
        alone = len(lines) / (time.perf_counter() - started)
        # llm-d's job took its 280 s beside chat, so chat's tokens come out of the measured speed.
        shared = alone / (1 + CHATS_PER_LINE * sum(CHAT_TOKENS) / sum(LINE_TOKENS))
        count, rate = max(round(shared * options.seconds), 2 * slots), shared * CHATS_PER_LINE
        print(f"{alone:.1f} lines/s alone, so the job has {count} lines beside {rate:.1f} chats/s")

        async def run(name: str, work: Awaitable, url: str) -> Result:
            result = await scenario.chat_during(work, url, rate)
            print(f"{name}: {result.seconds:.1f} s, TTFT {result.median_ms:.1f} ms", flush=True)
            return result

        async def limited(name: str, limit: int) -> Result:
            return await run(
                name, scenario.send(worker.url, scenario.lines(count), limit), worker.url
            )

        results = {"idle": await run("idle", asyncio.sleep(options.seconds / 2), worker.url)}
        results["no limit"] = await limited("no limit", count)
        sweep = {}
        for limit in dict.fromkeys(max(round(slots * share), 1) for share in LIMIT_SHARES):
            sweep[limit] = await limited(f"limit {limit}", limit)
            if sweep[limit].seconds > TUNED_SLOWDOWN * results["no limit"].seconds:
                break
        front = await stack.router_process(
            policy(
                pool(worker, accelerator=options.device, engine="crossdock", max_concurrency=slots)
            )
        )
        name = "router, idle"
        results[name] = await run(name, asyncio.sleep(options.seconds / 2), front.url)
        results["router"] = await run("router", run_job(front, scenario.lines(count)), front.url)
    return results, sweep


def best_limit(sweep: dict[int, Result], unlimited_seconds: float) -> int:
    allowed = [it for it in sweep if sweep[it].seconds <= TUNED_SLOWDOWN * unlimited_seconds]
    if not allowed:
        return min(sweep, key=lambda limit: sweep[limit].seconds)
    return min(allowed, key=lambda limit: sweep[limit].median_ms)


def report(results: dict[str, Result], sweep: dict[int, Result]) -> bool:
    """Prints the table, and returns whether the router is ahead of the best limit throughout."""
    idle, unlimited, router = results["idle"], results["no limit"], results["router"]
    best = best_limit(sweep, unlimited.seconds)
    limits = {f"limit {limit}{', the best' * (limit == best)}": it for limit, it in sweep.items()}
    print(
        "\nTTFT is in multiples of an idle worker's, so the router's own hop counts against it.\n"
    )
    print_table(
        ["contender", "chats", "median TTFT", "p99 TTFT", "time per token", "job's time"],
        (
            [
                name,
                it.chats,
                f"{it.median_ms / idle.median_ms:.2f} ({it.median_ms:.1f} ms)",
                f"{it.p99_ms / idle.p99_ms:.2f} ({it.p99_ms:.1f} ms)",
                f"{it.token_ms:.1f} ms",
                ""
                if "idle" in name
                else f"{it.seconds / unlimited.seconds:.2f} ({it.seconds:.1f} s)",
            ]
            for name, it in (results | limits).items()
        ),
    )
    ahead = {
        "median TTFT": router.median_ms < sweep[best].median_ms,
        "p99 TTFT": router.p99_ms < sweep[best].p99_ms,
        "the job's time": router.seconds < sweep[best].seconds,
    }
    for figure, is_ahead in ahead.items():
        print(f"Target, ahead of limit {best} on {figure}: {'met' if is_ahead else 'MISSED'}")
    print(f"Aims: a median of {AIM_MEDIAN} times idle, and a job of {AIM_JOB} times no limit")
    if router.chats < 100:
        print("With under 100 chats, the p99 is little more than the slowest chat.")
    return all(ahead.values())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", choices=["gpu", "tpu", "cpu"])
    parser.add_argument("--framework", default="torch", choices=["torch", "jax"])
    parser.add_argument("--size", choices=list(random_model.SIZES), help="8b, or 15m on a CPU.")
    parser.add_argument("--slots", type=int, help="The worker's batch: 256, or 16 on a CPU.")
    parser.add_argument("--shrink", type=int, help="Divides every length: 1, or 8 on a CPU.")
    parser.add_argument(
        "--seconds", type=float, help="The job's, with no limit: 40, or 12 on a CPU."
    )
    parser.add_argument("--threads", type=int, default=1, help="For a worker on a CPU.")


def main(options: argparse.Namespace) -> None:
    defaults = ("15m", 16, 8, 12) if options.device == "cpu" else ("8b", 256, 1, 40)
    for name, default in zip(("size", "slots", "shrink", "seconds"), defaults, strict=True):
        setattr(options, name, getattr(options, name) or default)
    # With no limit, every line has a socket open, here and in the worker.
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max_files, 65_536), max_files))
    sys.exit(0 if report(*asyncio.run(measure(options))) else 1)
