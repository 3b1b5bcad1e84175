"""The dashboard's jobs, a page at a time: late and stuck ones, other open ones, then ended ones."""

from dataclasses import dataclass
from typing import Any

from crossdock_router.admin.messages import plain
from crossdock_router.errors import StoreUnavailable
from crossdock_router.jobs.run.dispatcher import Dispatcher
from crossdock_router.jobs.service import Jobs
from crossdock_router.jobs.storage.records import Job
from crossdock_router.jobs.upkeep.recovery import Recovery
from crossdock_router.jobs.views import job_message
from crossdock_router.policy.tenants import ANY_ADMIN

PAGE = 8


@dataclass(eq=False)
class JobList:
    """Reads pages of jobs for the dashboard."""

    _jobs: Jobs
    _dispatcher: Dispatcher
    _recovery: Recovery

    async def page(self, number: int, ended_only: bool) -> dict[str, Any]:
        if not (await self._recovery.has_finished() and self._dispatcher.has_followed):
            raise StoreUnavailable("The jobs are being read back from the blob store.")
        running = self._dispatcher.jobs
        first = [] if ended_only else sorted(running.newest_batches(), key=self._is_well)
        start, stop = (number - 1) * PAGE, number * PAGE + 1
        jobs = first[start:stop]
        if stop > len(first):
            skipped = max(0, start - len(first))
            jobs += await self._jobs.others(ANY_ADMIN, running, skipped, stop - len(first))
        rows = [self._row(job) for job in jobs[:PAGE]]
        return {"jobs": rows, "more": len(jobs) > PAGE, "ended_only": ended_only}

    def _is_well(self, job: Job) -> bool:
        forecast = self._dispatcher.forecast(job.id)
        return not forecast.waiting and forecast.on_time is not False

    def _row(self, job: Job) -> dict[str, Any]:
        forecast = self._dispatcher.forecast(job.id)
        row: dict[str, Any] = plain(job_message(job, forecast))
        return row | {"batch_json": None, "late": forecast.on_time is False}
