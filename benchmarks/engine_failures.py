"""Engines that fail while /health passes: what callers lose, and how soon a healed one is back.

python benchmarks/engine_failures.py
"""

import asyncio
import itertools
import random
import sys
import tempfile
import time
from pathlib import Path

import structlog
import uvloop

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.engine import Engine, answers, is_test
from support.stack import Stack, chat, job_file, policy, pool
from support.waiting import until

COUNT = 400
# The pause between tests is at its longest after 8 s, or after 70 s if each takes its full 10 s.
# Three lengths meet three points of that cycle.
OUTAGES = {"500": (15, 16.7, 18.3), "404": (15, 16.7, 18.3), "stall": (80, 85, 90)}
WINDOW_SECONDS = 2


def failing(status: int):
    return answers(status, {"error": {"message": "broken"}})


async def stalling(request, body):
    await asyncio.Event().wait()  # even once the engine has healed


async def fast_errors(stack: Stack) -> bool:
    engines = [await stack.engine(token=0.02) for _ in range(8)]
    front = await stack.router(policy(pool(*engines)))
    for engine in engines[:3]:
        engine.script = failing(500)
    numbers, statuses = iter(range(COUNT)), []

    async def call() -> None:
        for number in numbers:
            statuses.append((await front.post(chat(f"call {number}"))).status)

    await asyncio.gather(*(call() for _ in range(16)))
    good, wasted = statuses.count(200), sum(len(engine.seen) for engine in engines[:3])
    print(f"3 of 8 answer 500: {good} of {COUNT} calls succeed; {wasted} tries met a broken one")
    return good >= 0.99 * COUNT


async def unloaded_model(stack: Stack) -> bool:
    engines = [await stack.engine(token=0.02) for _ in range(2)]
    front = await stack.router(policy(pool(*engines)))
    engines[0].script = failing(404)
    job, _ = await front.run_job(job_file(f"line {n}" for n in range(COUNT)))
    wasted = len(engines[0].seen)
    print(f"1 of 2 answers 404: {job.completed} of {COUNT} lines succeed; {wasted} tries met it")
    return job.completed == COUNT


async def busy_pool(stack: Stack) -> bool:
    engines = [await stack.engine(token=0.1) for _ in range(2)]
    front = await stack.router(policy(pool(*engines, max_concurrency=16)))
    job = await front.client.submit_job(job_file(f"line {n}" for n in range(COUNT)))
    await until(lambda: sum(engine.answered for engine in engines) >= 50)
    tries = []

    async def busy(request, body):
        tries.append(is_test(request))
        return await failing(503)(request, body)

    for script, seconds in ((busy, 20), (None, 0)):
        for engine in engines:
            engine.script = script
        await asyncio.sleep(seconds)
    job = await front.client.wait_for_job(job.id, timeout=60)
    print(
        f"The pool answers 503 for 20 s: {job.completed} of {COUNT} lines succeed; "
        f"meanwhile {tries.count(False)} tries of lines and {tries.count(True)} test requests"
    )
    return job.completed == COUNT


async def seconds_to_full_share(stack: Stack, way: str, outage: float) -> float:
    """Until the end of the first window in which it answers 90% of an even share."""
    served: list[tuple[float, Engine]] = []

    class Timed(Engine):
        async def answer(self, request, body):
            if not is_test(request):
                await asyncio.sleep(random.uniform(0.5, 1.5))
                served.append((time.monotonic(), self))
            return await super().answer(request, body)

    engines = [await stack.engine(Timed) for _ in range(4)]
    front = await stack.router(policy(pool(*engines, max_concurrency=16, timeout="10s")))
    numbers, patient = itertools.count(), engines[0]

    async def call() -> None:
        while True:
            await front.post(chat(f"{next(numbers)} call"))

    def has_its_share() -> bool:
        recent = [engine for at, engine in served if at > time.monotonic() - WINDOW_SECONDS]
        return recent.count(patient) >= max(1, 0.9 * len(recent) / len(engines))

    callers = [asyncio.create_task(call()) for _ in range(48)]
    try:
        await asyncio.sleep(2)
        patient.script = stalling if way == "stall" else failing(int(way))
        await asyncio.sleep(outage)
        patient.script, healed = None, time.monotonic()
        await until(has_its_share, 120)
        return time.monotonic() - healed
    finally:
        for caller in callers:
            caller.cancel()


async def main(folder: Path) -> bool:
    met = []
    for case in (fast_errors, unloaded_model, busy_pool):
        (folder / case.__name__).mkdir()
        async with Stack(folder / case.__name__) as stack:
            met.append(await case(stack))
    for way, outages in OUTAGES.items():
        (folder / way).mkdir()
        async with Stack(folder / way) as stack:
            times = await asyncio.gather(*(seconds_to_full_share(stack, way, s) for s in outages))
        print(f"Full share after {way}: {', '.join(f'{seconds:.1f}' for seconds in times)} s")
        met.append(max(times) < 30)
    return all(met)


if __name__ == "__main__":
    structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not uvloop.run(main(Path(scratch))))
