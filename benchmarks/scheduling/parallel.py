"""Runs the cases of a live benchmark at the same time, each in its own process."""

import asyncio
import gc
import multiprocessing
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor

import uvloop

from support.real_engines import temporary_stack

Meet = Callable[[], Awaitable[object]]
"""Waits for the cases that run beside this one."""


def _run_one(case, barrier, delay: float):
    async def meet() -> None:
        await asyncio.to_thread(barrier.wait)
        await asyncio.sleep(delay)

    async def run():
        async with temporary_stack() as stack:
            return await case.run(stack, meet)

    gc.disable()  # the engine runs in this process, and its pauses would pass for a slow engine
    try:
        return uvloop.run(run())
    except BaseException:
        barrier.abort()
        raise


def side_by_side(cases: list) -> list:
    """Runs each case in its own process, staggered so that their bursts do not meet."""
    with multiprocessing.Manager() as manager, ProcessPoolExecutor(len(cases)) as processes:
        barrier = manager.Barrier(len(cases))
        runs = [processes.submit(_run_one, case, barrier, n * 0.5) for n, case in enumerate(cases)]
        if failures := [failure for run in runs if (failure := run.exception())]:
            raise ExceptionGroup("Some cases failed.", failures)
        return [run.result() for run in runs]
