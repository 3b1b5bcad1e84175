"""Writes a job's results: as JSON Lines, or as a table beside the input's columns."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import click

from crossdock import Client
from crossdock._tables import places
from crossdock._tables.sources import with_arrow

_BY_ENDING = {".csv": "csv", ".parquet": "parquet"}


@dataclass(frozen=True)
class Output:
    """Where and in which format to write a job's results."""

    place: str | None
    format: str
    spread: bool

    def check(self, source: str | None = None) -> None:
        """Raises if the results could not be written, so that no job runs in vain."""
        if self.spread and self.format == "jsonl":
            raise click.UsageError(
                "--spread needs a table: an --output in .csv or .parquet, or --format."
            )
        if self.format != "jsonl":
            with_arrow("writing")
        if self.place is None or self.place == "-":
            return
        path, is_url = Path(self.place), places.is_url(self.place)
        same_file = source and path.exists() and Path(source).exists() and path.samefile(source)
        if same_file or (is_url and source == self.place):
            raise click.ClickException(f"--output would overwrite the job file {source}.")
        if is_url:
            with self._errors():
                places.check_writable(self.place)
        elif not os.access(path if path.exists() else path.parent, os.W_OK):
            raise click.ClickException(
                f"Cannot write {self.place}: its folder is missing or read-only."
            )

    def write(self, client: Client, job_id: str) -> None:
        with self._opened() as file:
            if self.format == "jsonl":
                file.writelines(f"{line}\n".encode() for line in client.result_lines(job_id))
                return
            writing = with_arrow("writing")
            with client.result_batches(job_id, spread=self.spread) as reader:
                (writing.write_csv if self.format == "csv" else writing.write_parquet)(reader, file)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        """A file appears whole or not at all. A device or a pipe is written directly."""
        if self.place is None or self.place == "-":
            yield sys.stdout.buffer
            return
        path = Path(self.place).resolve()
        with self._errors(), contextlib.ExitStack() as cleanup:
            if places.is_url(self.place):
                yield (copy := cleanup.enter_context(tempfile.NamedTemporaryFile()))
                copy.flush()
                places.upload(Path(copy.name), self.place)
            elif path.exists() and not path.is_file():
                yield cleanup.enter_context(Path(self.place).open("wb"))
            else:
                partial = path.with_name(f".{path.name}.{os.getpid()}")
                cleanup.callback(partial.unlink, missing_ok=True)
                with partial.open("wb") as file:
                    yield file
                partial.replace(path)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise click.ClickException(f"Cannot write {self.place}: {error.strerror}.") from None


def with_output(about: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds --output, --format and --spread, and passes them as one `output`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @click.option(
            "--output", type=click.Path(dir_okay=False), help=f"{about} It may be a bucket's URL."
        )
        @click.option(
            "--format",
            "form",
            type=click.Choice(["jsonl", "csv", "parquet"]),
            help="[default: csv or parquet by the ending of --output, else jsonl]",
        )
        @click.option(
            "--spread", is_flag=True, help="Add a column for each property of the job's schema."
        )
        @functools.wraps(command)
        def run(output: str | None, form: str | None, spread: bool, **arguments: Any) -> None:
            form = form or _BY_ENDING.get(Path(output or "").suffix.lower(), "jsonl")
            command(output=Output(output, form, spread), **arguments)

        return run

    return decorate
