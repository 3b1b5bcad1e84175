"""One chaos run: three routers, four engines, and Redis under Sentinel."""

import asyncio
import itertools
import json
import random
import time
from collections import Counter
from dataclasses import dataclass

from support.chaos.callers import Callers
from support.chaos.checker import Checker
from support.chaos.faults import POOL_TIMEOUT_SECONDS, Faults
from support.sentinel import SentinelGroup
from support.stack import collect, policy, pool

_CALLERS = 8
# A job is stuck if nothing has moved for this long after the last fault.
_PATIENCE_SECONDS = 60


@dataclass
class Outcome:
    checker: Checker
    faults: Counter
    # Bugs of other kinds: a router that exited or logged a traceback, or a caller's odd error.
    crashes: list[str]


async def run_chaos(stack, seed, fault_count, say=lambda text: None):
    """The seed fixes the order of each target's faults. Their overlap depends on timing."""
    redis, *engines = await asyncio.gather(
        SentinelGroup.start(stack),
        *(stack.engine_process("--token", 0.03, module="support.chaos.engine") for _ in range(4)),
    )
    rules = policy(pool(*engines, max_concurrency=16, timeout=f"{POOL_TIMEOUT_SECONDS}s"))
    fronts = await asyncio.gather(*(stack.router_process(rules, redis=redis) for _ in range(3)))
    checker, injected = Checker(), Counter()
    callers = Callers(fronts, checker, random.Random(f"{seed} callers"))
    faults = Faults(fronts, engines, redis, stack.session, random.Random(f"{seed} faults"))

    async def inject(kinds, rest, chance):
        for round_number in itertools.count():
            for fault in chance.sample(kinds, len(kinds)):
                await asyncio.sleep(
                    chance.uniform(1 / 6, 1) * (rest if round_number else min(rest, 2))
                )
                if round_number and injected.total() >= fault_count:
                    return  # the first round is always whole, so that every kind occurs
                injected[fault.__name__] += 1
                say(f"{injected.total():4} {fault.__name__}")
                await fault()

    async with asyncio.TaskGroup() as group:
        for _ in range(_CALLERS):
            group.create_task(callers.keep_calling())
        targets = faults.by_target()
        await asyncio.gather(
            *(inject(*target, random.Random(f"{seed} {n}")) for n, target in enumerate(targets))
        )
        callers.stopping = True
    for engine in engines:  # no fault is left to cut the long answers
        await stack.session.post(f"{engine.url}/hurry")
    await callers.resume_doubtful_jobs()
    # What Redis holds now is checked first, and then what the blob store alone can rebuild.
    for wipe in (False, True):
        if wipe:
            await faults.wipe_redis()
        listing = await _wait_for_ends(callers, checker)
        checker.saw_listing(listing)
        for expected in checker.jobs:
            await callers.read(expected)
    return Outcome(checker, injected, callers.odd_errors + _crashes(fronts))


async def _wait_for_ends(callers, checker):
    acknowledged = {expected.job_id for expected in checker.jobs}
    moved, before = time.monotonic(), None
    while True:
        jobs = await callers.ask(lambda front: collect(front.client.list_jobs()))
        if (state := [(job.status, job.completed) for job in jobs]) != before:
            moved, before = time.monotonic(), state
        done = all(job.ended for job in jobs) and acknowledged <= {job.id for job in jobs}
        if done or time.monotonic() - moved > _PATIENCE_SECONDS:
            return jobs
        await asyncio.sleep(0.5)


def _crashes(fronts):
    found = [f"a router exited: {f.process.log}" for f in fronts if not f.process.alive]
    for front in fronts:
        for line in front.process.log.read_text().splitlines():
            if "Traceback" in line:
                found.append(json.loads(line)["exception"] if line.startswith("{") else line)
    return found
