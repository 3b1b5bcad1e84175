"""One tenant floods a router with calls, jobs, uploads, labels and 60 MiB bodies, all at once.

Another tenant chats and runs a job, beside a neighbour with one ordinary job and then beside the
flood, in turns. The router has one core, and is killed if it and its children pass 1 GiB.
"""

import argparse
import asyncio
import contextlib
import hashlib
import io
import json
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import aiohttp
import psutil

from benchmarks.operations.tenant_load import TenantLoad
from support.stack import Front, Stack, chat, job_file, policy, pool
from support.steady_chat import over_http, steady_chat

SECONDS, ROUNDS, CAP = 20, 3, 2**30
CORES = os.sched_getaffinity(0)


async def flood(url: str) -> None:
    """Its clients ignore Retry-After, and try again after 50 ms."""
    large = json.dumps(chat("a b", padding="x" * 60 * 2**20)).encode()
    file = job_file(["word " * 200] * 20_000)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        load = TenantLoad(session, url, "noisy")
        kinds = {
            load.call: 150,
            load.labelled_call: 20,
            partial(load.call, "batch call", service_tier="flex"): 200,
            partial(load.response, background=True): 10,
            partial(load.job, 500): 4,
            partial(load.upload, file): 8,
            lambda: load.post("60 MiB", "/v1/chat/completions", data=io.BytesIO(large)): 24,
        }
        loops = [load.repeat(send, 0.05) for send, count in kinds.items() for _ in range(count)]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*loops), SECONDS + 3)
        print(dict(sorted(load.statuses.items())), flush=True)


async def enforce_cap(front: Front, peaks: list[int]) -> None:
    router = psutil.Process(front.process.process.pid)
    while True:
        with contextlib.suppress(psutil.NoSuchProcess):
            peaks.append(sum(p.memory_info().rss for p in (router, *router.children())))
        if peaks[-1] > CAP:
            front.process.kill()
            raise SystemExit("The router passed its cap.")
        await asyncio.sleep(0.1)


async def turn(flooded: bool) -> tuple[float, float, int, float]:
    """The other tenant's p95, its job's lines a second and its failed calls; the peak memory."""
    tenants = {
        n: {"key_sha256": hashlib.sha256(n.encode()).hexdigest()} for n in ("noisy", "quiet")
    }
    with tempfile.TemporaryDirectory() as folder:
        async with Stack(Path(folder)) as stack:
            engines = [await stack.engine_process("--prefill", 0.2) for _ in range(2)]
            pools = [pool(engine.url, max_concurrency=32) for engine in engines]
            core = str(max(CORES))
            front = await stack.router_process(
                policy(*pools, tenants=tenants),
                redis=await stack.redis(),
                through=("taskset", "-c", core),
            )
            peaks: list[int] = []
            cap = asyncio.create_task(enforce_cap(front, peaks))
            quiet, lines = front.client_for("quiet"), job_file(["a b c"] * 20_000)
            job = await quiet.submit_job(lines)
            await front.client_for("noisy").submit_job(lines)
            flood_command = [sys.executable, "-m", "benchmarks", "tenant-flood", "--flood"]
            command = [*flood_command, front.url] if flooded else ["true"]
            flooder = await asyncio.create_subprocess_exec("nice", *command)
            await asyncio.sleep(3)
            began, before = time.monotonic(), (await quiet.get_job(job.id)).completed
            async with (
                aiohttp.ClientSession(headers={"authorization": "Bearer quiet"}) as session,
                steady_chat(partial(over_http, session, front), 15) as calls,
            ):
                await asyncio.sleep(SECONDS)
                rate = ((await quiet.get_job(job.id)).completed - before) / (
                    time.monotonic() - began
                )
            await flooder.wait()
            cap.cancel()
            return calls.milliseconds(0.95), rate, len(calls.failures), max(peaks) / 2**20


async def measure() -> None:
    turns = [(await turn(False), await turn(True)) for _ in range(ROUNDS)]
    print("| median of turns | beside one job | beside the flood |")
    for index, name in enumerate(("chat p95, ms", "job lines/s", "failed calls", "peak MiB")):
        usual, flooded = ([pair[side][index] for pair in turns] for side in (0, 1))
        middle = statistics.median if index < 2 else max
        print(f"| {name} | {middle(usual):.0f} | {middle(flooded):.0f} |")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--flood", metavar="URL", help=argparse.SUPPRESS)  # the child process


def main(options: argparse.Namespace) -> None:
    os.sched_setaffinity(0, {min(CORES)})
    asyncio.run(flood(options.flood) if options.flood else measure())
