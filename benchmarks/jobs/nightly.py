"""A nightly job's targets: reuse of a large job, `max_usd` on replicas, and webhooks in an outage.

Routers and Redis are real processes. The engines are fakes that cost almost nothing.
"""

import argparse
import asyncio
import itertools
import time

import uvloop

from benchmarks.gateway.echo_engine import EchoEngine
from benchmarks.jobs.million_lines import MB, check_results, peak_bytes, watch_children, write_job
from support.real_engines import temporary_stack
from support.receiver import SECRET, Receiver
from support.stack import Stack, job_file, policy, pool
from support.waiting import until

SLOTS = 30


async def reuse(stack: Stack, lines: int) -> float:
    source, output = stack.folder / "job.jsonl", stack.folder / "results.jsonl"
    echo, redis = EchoEngine(), await stack.redis()
    await echo.start()
    stack.cleanup.callback(echo.stop)
    front = await stack.router_process(policy(pool(echo.url, max_concurrency=256)), redis=redis)
    pid, children, seconds, job_id = front.process.process.pid, [0], [], "latest"
    stack.cleanup.callback(asyncio.create_task(watch_children(pid, children)).cancel)
    for size in (lines - lines // 100, lines):
        write_job(source, size)
        began = time.monotonic()
        job_id = (await front.cli("batch", "submit", source, "--reuse", job_id)).out.strip()
        job = await front.client.wait_for_job(job_id)
        seconds.append(time.monotonic() - began)
    await front.cli("batch", "results", job_id, "--output", output)
    check_results(output, lines)
    ran = sum(job.lines_by_pool.values())
    print(f"{lines:,} rows: {ran:,} went to the engine, and {job.reused_lines:,} were reused")
    print(f"  {seconds[1]:.1f} s, against {seconds[0]:.1f} s for the first night")
    print(f"  router {peak_bytes(pid) / MB:.0f} MB, and {max(children) / MB:.0f} MB for the check")
    return seconds[1]


async def max_usd(stack: Stack) -> None:
    engine, redis = await stack.engine(prefill=0.1), await stack.redis()
    a_dollar_a_line = {"input": 0, "output": 1e6}
    rules = policy(pool(engine, max_concurrency=SLOTS, usd_per_million_tokens=a_dollar_a_line))
    front, *_ = [await stack.router_process(rules, redis=redis) for _ in range(3)]
    over = []
    for limit in (100, 315, 700):
        job = await front.client.submit_job(job_file(["word"] * 5000), max_usd=limit)
        await front.job_reaches(job.id, lambda job: job.paused)
        await asyncio.sleep(7)  # Longer than any replica remembers the limit by itself.
        over.append(round((await front.client.cancel_job(job.id)).usd - limit))
    print(f"max_usd on three replicas, with {SLOTS} lines running: over by {over} lines")


async def webhooks(stack: Stack, outage: float) -> None:
    engine, redis, receiver = await stack.engine(prefill=1.0), await stack.redis(), Receiver()
    rules = policy(pool(engine, max_concurrency=4), tenants=receiver.tenant("team"))
    fronts = [await stack.router_process(rules, redis=redis, HOOK_SECRET=SECRET) for _ in range(2)]
    client = fronts[0].client_for("team")
    jobs = {(await client.submit_job(job_file(["a"]))).id for _ in range(200)}
    back_at, kills = time.monotonic() + outage, 0
    for front in itertools.takewhile(lambda _: time.monotonic() < back_at, itertools.cycle(fronts)):
        await asyncio.sleep(5)
        front.process.kill()
        await front.start()
        kills += 1
    await receiver.start()
    stack.cleanup.push_async_callback(receiver.stop)
    began = time.monotonic()
    await until(lambda: jobs <= receiver.events.keys(), 300)
    print(
        f"webhooks: {len(receiver.events)} of {len(jobs)} arrived, in {receiver.tries} deliveries"
    )
    print(f"  {kills} kills; the last came {time.monotonic() - began:.0f} s after the outage")


async def run(options: argparse.Namespace) -> None:
    if "reuse" in options.only:
        seconds = []
        for size in (options.rows // 10, options.rows):
            async with temporary_stack() as stack:
                seconds.append(await reuse(stack, size))
        print(f"ten times the rows take {seconds[1] / seconds[0]:.1f} times as long")
    if "max-usd" in options.only:
        async with temporary_stack() as stack:
            await max_usd(stack)
    if "webhooks" in options.only:
        async with temporary_stack() as stack:
            await webhooks(stack, options.outage)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parts = ("reuse", "max-usd", "webhooks")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--outage", type=float, default=60, help="In seconds.")


def main(options: argparse.Namespace) -> None:
    uvloop.run(run(options))
