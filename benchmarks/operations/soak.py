"""Mixed load for thirty minutes, or as many as given. Do memory, descriptors and keys level off?

Jobs and responses are kept for two minutes here, so that the run sees them go. The load is heavy
enough to fill what has a cap, such as the record of recent calls, in the first third.
"""

import argparse
import asyncio
import hashlib
import statistics
import tempfile
from functools import partial
from pathlib import Path

import psutil

from benchmarks.operations.tenant_load import TenantLoad
from crossdock_router.store.redis import Redis
from support.stack import Stack, policy, pool

PARTS, SAMPLE_SECONDS, CALLERS = 6, 5, 4


def loops_of(load: TenantLoad) -> list:
    pauses = {
        load.call: 0.2,
        partial(load.call, "stream", stream=True): 0.2,
        partial(load.call, "unknown model", model="typo"): 1,
        load.labelled_call: 1,
        load.run_call: 0.5,
        load.hang_up: 0.5,
        load.response: 1,
        partial(load.response, background=True): 2,
        partial(load.job, 100): 15,
    }
    return [load.repeat(send, pause) for send, pause in [*pauses.items()] * CALLERS]


async def measure(minutes: float) -> None:
    limits = {"usd_per_month": 10**6}
    tenants = {n: {"key_sha256": hashlib.sha256(n.encode()).hexdigest()} | limits for n in "ab"}
    with tempfile.TemporaryDirectory() as folder:
        async with Stack(Path(folder)) as stack:
            engines = [await stack.engine_process("--token", 0.02) for _ in range(2)]
            pools = [pool(e.url, max_concurrency=32, usd_per_endpoint_hour=3) for e in engines]
            rules = policy(
                *pools, batch={"backfill": ["gpu"]}, tenants=tenants, responses={"keep": "2m"}
            )
            server = await stack.redis()
            front = await stack.router_process(rules, "--retention", "2m", redis=server)
            router, redis = psutil.Process(front.process.process.pid), Redis(server.url)
            loads = [TenantLoad(stack.session, front.url, key) for key in tenants]
            running = asyncio.gather(*(loop for load in loads for loop in loops_of(load)))
            print("| until minute | router, MiB | descriptors | Redis keys | Redis, MiB |")
            for part in range(1, PARTS + 1):
                samples = []
                for _ in range(int(minutes * 60 / PARTS / SAMPLE_SECONDS)):
                    await asyncio.sleep(SAMPLE_SECONDS)
                    sizes = (
                        psutil.Process(p.pid).memory_info().rss / 2**20
                        for p in (router, server.process)
                    )
                    keys = await redis.command("DBSIZE")
                    samples.append((next(sizes), router.num_fds(), keys, next(sizes)))
                means = " | ".join(f"{statistics.mean(c):.0f}" for c in zip(*samples, strict=True))
                print(f"| {minutes * part / PARTS:g} | {means} |", flush=True)
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
            await redis.close()
            print(dict(sorted((loads[0].statuses + loads[1].statuses).items())))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("minutes", nargs="?", type=float, default=30)


def main(options: argparse.Namespace) -> None:
    asyncio.run(measure(options.minutes))
