"""Checks and ends the jobs that are due for it, a few of each tenant's at a time."""

import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import structlog

from crossdock_router.background import Background
from crossdock_router.errors import StoreUnavailable
from crossdock_router.jobs.intake.checker import Checker
from crossdock_router.jobs.run.holds import Holds
from crossdock_router.jobs.run.open_jobs import OpenJobs
from crossdock_router.jobs.storage.records import Job
from crossdock_router.jobs.upkeep.closer import Closer

log = structlog.get_logger()

_AT_ONCE = 64
_RETRY_SECONDS = 0.4

_Chore = Callable[[Job], Awaitable[bool]]
_Line = tuple[str, _Chore]
"""A tenant's chores of one kind, so that a slow check keeps no job from ending."""


@dataclass(eq=False)
class Chores:
    _jobs: OpenJobs
    _checker: Checker
    _closer: Closer
    _holds: Holds
    _background: Background
    _on_progress: Callable[[], None]

    def __post_init__(self) -> None:
        self.stopping = False
        self._waiting: dict[_Line, OrderedDict[str, None]] = defaultdict(OrderedDict)
        self._workers: Counter[_Line] = Counter()
        self._running: set[str] = set()
        self._later: deque[tuple[float, str]] = deque()

    def consider(self, job: Job) -> None:
        if chore := self._chore_for(job):
            line = job.submission.tenant, chore
            self._waiting[line][job.id] = None
            if self._workers[line] < _AT_ONCE:
                self._workers[line] += 1
                self._background.start(self._work(line))

    def retry(self) -> None:
        """A chore may have failed, been another replica's, or been one step of several."""
        while self._later and self._later[0][0] < time.monotonic():
            if job := self._jobs.get(self._later.popleft()[1]):
                self.consider(job)

    def _chore_for(self, job: Job) -> _Chore | None:
        if job.plan is None and job.stop is None:
            return self._checker.check_stored
        return self._closer.close if self._closer.is_due(job) else None

    async def _work(self, line: _Line) -> None:
        waiting, chore = self._waiting[line], line[1]
        try:
            while waiting and not self.stopping:
                job = self._jobs.get(waiting.popitem(last=False)[0])
                if job and job.id not in self._running and self._chore_for(job) == chore:
                    await self._run(job, chore)
        finally:
            self._workers[line] -= 1

    async def _run(self, job: Job, chore: _Chore) -> None:
        self._running.add(job.id)
        try:
            if await chore(job):
                self._holds.clear(job.id)
                self._on_progress()
        except StoreUnavailable as error:
            self._holds.failed(job.id, str(error))
        except Exception:
            log.exception("chore_crashed", job=job.public_id)
        finally:
            self._running.discard(job.id)
            self._later.append((time.monotonic() + _RETRY_SECONDS, job.id))
