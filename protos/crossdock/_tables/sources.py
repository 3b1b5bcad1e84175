"""Turns whatever a submitter names into one upload: a job file, and perhaps a table after it."""

import contextlib
import gzip
import importlib
import io
import os
import re
import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from crossdock._tables.places import local_files

_PARQUET, _WORKBOOKS = b"PAR1", (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass
class Source:
    """A job's input, ready to upload."""

    stream: IO[bytes]
    name: str | None = None
    table: Path | None = None
    warnings: list[str] = field(default_factory=list)
    starts: list[tuple[int, str]] = field(default_factory=list)
    """For an upload of several parts: the lines before each part, and the part's name."""

    def in_its_words(self, message: str) -> str:
        """The message, with the submitter's files and rows in place of the upload's lines."""

        def place(found: re.Match[str]) -> str:
            line = int(found[1])
            before, name = self.starts[bisect_right(self.starts, line - 1, key=lambda s: s[0]) - 1]
            return f"{name} {line - before}"

        return re.sub(r"\bline (\d+)", place, message) if self.starts else message


def with_arrow(module: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__package__}.{module}")
    except ModuleNotFoundError as error:
        raise ValueError(f"Tables need {error.name}: pip install 'crossdock[tables]'") from None


@contextlib.contextmanager
def open_source(file: Any, options: Mapping[str, Any]) -> Iterator[Source]:
    with contextlib.ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="crossdock-")))
        if isinstance(file, str | os.PathLike):
            source = _of_files(local_files(os.fspath(file), scratch), options, scratch)
            source.name = os.fspath(file).rpartition(os.sep)[2]
        elif isinstance(file, bytes) and file.startswith((_PARQUET, *_WORKBOOKS)):
            (scratch / "given").write_bytes(file)
            source = _of_files({"": scratch / "given"}, options, scratch)
        elif isinstance(file, bytes):
            source = Source(io.BytesIO(file))
        elif hasattr(file, "__arrow_c_stream__"):
            source = with_arrow("reading").of_frame(file, options, scratch)
        elif hasattr(file, "read") and not isinstance(file, io.TextIOBase):
            yield Source(file)
            return
        else:
            raise ValueError(
                "file is a path or URL, bytes, a file opened in binary mode, or a table."
            )
        with source.stream:
            yield source


def _of_files(files: dict[str, Path], options: Mapping[str, Any], scratch: Path) -> Source:
    kinds = {name: kind_of(path) for name, path in files.items()}
    first = next(iter(kinds))
    if odd := next((name for name in kinds if kinds[name] != kinds[first]), None):
        raise ValueError(f"{first} is {kinds[first]}, but {odd} is {kinds[odd]}.")
    if options.get("sheet") and kinds[first] != "a workbook":
        raise ValueError(f"{first} is no workbook, so it has no sheets.")
    if kinds[first] != "text":
        reading = with_arrow("reading")
        read = reading.of_parquet if kinds[first] == "Parquet" else reading.of_workbooks
        source: Source = read(files, options, scratch)
        return source
    return Source(files[first].open("rb")) if len(files) == 1 else _joined(files, scratch)


def kind_of(path: Path) -> str:
    if not path.is_file():  # what is read from a pipe is gone
        return "text"
    with path.open("rb") as file:
        start = file.read(4)
    return "Parquet" if start == _PARQUET else "a workbook" if start in _WORKBOOKS else "text"


def _joined(files: dict[str, Path], scratch: Path) -> Source:
    """The router skips a CSV file's header where it comes again."""
    source, lines, first_head = Source((scratch / "joined").open("w+b")), 0, None
    for name, path in files.items():
        source.starts.append((lines, f"{name}, line"))
        opener = gzip.open if name.endswith(".gz") else open
        try:
            with opener(path, "rt", encoding="utf-8-sig") as text:
                for number, line in enumerate(text):
                    if not number:
                        head = "JSON" if line.lstrip()[:1] in "{[" else line.strip()
                        if head != (first_head := first_head or head):
                            raise ValueError(f"{name} has another header than {next(iter(files))}.")
                    source.stream.write(line.removesuffix("\n").encode() + b"\n")
                    lines += 1
        except (UnicodeDecodeError, EOFError, gzip.BadGzipFile) as error:
            raise ValueError(
                f"Files that go together must be UTF-8 text, and {name} is not: {error}"
            ) from None
    source.stream.seek(0)
    return source
