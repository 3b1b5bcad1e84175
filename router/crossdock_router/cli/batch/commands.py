"""`crossdock batch`."""

import itertools
import json
from collections.abc import Callable
from datetime import datetime
from typing import Any

import click

from crossdock import Client, Job
from crossdock.v1 import jobs_pb2
from crossdock_router.cli import options
from crossdock_router.cli.batch.ending import failures, finish, max_failed, summarize
from crossdock_router.cli.batch.progress import added_cost, cost, time_left, wait_for
from crossdock_router.cli.batch.results import Output, with_output
from crossdock_router.cli.batch.submit import submit
from crossdock_router.cli.output import moment, note, print_fields, print_json, print_table

_job_id = click.argument("job_id", metavar="ID")
_wait = click.option("--wait", is_flag=True, help="Wait until the job ends.")
_output = with_output("Write the results here.")


@click.group()
@options.server
def batch() -> None:
    """Submit and manage batch jobs."""


batch.add_command(submit)


def _state(job: Job) -> str:
    return f"{job.status}, paused" if job.paused else job.status


def _step(step: jobs_pb2.PlanStep) -> str:
    pool = f"{step.pool} ({step.billing.replace('_', ' ')})"
    if step.HasField("starts_at"):
        return f"{step.endpoints:,} of {pool} from {moment(step.starts_at)}, if still needed"
    return f"{step.endpoints:,} of {pool}" if step.endpoints else f"{pool} when it has capacity"


def _show(job: Job, as_json: bool) -> None:
    if as_json:
        print_json(json.loads(job.batch_json))
        return
    print_fields(
        {
            "id": job.id,
            "status": _state(job),
            "lines": f"{job.completed:,} succeeded and {job.failed:,} failed of {job.total:,}",
            "reused": f"{job.reused_lines:,} lines" if job.reused_lines else "",
            "failures": failures(job),
            "cut short": f"{job.truncated_lines:,} by max_tokens" if job.truncated_lines else "",
            "cost": cost(job),
            "added to the bill": added_cost(job),
            "waiting": job.waiting,
            "time left": time_left(job),
            "late because": job.why_late,
            "plan": "; ".join(map(_step, job.plan)),
            "models": ", ".join(job.models),
            "eval": f"pinned to pool {job.pool}" if job.eval else "",
            "ran on": ", ".join(f"{p} ({n:,})" for p, n in sorted(job.lines_by_pool.items())),
            "tokens": f"{job.usage.prompt_tokens:,} in, {job.usage.completion_tokens:,} out",
            "tenant": job.tenant,
            "labels": ", ".join(f"{key}={value}" for key, value in sorted(job.labels.items())),
            "created": moment(job.created_at),
            "deadline": moment(job.deadline_at),
            "warnings": " ".join(job.warnings),
            "errors": "; ".join(job.errors),
        }
    )


@batch.command()
@_job_id
@_wait
@max_failed
@options.as_json
@options.with_client
def status(
    client: Client, job_id: str, wait: bool, max_failed: float | None, as_json: bool
) -> None:
    """Show a job. With --json, as OpenAI's Batch object."""
    job = wait_for(client, job_id) if wait else client.get_job(job_id)
    _show(job, as_json)
    if wait or (job.ended and max_failed is not None):
        summarize(job, max_failed)


@batch.command()
@_job_id
@_wait
@max_failed
@_output
@click.option("--json", is_flag=True, expose_value=False, help="Changes nothing; see --format.")
@options.with_client
def results(
    client: Client, job_id: str, wait: bool, max_failed: float | None, output: Output
) -> None:
    """Print one result for each input line, in input order, failures included."""
    output.check()
    job = wait_for(client, job_id) if wait else client.get_job(job_id)
    if job.errors:
        summarize(job)
    output.write(client, job.id)
    if not job.ended:
        note(f"The job is {job.status}, so these are the results so far. --wait gives them all.")
    elif max_failed is not None:
        summarize(job, max_failed)


def _cells(job: Job) -> tuple[object, ...]:
    counts = job.completed, job.failed, job.total
    return job.id, _state(job), *counts, moment(job.created_at), time_left(job)


@batch.command("list")
@click.option("--limit", type=click.IntRange(1), default=100, show_default=True)
@options.as_json
@options.with_client
def list_jobs(client: Client, limit: int, as_json: bool) -> None:
    """List jobs, newest first."""
    jobs = list(itertools.islice(client.list_jobs(), limit + 1))
    if as_json:
        print_json([json.loads(job.batch_json) for job in jobs[:limit]])
    else:
        headings = ["id", "status", "succeeded", "failed", "lines", "created", "time left"]
        print_table(headings, map(_cells, jobs[:limit]))
    if len(jobs) > limit:
        note("There are older jobs; raise --limit to see them.")


def _add_action(name: str, act: Callable[[Client, str], Job], about: str) -> None:
    @batch.command(name, help=about)
    @_job_id
    @options.as_json
    @options.with_client
    def command(client: Client, job_id: str, as_json: bool) -> None:
        _show(act(client, job_id), as_json)


_add_action("cancel", Client.cancel_job, "Stop a job. The results so far are kept.")
_add_action(
    "pause", Client.pause_job, "Start no more of a job's lines. Its deadline still applies."
)
_add_action("resume", Client.resume_job, "Go on with a paused job.")


@batch.command()
@_job_id
@click.option("--deadline", type=options.DEADLINE, help="Such as 2h, 08:00 or a timestamp.")
@options.max_usd
@options.as_json
@options.with_client
def update(client: Client, job_id: str, as_json: bool, **changes: Any) -> None:
    """Change a job's deadline or its limit of cost."""
    if not any(value is not None for value in changes.values()):
        raise click.UsageError("Give --deadline or --max-usd.")
    _show(client.update_job(job_id, **changes), as_json)


@batch.command()
@_job_id
@click.option("--deadline", type=options.DEADLINE, help="[default: as long as the first job had]")
@_wait
@max_failed
@_output
@options.as_json
@options.with_client
def retry(
    client: Client,
    job_id: str,
    deadline: float | datetime | None,
    wait: bool,
    max_failed: float | None,
    output: Output,
    as_json: bool,
) -> None:
    """Make a new job of the lines that did not succeed, and print its id."""
    output.check()
    finish(client, client.retry_job(job_id, deadline=deadline), wait, output, as_json, max_failed)
