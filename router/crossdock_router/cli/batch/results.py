"""Writes a job's results, and follows a new job to its end."""

import json
import os
import sys
from pathlib import Path

import click

from crossdock import Client, Job
from crossdock_router.cli.batch.progress import wait_for
from crossdock_router.cli.output import note, print_json, say


def check_output(output: str | None, source: str | None = None) -> None:
    """Before the job runs, not after."""
    if output in (None, "-"):
        return
    path = Path(output or "")
    if source not in (None, "-") and path.exists() and path.samefile(source or ""):
        raise click.ClickException(f"--output would overwrite the job file {source}.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise click.ClickException(f"Cannot write {output}: its folder is missing or read-only.")


def write_results(client: Client, job_id: str, output: str | None) -> None:
    lines = (f"{line}\n".encode() for line in client.result_lines(job_id))
    if output is None or output == "-":
        sys.stdout.buffer.writelines(lines)
        return
    path = Path(output).resolve()
    # A file appears whole or not at all. A device or a pipe is written directly.
    direct = path.exists() and not path.is_file()
    partial = Path(output) if direct else path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            file.writelines(lines)
        if not direct:
            partial.replace(path)
    except OSError as error:
        raise click.ClickException(f"Cannot write {output}: {error.strerror}.") from None
    finally:
        if not direct:
            partial.unlink(missing_ok=True)


def finish(client: Client, job: Job, wait: bool, output: str | None, as_json: bool) -> None:
    if output == "-":
        note(job.id)
    elif not as_json:
        say(job.id)
    if wait or output:
        try:
            job = wait_for(client, job.id)
        except KeyboardInterrupt:
            note(f"The job goes on. To stop it: crossdock batch cancel {job.id}")
            raise
        if output:
            write_results(client, job.id, output)
    if as_json and output != "-":
        print_json(json.loads(job.batch_json))
    if wait or output:
        summarize(job)


def summarize(job: Job) -> None:
    """Fails unless the job completed and at least one line succeeded."""
    summary = f"{job.id} {job.status}: {job.completed:,} succeeded, {job.failed:,} failed"
    if job.status != "completed" or not job.completed:
        raise click.ClickException("\n  ".join([summary, *job.errors]))
    note(summary)
