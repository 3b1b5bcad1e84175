"""The batching loop. It runs on its own thread, and is the only link to the server's thread."""

import asyncio
import math
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from crossdock_backends.worker.errors import RequestError


class Prioritised(Protocol):
    """Work that has a priority. A lower number is more urgent."""

    priority: int


Work = TypeVar("Work", bound=Prioritised)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Load:
    """The gauges that the worker exports as metrics."""

    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    compilations: int = 0  # Counted since warm-up.
    cache_tokens: int = 0  # The size of the prefix cache.


@dataclass(frozen=True)
class Outcome(Generic[Work, Result]):
    """One step's result for one piece of work."""

    work: Work
    result: Result | RequestError
    last: bool


class Stepper(Protocol[Work, Result]):
    """A model's queue of work, which the engine advances one step at a time."""

    def add(self, work: Work) -> None: ...

    def remove(self, work: Work) -> None: ...

    def load(self) -> Load: ...

    def step(self, outranked: Callable[[int], bool]) -> list[Outcome[Work, Result]]:
        """Runs one step. `outranked(priority)` says whether more urgent work has arrived since."""


class Engine(Generic[Work, Result]):
    """The batching loop. `run` runs on the engine's thread, and all else on the event loop."""

    def __init__(self, stepper: Stepper[Work, Result], loop: asyncio.AbstractEventLoop) -> None:
        self._stepper = stepper
        self._loop = loop
        self._inboxes: dict[Work, asyncio.Queue[Outcome[Work, Result]]] = {}
        self._failure: RequestError | None = None

        self._changed = threading.Condition()
        self._arrived: list[Work] = []
        self._abandoned: list[Work] = []
        self._most_urgent_arrival = math.inf

    def load(self) -> Load:
        load = self._stepper.load()
        return replace(load, waiting=load.waiting + len(self._arrived))

    @contextmanager
    def submit(self, works: list[Work]) -> Iterator[AsyncIterator[tuple[Work, Result]]]:
        """Yields results as they come. Leaving the block aborts all unfinished work."""
        if self._failure:
            raise self._failure
        inbox: asyncio.Queue[Outcome[Work, Result]] = asyncio.Queue()
        self._inboxes.update(dict.fromkeys(works, inbox))
        with self._changed:
            self._arrived += works
            self._most_urgent_arrival = min(
                self._most_urgent_arrival, *(work.priority for work in works)
            )
            self._changed.notify()
        try:
            yield _results(inbox, len(works))
        finally:
            if unfinished := [work for work in works if self._inboxes.pop(work, None)]:
                with self._changed:
                    self._abandoned += unfinished
                    self._changed.notify()

    def stop(self, failure: RequestError) -> None:
        """Ends `run`, and gives `failure` to every caller."""
        with self._changed:
            self._failure = failure
            self._most_urgent_arrival = -math.inf
            self._changed.notify()
        self._deliver([Outcome(work, failure, last=True) for work in self._inboxes])

    def run(self) -> None:
        while self._wait_for_work():
            outcomes = self._stepper.step(lambda priority: self._most_urgent_arrival < priority)
            if outcomes:
                self._loop.call_soon_threadsafe(self._deliver, outcomes)

    def _wait_for_work(self) -> bool:
        with self._changed:
            while not self._failure:
                for work in self._arrived:
                    self._stepper.add(work)
                for work in self._abandoned:
                    self._stepper.remove(work)
                self._arrived, self._abandoned = [], []
                self._most_urgent_arrival = math.inf
                load = self._stepper.load()
                if load.running or load.waiting:
                    return True
                self._changed.wait()
        return False

    def _deliver(self, outcomes: list[Outcome[Work, Result]]) -> None:
        for outcome in outcomes:
            if inbox := self._inboxes.get(outcome.work):
                inbox.put_nowait(outcome)
                if outcome.last:
                    del self._inboxes[outcome.work]


async def _results(
    inbox: asyncio.Queue[Outcome[Work, Result]], unfinished: int
) -> AsyncIterator[tuple[Work, Result]]:
    while unfinished:
        outcome = await inbox.get()
        if isinstance(outcome.result, RequestError):
            raise outcome.result
        unfinished -= outcome.last
        yield outcome.work, outcome.result
