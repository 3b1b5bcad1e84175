"""Checks and ends the jobs that are due for it, a few of each tenant's at a time."""

import asyncio
from collections import defaultdict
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


@dataclass(eq=False)
class Chores:
    """The tasks that check and end jobs. A job has at most one at a time."""

    _jobs: OpenJobs
    _checker: Checker
    _closer: Closer
    _holds: Holds
    _background: Background
    _on_progress: Callable[[], None]

    def __post_init__(self) -> None:
        self.stopping = False
        self._busy: set[str] = set()
        self._turns = defaultdict[tuple[str, _Chore], asyncio.Semaphore](
            lambda: asyncio.Semaphore(_AT_ONCE)
        )
        """By tenant and kind of chore, so that a slow check does not delay another job's end."""

    def consider(self, job_id: str) -> None:
        """Starts the chore that the job is due for, if there is one."""
        job = self._jobs.get(job_id)
        if job is None or self.stopping or job_id in self._busy:
            return
        if chore := self._chore_for(job):
            self._busy.add(job_id)
            self._background.start(self._run(job, chore))

    def _chore_for(self, job: Job) -> _Chore | None:
        if job.plan is None and job.stop is None:
            return self._checker.check_stored
        return self._closer.close if self._closer.is_due(job) else None

    async def _run(self, job: Job, chore: _Chore) -> None:
        try:
            async with self._turns[job.submission.tenant, chore]:
                latest = None if self.stopping else self._jobs.get(job.id)
                if latest and self._chore_for(latest) == chore and await chore(latest):
                    self._holds.clear(job.id)
                    self._on_progress()
        except StoreUnavailable as error:
            self._holds.failed(job.id, str(error))
        except Exception:
            log.exception("chore_crashed", job=job.public_id)
        finally:
            self._busy.discard(job.id)
            # The chore may have failed, been another replica's, or been one step of several.
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self.consider, job.id)
