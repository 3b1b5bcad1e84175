"""Live: bursts of chat and a flood of job lines, through a router, on a fake engine with 64 slots.

The engine takes 100 ms to a first token and 20 ms for each further one. It keeps its own account of
slot time, so the router does not mark its own work. The cases are those of sim_backfill.py.
"""

import argparse
import asyncio
import gc
import random
import statistics
import sys
import time
from pathlib import Path

import uvloop

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.engine import Engine
from support.real_engines import temporary_stack
from support.stack import Stack, chat, job_file, policy, pool
from support.waiting import until

SLOTS = 64
BURST_EVERY = 5
CASES = [(16, 50), (32, 50), (32, 200), (56, 50), (56, 200)]


class MeteredEngine(Engine):
    def __init__(self) -> None:
        super().__init__(prefill=0.1, token=0.02, slots=SLOTS)
        self.remember = False
        self.kept: list[tuple[float, float]] = []

    async def answer(self, request, body):
        started = time.monotonic()
        response = await super().answer(request, body)  # an aborted request never returns
        self.kept.append((started, time.monotonic()))
        return response

    def share_kept(self, start: float, end: float) -> float:
        held = sum(max(0.0, min(last, end) - max(first, start)) for first, last in self.kept)
        return held / (SLOTS * (end - start))


async def chat_p95(stack: Stack, url: str, size: int, bursts: int) -> float:
    """A burst every five seconds on average, its calls spread over 200 ms."""
    chance = random.Random(1)

    async def first_token(delay: float, tokens: int) -> float:
        await asyncio.sleep(delay)
        started, body = time.monotonic(), chat("word " * tokens, stream=True)
        async with stack.session.post(f"{url}/v1/chat/completions", json=body) as response:
            first = await response.content.readline()
            waited = time.monotonic() - started
            if (first + await response.content.read()).count(b"word") != tokens:
                raise RuntimeError(f"A chat call failed with status {response.status}.")
        return waited

    starts = [BURST_EVERY * burst + chance.uniform(0, 3) for burst in range(bursts)]
    calls = [
        first_token(start + chance.uniform(0, 0.2), chance.randint(25, 75))
        for start in starts
        for _ in range(size)
    ]
    return statistics.quantiles(await asyncio.gather(*calls), n=20)[-1]


async def run_case(stack: Stack, size: int, line_tokens: int, bursts: int) -> str:
    engine = await stack.engine(MeteredEngine)
    rules = policy(
        pool(engine, max_concurrency=SLOTS),
        pool(),
        interactive={"ttft_p95": "150ms"},
        batch={"backfill": ["gpu"]},
    )
    front = await stack.router_process(rules)
    idle = await chat_p95(stack, front.url, size, 2)

    chance = random.Random(2)
    lengths = [chance.randint(line_tokens // 2, line_tokens * 3 // 2) for _ in range(600 * bursts)]
    await front.client.submit_job(job_file("word " * length for length in lengths))
    await until(lambda: engine.running == SLOTS)
    start = time.monotonic()
    # The last burst is outside the window. It decides the fate of lines that began inside.
    loaded = await chat_p95(stack, front.url, size, bursts + 1)
    await asyncio.sleep(line_tokens * 1.5 * engine.token)
    kept = engine.share_kept(start, start + bursts * BURST_EVERY)
    return (
        f"| {size} | {line_tokens} | {idle * 1000:.0f} ms | {loaded * 1000:.0f} ms "
        f"| {loaded / idle:.2f} | {kept:.0%} |"
    )


async def main(bursts: int, cases: int) -> None:
    print(
        "| calls in a burst | tokens a line | idle p95 | backfilled p95 | ratio | slot time kept |"
    )
    print("|---" * 6 + "|")
    for size, line_tokens in CASES[:cases]:
        async with temporary_stack() as stack:
            print(await run_case(stack, size, line_tokens, bursts), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bursts", type=int, default=8)
    parser.add_argument("--cases", type=int, default=len(CASES))
    gc.disable()  # the engine runs in this process, and its pauses would pass for a slow engine
    uvloop.run(main(**vars(parser.parse_args())))
