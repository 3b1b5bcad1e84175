"""Live: a short job with a near deadline, alone and beside a job of long lines that fills the pool.

The fake engine has 16 slots and takes 20 ms for a token. The other job's lines take 10 s each.
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

from support.stack import Stack, job_file, policy, pool
from support.waiting import until

SLOTS, DEADLINE = 16, 12
SHORT = job_file(["word " * 30] * 4 * SLOTS, max_tokens=30)
LONG = job_file(["word " * 500] * 20 * SLOTS, max_tokens=500)


async def seconds(beside: bool, features: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        async with Stack(Path(folder)) as stack:
            engine = await stack.engine(token=0.02)
            front = await stack.router(
                policy(pool(engine, max_concurrency=SLOTS, features=features))
            )
            await front.run_job(job_file(["word " * 30] * SLOTS, max_tokens=30))
            if beside:
                other = await front.client.submit_job(LONG)
                await until(lambda: len(engine.seen) >= 2 * SLOTS)
                await asyncio.sleep(1)
            began = time.monotonic()
            job, _ = await front.run_job(SHORT, deadline=DEADLINE)
            took = time.monotonic() - began
            if beside:
                await front.client.cancel_job(other.id)
                await front.client.wait_for_job(other.id)
            return f"{took:.1f} s, {job.completed} of {job.total} lines"


async def measure() -> None:
    print("alone:", await seconds(False, []))
    print("beside lines that resume:", await seconds(True, []))
    print("beside lines that cannot:", await seconds(True, ["-resume"]))


def main(options: argparse.Namespace) -> None:
    asyncio.run(measure())
