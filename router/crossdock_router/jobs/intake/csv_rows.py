"""Reads CSV as spreadsheets save it: any usual separator, titles above the header, empty rows."""

import csv
import io
import re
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
    text: IO[str], head: str, fields: Sequence[str], oddities: Oddities, is_tsv: bool
) -> Iterator[tuple[int, dict[str, str], dict[str, str]] | Problem]:
    """Yields each row's first line number, its named fields, and all its cells.

    `is_tsv` says that the file is named as TSV, which one column alone does not show.
    """
    csv.field_size_limit(limits.LINE_BYTES)
    separator, above, titles = _find_header(head, fields)
    separator = "\t" if is_tsv and separator == _NO_SEPARATOR else separator
    header, titles = _names(titles), unique_names(titles[: len(_names(titles))])
    columns = {field: header.index(same_name(field)) for field in fields}
    for field in fields:
        if header.count(same_name(field)) > 1:
            raise BadFile(above, f"two columns are named {field!r}; rename one")
    for line, row in _rows(text, above, separator, len(header), oddities):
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


def _rows(
    text: IO[str], above: int, separator: str, width: int, oddities: Oddities
) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows below the header, each with the number of its first line."""
    if separator == "\t":
        # Spreadsheets quote TSV as they do CSV. Other programs write quotes as plain text.
        stray = _first_stray_quote(text, above)
        text.seek(0)
        if stray:
            oddities.note(
                "Has a quote that encloses no cell, so every quote is kept as text", stray
            )
            yield from _as_written(text, above, width)
            return
    for line, row, source in _quoted(text, above, separator):
        if separator == "\t" and _may_merge_cells(row, source, width):
            raise BadFile(
                line,
                f"a quote that opens here and closes on line {line + len(source) - 1} would join "
                "cells or rows; remove stray quotes, or save the file as CSV",
            )
        if len(source) > 1 and width > 1 and _look_like_rows(source, separator, width):
            oddities.note("Has a quoted cell that spans what look like several rows", line)
        yield line, row


def _quoted(
    text: IO[str], above: int, separator: str
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yields each row's first line number, its cells, and the lines that it was read from."""
    source: list[str] = []

    def noted() -> Iterator[str]:
        for each in islice(lines(text), above, None):
            source.append(each)
            yield each

    line = above + 1
    try:
        for row in _reader(noted(), separator, strict=True):
            yield line, row, source
            line, source = line + len(source), []
    except csv.Error as error:
        raise BadFile(line, f"not valid CSV ({error}); check the row's quotes") from None


def _first_stray_quote(text: IO[str], above: int) -> int | None:
    try:
        for _ in _quoted(text, above, "\t"):
            pass
    except BadFile as bad:
        return bad.problem.line
    return None


def _as_written(text: IO[str], above: int, width: int) -> Iterator[tuple[int, list[str]]]:
    for line, written in islice(enumerate(lines(text), 1), above, None):
        row = written.removesuffix("\n").split("\t")
        if len(row) < width and written.count('"') % 2:
            raise BadFile(line, "looks like part of a quoted cell, but other quotes enclose none")
        yield line, row


def _may_merge_cells(row: list[str], source: list[str], width: int) -> bool:
    """Whether quotes took in tabs or rows, from lines that would also be valid with no quoting."""
    took_in = any("\t" in cell for cell in row) or (width == 1 and len(source) > 1)
    return took_in and all(line.rstrip().count("\t") < width for line in source)


def _look_like_rows(source: list[str], separator: str, width: int) -> bool:
    # In prose, a space follows a comma.
    between_cells = re.compile(f"{re.escape(separator)}(?! )")
    return all(len(between_cells.findall(line)) == width - 1 for line in source)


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
