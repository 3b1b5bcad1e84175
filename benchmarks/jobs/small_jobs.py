"""Live: what many small jobs cost. Each is a background response.

queued: two routers, one with 200 queued jobs and one with 20,000, measured in alternating turns.
drain: one-line jobs against one job with as many lines, on an engine that takes 100 ms a line.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.processes import cpu_seconds
from crossdock_router.background import for_each
from crossdock_router.jobs.storage.queue import Queue
from crossdock_router.store import keys
from crossdock_router.store.redis import Redis
from support.engine import MODEL
from support.stack import Stack, chat, job_file, policy, pool
from support.waiting import until

TURNS, SUBMITS, IDLE_SECONDS = 5, 30, 8.0


class Bench:
    """A router with its own stores. Its batch pool is drained, so jobs queue."""

    async def start(self, stack: Stack, slots: int) -> "Bench":
        self.blobs, self.server = stack.blobs, await stack.redis()
        fast, slow = await stack.engine_process(), await stack.engine_process("--prefill", 0.1)
        rules = policy(pool(fast.url), pool(slow.url, max_concurrency=slots))
        self.front = await stack.router_process(rules, redis=self.server)
        self.redis = Redis(self.server.url)
        stack.cleanup.push_async_callback(self.redis.close)
        await self.front.run_job(job_file(["hi"] * slots))
        await self.hold(True)
        return self

    async def hold(self, held: bool) -> None:
        await self.front.admin("DrainPool", pool="tpu", drain=held)

    def cpu(self) -> float:
        """The CPU seconds that the router and its Redis have used."""
        children = self.front.process, self.server
        return sum(cpu_seconds(child.process.pid) for child in children)

    async def submit(self) -> str:
        body = {"model": MODEL, "input": "hi", "background": True}
        response = await self.front.post(body, "/v1/responses")
        assert response.status == 200, response.content_bytes
        return str(msgspec.json.decode(response.content_bytes)["id"])

    async def fill(self, count: int) -> None:
        """Copies one submitted job in both stores, since submits are paced."""
        queue = Queue(self.redis)
        first = await queue.get((await self.submit()).removeprefix("resp_"))
        assert first is not None
        files = {p.name: p.read_bytes() for p in (self.blobs / keys.job_blobs(first.id)).iterdir()}

        async def copy(_: int) -> None:
            name = keys.new_id()
            submission = msgspec.structs.replace(
                first.submission, id=name, input_file_id=name, created_at=time.time()
            )
            (self.blobs / keys.job_blobs(name)).mkdir()
            for part, data in files.items():
                (self.blobs / keys.job_blob(name, part)).write_bytes(data)
            await queue.add(type(first)(submission, first.plan))
            (self.blobs / keys.job_manifest(name)).write_bytes(msgspec.json.encode(submission))

        await for_each(range(count - 1), copy, 8)
        await asyncio.to_thread(os.sync)  # as a submit would have
        await until(lambda: self.knows(count), 120)

    async def knows(self, count: int) -> bool:
        metrics = (await self.front.request("GET", "/metrics")).content_bytes
        return f"crossdock_jobs_active {count}.0".encode() in metrics

    async def is_empty(self) -> bool:
        return not await self.redis.command("ZCARD", keys.ACTIVE_JOBS)

    async def chat_beside(self, work: Callable[[], Awaitable[Any]]) -> float:
        task, times = asyncio.ensure_future(work()), []
        while not task.done():
            began = time.perf_counter()
            assert (await self.front.post(chat("hi"))).status == 200
            times.append(time.perf_counter() - began)
            await asyncio.sleep(0.005)
        await task
        return statistics.median(times)

    async def turn(self) -> dict[str, float]:
        made: list[str] = []

        async def submits() -> None:
            made.extend([await self.submit() for _ in range(SUBMITS)])

        before = self.cpu()
        await submits()
        per_submit = (self.cpu() - before) / SUBMITS
        latency = await self.chat_beside(submits)
        for name in made:
            await self.front.post({}, f"/v1/responses/{name}/cancel")
        await asyncio.sleep(1)
        return {"CPU per submit, ms": per_submit * 1e3, "chat's median, ms": latency * 1e3}


async def queued(folder: Path, many: int) -> None:
    async with Stack(folder / "few") as first, Stack(folder / "many") as second:
        benches = [await Bench().start(stack, 16) for stack in (first, second)]
        for bench, count in zip(benches, (200, many), strict=True):
            await bench.fill(count)
        figures: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        for _ in range(TURNS):
            for side, bench in enumerate(benches):
                for name, value in (await bench.turn()).items():
                    figures[name][side].append(value)
            before = [bench.cpu() for bench in benches]
            await asyncio.sleep(IDLE_SECONDS)
            for side, bench in enumerate(benches):
                share = (bench.cpu() - before[side]) / IDLE_SECONDS
                figures["idle CPU, % of a core"][side].append(100 * share)
        for name, sides in figures.items():
            few, lots = map(statistics.mean, sides)
            print(f"{name}: {few:.2f} with 200, {lots:.2f} with {many:,}: {lots / few:.2f} times")
            print("  by turn:", ", ".join(f"{a:.1f}/{b:.1f}" for a, b in zip(*sides, strict=True)))


async def drain(folder: Path, lines: int, slots: int) -> None:
    async with Stack(folder / f"drain-{slots}") as stack:
        bench, rates = await Bench().start(stack, slots), []
        for name in ("one job", "small jobs"):
            if name == "one job":
                await bench.front.client.submit_job(job_file(["hi"] * lines))
            else:
                await bench.fill(lines)
            began, before = time.monotonic(), bench.cpu()
            await bench.hold(False)
            await until(bench.is_empty, 300)
            rates.append(lines / (time.monotonic() - began))
            cpu = (bench.cpu() - before) / lines * 1e3
            print(f"{slots} slots, {name}: {rates[-1]:.0f} lines/s, {cpu:.2f} ms of CPU a line")
            await bench.hold(True)
        print(f"{slots} slots: {rates[1] / rates[0]:.0%} of one job's rate")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("measure", choices=["queued", "drain"])
    parser.add_argument("--jobs", type=int, help="20,000 queued, or 2,000 to drain")
    parser.add_argument("--slots", type=int, nargs="+", default=[16, 32, 64, 128])


def main(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if options.measure == "queued":
            asyncio.run(queued(Path(folder), options.jobs or 20_000))
        for slots in options.slots if options.measure == "drain" else ():
            asyncio.run(drain(Path(folder), options.jobs or 2000, slots))
