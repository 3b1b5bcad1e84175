"""Jobs that will be late, or cannot run."""

from collections.abc import Iterator
from itertools import islice

from crossdock.v1.admin_pb2 import Problem
from crossdock_router.jobs.run.dispatcher import Dispatcher
from crossdock_router.jobs.storage.records import Job

_NAMED = 3


def job_problems(dispatcher: Dispatcher) -> Iterator[Problem]:
    late, waiting = dispatcher.count_late_and_waiting()
    jobs, forecast = dispatcher.jobs.values(), dispatcher.forecast
    if late:
        some = islice((job for job in jobs if forecast(job.id).on_time is False), min(late, _NAMED))
        yield Problem(
            kind="jobs_late",
            severity="warning",
            summary=f"{_jobs(late)} will be late",
            cause="At the measured speed, the lines that are left do not end by the deadline",
            affects=_names(list(some), late),
            next_step="Add endpoints, or move the deadline with `crossdock batch update`.",
        )
    if waiting:
        held = list(islice((job for job in jobs if forecast(job.id).waiting), min(waiting, _NAMED)))
        yield Problem(
            kind="jobs_waiting",
            severity="warning",
            summary=f"{_jobs(waiting)} cannot run",
            cause="; ".join(dict.fromkeys(forecast(job.id).waiting or "" for job in held)),
            affects=_names(held, waiting),
            next_step="`crossdock batch status` gives each job's cause. A start needs only time.",
        )


def _jobs(count: int) -> str:
    return "1 job" if count == 1 else f"{count:,} jobs"


def _names(some: list[Job], count: int) -> str:
    names = [
        job.public_id + (f" of {who}" if (who := job.submission.tenant) else "") for job in some
    ]
    return ", ".join(names) + (f" and {count - len(some):,} more" if count > len(some) else "")
