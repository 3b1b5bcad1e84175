"""Tables and JSON on standard output; notes on standard error."""

import json
import re
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_MIN_TEXT_WIDTH = 9
_NUMBER = re.compile(r"[-≥]?\$?[\d,.]+( ?m?s|%|/\d+)?|unknown|-|")


def printable(text: str) -> str:
    """The text with control characters escaped, so that it cannot drive the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def say(text: str = "") -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    min_width = 0
    for column, heading in enumerate(headings):
        numeric = any(row[column] for row in cells) and all(
            _NUMBER.fullmatch(row[column]) for row in cells
        )
        widest = max([len(row[column]) for row in cells] + [*map(len, heading.split()), 0])
        # A number in two pieces reads as two numbers, so the table would rather be too wide.
        width = widest if numeric and sys.stdout.isatty() else None
        min_width += (widest if numeric else min(widest, _MIN_TEXT_WIDTH)) + 2
        table.add_column(
            Text(heading), justify="right" if numeric else "left", overflow="fold", width=width
        )
    for row in cells:
        table.add_row(*map(Text, row))
    Console(width=max(min_width, Console().width) if sys.stdout.isatty() else 400).print(table)


def print_fields(fields: dict[str, object]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        if value not in (None, ""):
            say(f"{name:<{width}}  {value}")


def write_new_file(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise click.ClickException(f"Cannot write {path}: {error.strerror}.") from None


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    digits = 2 if abs(amount) >= 1 or not amount else 4 if abs(amount) >= 0.001 else 6
    return f"{'-' if amount < 0 else ''}${abs(amount):,.{digits}f}"


def dollars_or_part(whole: float | None, known: float) -> str:
    """Writes a cost, or if some of it has no price, the part that is known."""
    return f"≥{dollars(known)}" if whole is None and known else dollars(whole)


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value * 1000:.0f} ms" if value < 1 else f"{value:,.1f} s"


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))
