"""What the dashboard costs a router, and how soon it shows a fault. It needs Chromium on PATH.

The router's CPU time with ten open pages, beside that with none, for 30 pools and 2,000 open jobs.
Then the time from a fault to its showing on an open page.
"""

import argparse
import asyncio
import shutil
import time

import psutil
from playwright.async_api import async_playwright, expect

from support.real_engines import temporary_stack
from support.stack import chat, job_file, policy, pool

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


async def time_to_show() -> None:
    async with temporary_stack() as stack, async_playwright() as playwright:
        redis, dies, stalls = await stack.redis(), await stack.engine(), await stack.engine()
        front = await stack.router_process(policy(pool(dies, stalls)), redis=redis)
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = await browser.new_page()
        await page.goto(front.url)
        await expect(page.locator("#status")).to_have_text("All is well")

        async def shows(fault: str, text: str) -> None:
            began = time.monotonic()
            await page.locator("#problems", has_text=text).wait_for()
            print(f"{fault}: {time.monotonic() - began:.1f} s")

        await dies.stop()
        await shows("An engine dies", "is out")
        call = asyncio.create_task(front.post(chat("hold", stream=True)))
        await shows("An engine stalls", "have stalled")
        stalls.release.set()
        await call
        redis.kill()
        await shows("Redis dies", "Redis does not answer")
        await browser.close()


def main(options: argparse.Namespace) -> None:
    asyncio.run(cost_of_pages())
    asyncio.run(time_to_show())
