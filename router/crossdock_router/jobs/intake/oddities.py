"""Rows that are valid, but that their author probably did not mean to pay for."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from crossdock._tables.earlier import Earlier, find_earlier

_TOTAL = re.compile(r"(sub|grand )?totals?:?|sum:?", re.IGNORECASE)
_NAMED = 10
_EMPTY = "Skipped because the row is empty"


class Oddities:
    """A collector of suspicious rows, which become the job's warnings."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._lines: dict[str, list[int]] = {}
        self._never_filled: set[str] | None = None
        self._earlier: Earlier | None = None

    def note(self, what: str, line: int) -> None:
        self._counts[what] += 1
        if self._counts[what] <= _NAMED:
            self._lines.setdefault(what, []).append(line)

    def empty_row(self, line: int) -> None:
        self.note(_EMPTY, line)

    def failed_earlier(self, line: int, row: Mapping[str, Any], fields: Sequence[str]) -> bool:
        """Notes the row if it is an earlier job's output, and failed there."""
        if self._earlier is None:
            self._earlier = find_earlier(list(row), fields)
        for column in self._earlier.errors:
            if row.get(column):
                self.note(f"Failed in an earlier job (see {column!r}), and will still run", line)
                return True
        return False

    def see(self, line: int, row: Mapping[str, Any], texts: Mapping[str, str]) -> None:
        """`texts` are the fields that the row's prompt is made of."""
        first = next((cell for cell in row.values() if cell != ""), None)
        if isinstance(first, str) and _TOTAL.fullmatch(first.strip()):
            self.note("Looks like a totals row, and will still run", line)
        blank = {name for name, text in texts.items() if not text.strip()}
        if texts and len(blank) == len(texts):
            self.note("Has no text for the template, and will still run", line)
        self._never_filled = blank if self._never_filled is None else self._never_filled & blank

    def warnings(self) -> list[str]:
        found = [
            f"The field {name!r} is empty in every row."
            for name in sorted(self._never_filled or ())
        ]
        for field, newer in self._earlier.newer.items() if self._earlier else ():
            found.append(f"The field {field!r} is an older column. The latest job wrote {newer!r}.")
        for what, count in self._counts.items():
            found.append(f"{what}: {_places(self._lines[what], count)}.")
        return found


def _places(lines: Sequence[int], count: int) -> str:
    more = count - len(lines)
    return ", ".join(f"line {line}" for line in lines) + (f" and {more:,} more" if more else "")
