"""Reads CSV as spreadsheets save it: any usual separator, titles above the header, empty rows."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO, Any

from crossdock._tables.names import unique_names
from crossdock_router import limits
from crossdock_router.jobs.intake.json_rows import PADDING, lines
from crossdock_router.jobs.intake.oddities import Oddities
from crossdock_router.jobs.intake.text import BadFile
from crossdock_router.jobs.storage.records import Problem

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_TITLE_ROWS = 30


def same_name(name: str) -> str:
    return " ".join(name.strip(PADDING).casefold().split())


def csv_rows(
    text: IO[str], head: str, fields: Sequence[str], oddities: Oddities
) -> Iterator[tuple[int, dict[str, str], dict[str, str]] | Problem]:
    """Yields each row's first line number, its named fields, and all its cells."""
    csv.field_size_limit(limits.LINE_BYTES)
    separator, above, titles = _find_header(head, fields)
    header, titles = _names(titles), unique_names(titles[: len(_names(titles))])
    columns = {field: header.index(same_name(field)) for field in fields}
    for field in fields:
        if header.count(same_name(field)) > 1:
            raise BadFile(above, f"two columns are named {field!r}; rename one")
    reader = _reader(islice(lines(text), above, None), separator, strict=True)
    while True:
        line = above + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise BadFile(line, f"not valid CSV ({error}); check the row's quotes") from None
        whole = "".join(row).strip(PADDING)
        if not whole:
            oddities.empty_row(line)
        elif whole == "```":
            oddities.note("Skipped because the row is a code fence", line)
        elif _names(row) == header:
            continue
        elif "".join(row[len(header) :]).strip(PADDING):
            cause = f"has {len(row)} cells but the header has {len(header)}"
            yield Problem(line, f"{cause}; put quotes around a cell that holds {separator!r}")
        else:
            row += [""] * len(header)
            named = {field: row[column].strip(PADDING) for field, column in columns.items()}
            yield line, named, dict(zip(titles, row, strict=False))


def _reader(source: Iterator[str], separator: str, strict: bool) -> Any:
    return csv.reader(source, delimiter=separator, skipinitialspace=True, strict=strict)


def _names(row: list[str]) -> list[str]:
    names = [same_name(cell) for cell in row]
    while names and not names[-1]:
        names.pop()
    return names


def _find_header(head: str, fields: Sequence[str]) -> tuple[str, int, list[str]]:
    """Returns the separator, the line on which the header ends, and the header."""
    wanted = {same_name(field) for field in fields}
    found, widest = [], list[str]()
    for separator in _SEPARATORS:
        reader = _reader(io.StringIO(head), separator, strict=False)
        for row in islice(reader, _TITLE_ROWS):
            if wanted <= set(_names(row)):
                found.append((reader.line_num, -len(row), separator, row))
                break
            if reader.line_num == 1:
                widest = max(widest, row, key=len)
    if not found:
        seen = ", ".join(repr(cell[:30]) for cell in widest[:10])
        raise BadFile(1, f"no header row has {', '.join(map(repr, fields))}; line 1 has {seen}")
    line, width, separator, header = min(found)
    # With one column, a comma in a row is part of its text.
    return (separator if width < -1 else _NO_SEPARATOR), line, header
