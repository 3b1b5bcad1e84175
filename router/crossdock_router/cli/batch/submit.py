"""`crossdock batch submit`."""

import contextlib
import glob
import json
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
from crossdock._requests import job_options, with_warnings
from crossdock._tables.places import is_url
from crossdock._tables.sources import kind_of, open_source
from crossdock_policies.encoding import decode_text
from crossdock_router.cli import options
from crossdock_router.cli.batch.ending import finish, max_failed, summarize, wait_through
from crossdock_router.cli.batch.results import Output, with_output
from crossdock_router.cli.batch.sample import show_sample
from crossdock_router.cli.output import note, print_json, say
from crossdock_router.jobs.storage.records import Reading

_BAR_BYTES = 8 * 1024 * 1024


def _json_object(context: click.Context, option: click.Parameter, given: str | None) -> Any:
    if given is None:
        return None
    try:
        inline = given.lstrip().startswith("{")
        value = json.loads(given if inline else decode_text(Path(given).read_bytes()))
    except OSError as error:
        raise click.BadParameter(f"cannot read {given}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise click.BadParameter("expected a JSON object.")
    return value


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
@click.option("--model", help="Replaces every line's model.")
@click.option(
    "--deadline",
    type=options.DEADLINE,
    help="Such as 2h, 08:00 or a timestamp.  [default: the policy's]",
)
@click.option("--reuse", metavar="JOB|latest", help="Copy its results for identical requests.")
@options.max_usd
@click.option("--revision", help="Run only on these weights, and wait for them.")
@click.option("--eval", is_flag=True, help="Keep every line on one pool.")
@click.option("--pool", help="Pin the job to one of the batch lane's pools.")
@click.option(
    "--resume/--no-resume",
    default=True,
    help="Whether a line that is cut continues its answer, or restarts.  [default: resume]",
)
@options.labels
@click.option("--prompt-field", metavar="NAME", help="For a table or plain rows: the prompt.")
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
@click.option("--body", metavar="JSON|FILE", callback=_json_object, help="Fields for every line.")
@click.option(
    "--schema",
    metavar="JSON|FILE",
    callback=_json_object,
    help="A JSON Schema that every answer obeys.",
)
@click.option("--sheet", metavar="NAME", help="[default: the first that has the named columns]")
@click.option(
    "--sample",
    type=click.IntRange(2),
    metavar="N",
    help="Run N random lines, and estimate the whole job.",
)
@click.option("--seed", type=click.IntRange(0, 2**31 - 1), help="Draws another --sample.")
@click.option("--idempotency-key", metavar="KEY", help="A repeat returns the first job.")
@click.option("--dry-run", is_flag=True, help="Check and count the file; run nothing.")
@click.option("--wait", is_flag=True, help="Wait until the job ends.")
@with_output("Wait, and write the results here.")
@max_failed
@options.as_json
@options.with_client
def submit(
    client: Client,
    file: str,
    wait: bool,
    output: Output,
    max_failed: float | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Submit FILE, or standard input with -, and print the job's id.

    FILE holds OpenAI's batch lines, or a table: Parquet, Excel, CSV or rows of JSON. It may be a
    pattern in quotes, or an s3:// or gs:// URL. It is checked whole first.
    """
    if not (file == "-" or is_url(file) or glob.has_magic(file) or Path(file).exists()):
        raise click.BadParameter(f"File {file!r} does not exist.", param_hint="'FILE'")
    output.check(file)
    if output.spread and not (settings["schema"] or settings["body"]):
        raise click.UsageError("--spread needs a --schema.")
    name = "standard input" if file == "-" else click.format_filename(file, shorten=True)
    with _on_disk(file) as place:
        try:
            with _opened(place) as given:
                job = client.submit_job(given, filename=name, **settings)
        except CrossdockError as error:
            if not (settings["dry_run"] and error.unreachable):
                raise
            job = _check_here(place, name, settings)
    for warning in job.warnings:
        note(f"Warning: {warning}")
    if settings["dry_run"]:
        _print_check(job, as_json)
    elif settings["sample"]:
        if job.reused_lines:
            note(f"{job.reused_lines:,} of {job.sampled_from:,} lines will be reused, at no cost.")
        summarize(job := wait_through(client, job), max_failed)
        if output.place:
            output.write(client, job.id)
        show_sample(client, job, as_json, quiet=output.place == "-")
    else:
        finish(client, job, wait, output, as_json, max_failed)


@contextlib.contextmanager
def _on_disk(file: str) -> Iterator[str]:
    """A pipe is read to its end first, so that a failure on the way submits nothing."""
    try:
        if file != "-" and (Path(file).is_file() or not Path(file).exists()):
            yield file
            return
        with tempfile.NamedTemporaryFile() as copy, click.open_file(file, "rb") as pipe:
            shutil.copyfileobj(pipe, copy)
            copy.flush()
            yield copy.name
    except OSError as error:
        raise click.ClickException(f"Cannot read {file}: {error.strerror}.") from None


def _opened(place: str) -> contextlib.AbstractContextManager[str | IO[bytes]]:
    """A large text file gets a progress bar."""
    path = Path(place)
    is_large = path.is_file() and path.stat().st_size >= _BAR_BYTES
    if not (is_large and sys.stderr.isatty() and kind_of(path) == "text"):
        return contextlib.nullcontext(place)
    return progress.open(path, "rb", description="uploading", console=Console(stderr=True))


def _check_here(place: str, name: str, settings: Any) -> Job:
    from crossdock_router.jobs.intake.ingest import ingest

    given = {field.name: value for field, value in job_options(settings).ListFields()}
    reading = Reading(**{key: given[key] for key in Reading.__struct_fields__ if key in given})
    with open_source(place, settings) as source:
        checked = ingest(Path(source.stream.name), None, reading, filename=name)
    if problems := [*map(str, checked.problems), *filter(None, [checked.failure])]:
        raise click.ClickException(
            source.in_its_words("\n  ".join([f"{name} was refused:", *problems]))
        )
    if settings["reuse"]:
        checked.warnings.append("Without a router, the lines to reuse cannot be counted.")
    job = Job(
        total=sum(part.lines for part in checked.parts),
        models=list(dict.fromkeys(part.model for part in checked.parts)),
        estimated_prompt_tokens=sum(part.prompt_tokens for part in checked.parts),
        warnings=[*checked.warnings, "No router answered, so the models were not checked."],
    )
    return with_warnings(job, source)


def _print_check(job: Job, as_json: bool) -> None:
    tokens, models = job.estimated_prompt_tokens, list(job.models)
    if as_json:
        print_json(
            {
                "lines": job.total,
                "reused_lines": job.reused_lines,
                "estimated_prompt_tokens": tokens,
                "models": models,
                "warnings": list(job.warnings),
            }
        )
    else:
        reused = f" ({job.reused_lines:,} reused)" if job.reused_lines else ""
        say(f"{job.total:,} lines{reused}, about {tokens:,} prompt tokens, for {', '.join(models)}")
