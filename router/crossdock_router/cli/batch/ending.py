"""Follows a new job to its end, and says how it went and what it cost."""

import json

import click

from crossdock import Client, Job
from crossdock_policies.policy.values import read_share
from crossdock_router.cli import options
from crossdock_router.cli.batch.progress import cost, wait_for
from crossdock_router.cli.batch.results import Output
from crossdock_router.cli.output import note, print_json, say

max_failed = click.option(
    "--max-failed",
    type=options.Parsed("share", read_share),
    help="At the end, exit with 1 if more than this share of lines failed, such as 5%.",
)


def finish(
    client: Client, job: Job, wait: bool, output: Output, as_json: bool, max_failed: float | None
) -> None:
    waits = wait or output.place is not None or max_failed is not None
    if output.place == "-":
        note(job.id)
    elif not as_json:
        say(job.id)
    if waits:
        job = wait_through(client, job)
        if output.place:
            output.write(client, job.id)
    if as_json and output.place != "-":
        print_json(json.loads(job.batch_json))
    if waits:
        summarize(job, max_failed)


def wait_through(client: Client, job: Job) -> Job:
    try:
        return wait_for(client, job.id)
    except KeyboardInterrupt:
        note(f"The job goes on. To stop it: crossdock batch cancel {job.id}")
        raise


def failures(job: Job) -> str:
    return ", ".join(
        f"{n:,} {code}" for code, n in sorted(job.failures.items(), key=lambda f: (-f[1], f[0]))
    )


def summarize(job: Job, max_failed: float | None = None) -> None:
    """Fails unless the job completed, a line succeeded, and no more than `max_failed` did not."""
    lines = [f"{job.id} {job.status}: {job.completed:,} succeeded, {job.failed:,} failed"]
    lines += [f"Failures: {failures(job)}"] if job.failures else []
    lines += [f"Cut short by max_tokens: {job.truncated_lines:,}"] if job.truncated_lines else []
    lines += [f"Cost: {cost(job)}"] if job.total else []
    too_many = max_failed is not None and job.failed > max_failed * job.total
    lines += ["More lines failed than --max-failed allows."] if too_many else []
    if job.status != "completed" or not job.completed or too_many:
        raise click.ClickException("\n  ".join([*lines, *job.errors]))
    note("\n  ".join(lines))
