"""Jobs that will be late, cannot run, or have ended badly."""

from collections.abc import Iterator, Sequence
from itertools import islice

from crossdock.v1.admin_pb2 import Problem
from crossdock_router.jobs.run.dispatcher import Dispatcher
from crossdock_router.jobs.storage.bad_ends import BadEnd
from crossdock_router.jobs.storage.records import Job
from crossdock_router.jobs.upkeep.webhooks import Webhooks

_NAMED = 3


def job_problems(dispatcher: Dispatcher) -> Iterator[Problem]:
    late, waiting = dispatcher.count_late_and_waiting()
    jobs, forecast = dispatcher.jobs.values(), dispatcher.forecast
    if late:
        all_late = (job for job in jobs if forecast(job.id).on_time is False)
        some = list(islice(all_late, min(late, _NAMED)))
        yield Problem(
            kind="jobs_late",
            severity="warning",
            summary=f"{_jobs(late)} will be late",
            cause=_sentence(forecast(job.id).why_late for job in some),
            affects=_names([_named(job) for job in some], late),
            next_step="Add endpoints, or move the deadline with `crossdock batch update`.",
        )
    if waiting:
        held = list(islice((job for job in jobs if forecast(job.id).waiting), min(waiting, _NAMED)))
        yield Problem(
            kind="jobs_waiting",
            severity="warning",
            summary=f"{_jobs(waiting)} cannot run",
            cause="; ".join(dict.fromkeys(forecast(job.id).waiting or "" for job in held)),
            affects=_names([_named(job) for job in held], waiting),
            next_step="`crossdock batch status` gives each job's cause. A start needs only time.",
        )


def ended_job_problems(ends: Sequence[BadEnd]) -> Iterator[Problem]:
    if expired := [end for end in ends if end.has_expired]:
        left = sum(end.total - end.completed - end.failed for end in expired)
        yield Problem(
            kind="jobs_expired",
            severity="warning",
            summary=f"{_jobs(len(expired))} expired in the last hour",
            cause=f"The deadline passed before {left:,} of the lines had finished",
            affects=_names([end[:2] for end in expired[:_NAMED]], len(expired)),
            next_step="`crossdock batch retry ID` runs the lines that are left.",
        )
    if failed := [end for end in ends if not end.has_expired]:
        lines, total = sum(end.failed for end in failed), sum(end.total for end in failed)
        yield Problem(
            kind="jobs_failed",
            severity="warning",
            summary=f"Most lines of {_jobs(len(failed))} failed in the last hour",
            cause=f"{lines:,} of {total:,} lines ended in an error",
            affects=_names([end[:2] for end in failed[:_NAMED]], len(failed)),
            next_step="`crossdock batch status ID` counts the errors by their code.",
        )


def _jobs(count: int) -> str:
    return "1 job" if count == 1 else f"{count:,} jobs"


def _sentence(causes: Iterator[str]) -> str:
    text = "; ".join(dict.fromkeys(causes))
    return text[:1].upper() + text[1:]


def _named(job: Job) -> tuple[str, str]:
    return job.public_id, job.submission.tenant


def _names(some: Sequence[tuple[str, str]], count: int) -> str:
    names = [job_id + (f" of {tenant}" if tenant else "") for job_id, tenant in some]
    return ", ".join(names) + (f" and {count - len(some):,} more" if count > len(some) else "")


def webhook_problems(webhooks: Webhooks) -> Iterator[Problem]:
    for tenant, cause in webhooks.failures():
        yield Problem(
            kind="webhook_failing",
            severity="warning",
            subject=tenant,
            summary=f"The webhook of tenant {tenant} keeps failing",
            cause=cause,
            affects="Its events, which are tried again for three days",
            next_step="Repair the receiver, or correct the tenant's `webhook` in the policy.",
        )
