"""Background work that survives its own failures and ends with its owner."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

import structlog

from crossdock_router.errors import StoreUnavailable

log = structlog.get_logger()

_Item = TypeVar("_Item")


async def for_each(
    items: Iterable[_Item], step: Callable[[_Item], Awaitable[None]], at_once: int
) -> None:
    """Runs `step` for each item, `at_once` at a time. The first failure cancels the rest."""
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await step(item)

    workers = [asyncio.create_task(work()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()


async def wait_until(condition: Callable[[], bool], seconds: float | None) -> None:
    """Returns once the condition holds, or after so many seconds."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(0.005)


class Alarm:
    """A sleep that can be cut short."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def ring(self) -> None:
        self._event.set()

    async def sleep(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()
        self._event.clear()


class Background:
    """Owns background tasks: it logs their failures, and cancels them at shutdown."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stopping = False

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def repeat(
        self, step: Callable[[], Awaitable[None]], seconds: float, alarm: Alarm | None = None
    ) -> None:
        async def loop() -> None:
            while not self._stopping:
                try:
                    await step()
                except StoreUnavailable:
                    pass  # the store has logged it, and the next round tries again
                except Exception:
                    log.exception("background_step_failed", step=step.__qualname__)
                await (alarm.sleep(seconds) if alarm else asyncio.sleep(seconds))

        self.start(loop())

    async def stop(self) -> None:
        self._stopping = True
        # Libraries can swallow a cancellation that meets their own timeout, so ask again.
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=1)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, StoreUnavailable):
            log.error("background_task_failed", exc_info=error)
