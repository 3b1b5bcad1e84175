"""What the dashboard costs a router.

The router's CPU time with ten open pages, beside that with none, for 30 pools and 2,000 open jobs.
"""

import argparse
import asyncio
import time

import psutil

from support.real_engines import temporary_stack
from support.stack import job_file, policy, pool

ROUTES = ("state", "jobs", "spend", "calls", "runs", "history")
POLL_SECONDS, ROUNDS = 2, 6


async def cost_of_pages() -> None:
    """Plain clients send the page's requests, since ten browsers would fill a core."""
    async with temporary_stack() as stack:
        engine = await stack.engine()
        rules = policy(pool(engine, max_concurrency=4))
        rules["pools"] |= {f"pool-{n}": pool(engine) for n in range(29)}
        front = await stack.router_process(rules, redis=await stack.redis())
        for _ in range(100):
            await asyncio.gather(*(front.client.submit_job(job_file(["hold"])) for _ in range(20)))
        router = psutil.Process(front.process.process.pid)

        async def page(delay: float) -> None:
            for _ in range(ROUNDS):
                await asyncio.sleep(delay)
                for route in ROUTES:
                    assert (await front.request("GET", f"/dashboard/{route}")).status == 200
                await asyncio.sleep(POLL_SECONDS - delay)

        share = {0: 0.0, 10: 0.0}
        for count in (0, 10, 10, 0):
            used, began = sum(router.cpu_times()[:2]), time.monotonic()
            pages = (page(POLL_SECONDS * n / 10) for n in range(count))
            await asyncio.gather(asyncio.sleep(POLL_SECONDS * ROUNDS), *pages)
            share[count] += (sum(router.cpu_times()[:2]) - used) / (time.monotonic() - began) / 2
        print(
            f"Of a core: {share[0]:.1%} with no page, and {share[10] - share[0]:.1%} more for ten."
        )


def main(options: argparse.Namespace) -> None:
    asyncio.run(cost_of_pages())
