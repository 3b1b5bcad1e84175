"""The calls lost when an engine hangs while its health route passes, beside an idle spill pool.

Ten callers, who each wait 3 s, take turns between two replicas.
"""

import argparse
import asyncio
import itertools

import uvloop

from benchmarks.report import print_header, print_row
from support.chaos.visible_faults import Scene
from support.real_engines import temporary_stack

CALLS = 10


async def count_lost(stream: bool, gap: float | None) -> int:
    async with temporary_stack() as stack:
        scene, calls = await Scene().start(stack), []
        scene.hang()
        for front in itertools.islice(itertools.cycle(scene.fronts), CALLS):
            calls.append(asyncio.create_task(scene.ask(front, stream=stream)))
            await (calls[-1] if gap is None else asyncio.sleep(gap))
        return CALLS - sum(await asyncio.gather(*calls))


async def measure() -> None:
    print_header("calls", "arriving", f"lost, of {CALLS}")
    for stream, gap in itertools.product((True, False), (None, 1.0)):
        arriving = "one after another" if gap is None else "one a second"
        print_row("streamed" if stream else "unstreamed", arriving, await count_lost(stream, gap))


def main(options: argparse.Namespace) -> None:
    uvloop.run(measure())
