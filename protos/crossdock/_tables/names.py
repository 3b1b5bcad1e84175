"""Columns' names, and cells that a spreadsheet must not run."""

import re
from collections.abc import Iterable

_FORMULA = re.compile("[\t\r\n]|\\s*[=+\\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def unique_names(names: Iterable[str]) -> list[str]:
    """The names, with a number added to each repeat."""
    found: dict[str, None] = {}
    for position, given in enumerate(names, 1):
        name = base = given.lstrip("\ufeff") or f"column_{position}"
        count = 1
        while name in found:
            name = f"{base}_{(count := count + 1)}"
        found[name] = None
    return list(found)


def inert(cell: str, *, keep_numbers: bool = True) -> str:
    """A cell that a spreadsheet will not run as a formula, thanks to a leading apostrophe."""
    if not _FORMULA.match(cell) or (keep_numbers and _NUMBER.fullmatch(cell)):
        return cell
    return f"'{cell}"
