"""Waits for a job behind a progress bar, also across a restart of the router."""

import sys
import time

import grpc
from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from crossdock import Client, CrossdockError, Job
from crossdock_policies.policy.durations import format_duration
from crossdock_router.cli.output import dollars, note, printable

_OUTAGE_SECONDS = 120.0


def time_left(job: Job) -> str:
    if not job.HasField("estimated_finish_at"):
        return ""
    late = ", past its deadline" if job.estimated_finish_at > job.deadline_at else ""
    return f"about {format_duration(max(1, round(job.estimated_finish_at - time.time())))}{late}"


def cost(job: Job) -> str:
    if not job.HasField("usd"):
        return f"unknown: {job.why_no_price}"
    if job.sampled_from:
        return f"{dollars(job.usd)} for the sample"
    if job.ended or not job.HasField("estimated_usd"):
        return dollars(job.usd)
    return f"{dollars(job.usd)} so far, of about {dollars(job.estimated_usd)}"


def added_cost(job: Job) -> str:
    if not (job.HasField("added_usd") and job.usd):
        return ""
    paid_for = job.usd - job.added_usd
    share = f"; the other {dollars(paid_for)} is capacity that is already paid for"
    return dollars(job.added_usd) + (share if paid_for > job.usd / 1e6 else "")


def wait_for(client: Client, job_id: str) -> Job:
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[detail]}"),
    )
    last_seen, outage, waiting = None, False, ""
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        bar = progress.add_task("waiting", total=None, detail="")
        while True:
            try:
                for job in client.watch_job(job_id):
                    last_seen, outage = time.monotonic(), False
                    job_id = job.id  # a later job may share a prefix
                    details = (
                        job.failed and f"{job.failed} failed",
                        job.usd and cost(job),
                        job.waiting or time_left(job),
                    )
                    progress.update(
                        bar,
                        description=job.status,
                        total=job.total or None,
                        completed=job.completed + job.failed,
                        detail=escape(printable("; ".join(str(d) for d in details if d))),
                    )
                    if job.waiting not in ("", waiting) and not sys.stderr.isatty():
                        note(f"Waiting: {job.waiting}")
                    waiting = job.waiting
                    if job.ended:
                        return job
            except CrossdockError as error:
                if last_seen is None or error.status is not grpc.StatusCode.UNAVAILABLE:
                    raise
                if not outage:
                    last_seen, outage = time.monotonic(), True
                    note(f"{error} The job is safe; trying again.")
                if time.monotonic() - last_seen > _OUTAGE_SECONDS:
                    raise
                time.sleep(1)
