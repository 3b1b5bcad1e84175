"""`crossdock batch submit`."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import click
from rich import progress
from rich.console import Console

from crossdock import Client, CrossdockError, Job
from crossdock_router.cli import options
from crossdock_router.cli.batch.results import check_output, finish
from crossdock_router.cli.output import note, print_json, say
from crossdock_router.jobs.storage.records import Reading

_BAR_BYTES = 8 * 1024 * 1024


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option("--model", help="Replaces every line's model.")
@click.option("--deadline", type=options.DURATION, help="Such as 2h.  [default: the policy's]")
@click.option("--eval", is_flag=True, help="Keep every line on one pool.")
@click.option("--pool", help="Pin the job to one of the batch lane's pools.")
@options.labels
@click.option("--prompt-field", metavar="NAME", help="For plain JSON Lines and CSV: the prompt.")
@click.option("--template", metavar="TEXT", help="Or a prompt with fields, as in 'Q: {question}'.")
@click.option("--id-field", metavar="NAME", help="The custom_id.  [default: the row's number]")
@click.option("--system", metavar="TEXT", help="A system message for each plain row.")
@click.option(
    "--route",
    type=click.Choice(["chat", "completions", "embeddings", "responses"]),
    help="For rows that name no url.  [default: chat]",
)
@click.option("--max-tokens", type=click.IntRange(0, 2**31 - 1), help="Replaces every line's.")
@click.option("--temperature", type=float, help="Replaces every line's.")
@click.option("--idempotency-key", metavar="KEY", help="A repeat returns the first job.")
@click.option("--dry-run", is_flag=True, help="Check and count the file; run nothing.")
@click.option("--wait", is_flag=True, help="Wait until the job ends.")
@click.option("--output", type=click.Path(dir_okay=False), help="Wait, and write the results here.")
@options.as_json
@options.with_client
def submit(
    client: Client, file: str, wait: bool, output: str | None, as_json: bool, **settings: Any
) -> None:
    """Submit FILE, or standard input with -, and print the job's id.

    FILE holds OpenAI's batch lines, or plain rows of JSON or CSV. It is checked whole first.
    """
    check_output(output, file)
    name = "standard input" if file == "-" else click.format_filename(file, shorten=True)
    with _on_disk(file) as path:
        try:
            with _opened(path) as stream:
                job = client.submit_job(stream, filename=name, **settings)
        except CrossdockError as error:
            if not (settings["dry_run"] and error.unreachable):
                raise
            job = _check_here(path, name, settings)
    for warning in job.warnings:
        note(f"Warning: {warning}")
    if settings["dry_run"]:
        _print_check(job, as_json)
    else:
        finish(client, job, wait, output, as_json)


@contextlib.contextmanager
def _on_disk(file: str) -> Iterator[Path]:
    """A pipe is read to its end first, so that a failure on the way submits nothing."""
    try:
        if file != "-" and Path(file).is_file():
            yield Path(file)
            return
        with tempfile.NamedTemporaryFile() as copy, click.open_file(file, "rb") as pipe:
            shutil.copyfileobj(pipe, copy)
            copy.flush()
            yield Path(copy.name)
    except OSError as error:
        raise click.ClickException(f"Cannot read {file}: {error.strerror}.") from None


def _opened(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    quiet = path.stat().st_size < _BAR_BYTES or not sys.stderr.isatty()
    console = Console(stderr=True)
    return progress.open(path, "rb", description="uploading", console=console, disable=quiet)


def _check_here(path: Path, name: str, settings: dict[str, Any]) -> Job:
    from crossdock_router.jobs.intake.ingest import ingest

    given = {key: settings[key] for key in Reading.__struct_fields__ if settings[key] is not None}
    checked = ingest(path, None, Reading(**given))
    if problems := [*map(str, checked.problems), *filter(None, [checked.failure])]:
        raise click.ClickException("\n  ".join([f"{name} was refused:", *problems]))
    return Job(
        total=sum(part.lines for part in checked.parts),
        models=list(dict.fromkeys(part.model for part in checked.parts)),
        estimated_prompt_tokens=sum(part.prompt_tokens for part in checked.parts),
        warnings=[*checked.warnings, "No router answered, so the models were not checked."],
    )


def _print_check(job: Job, as_json: bool) -> None:
    tokens, models = job.estimated_prompt_tokens, list(job.models)
    if as_json:
        print_json(
            {
                "lines": job.total,
                "estimated_prompt_tokens": tokens,
                "models": models,
                "warnings": list(job.warnings),
            }
        )
    else:
        say(f"{job.total:,} lines, about {tokens:,} prompt tokens, for {', '.join(models)}")
