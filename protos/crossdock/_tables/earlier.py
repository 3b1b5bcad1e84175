"""Finds the columns that earlier jobs added to a table that is now a job's input."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Earlier(NamedTuple):
    """What earlier jobs left in a table. All is empty for any other table."""

    columns: list[str]
    """The columns from which `find_earlier` would find the same again."""
    errors: list[str]
    """The column of each job's errors."""
    newer: dict[str, str]
    """For a field whose name was taken, the column that the latest job wrote instead."""


def find_earlier(names: Sequence[str], fields: Iterable[str]) -> Earlier:
    """`fields` are those that the new job's prompts are made of."""

    def family(name: str) -> list[str]:
        return [each for each in names if _stem(each) == _stem(name)]

    marks = family("finish_reason") or family("crossdock") or family("custom_id")
    if not marks:
        return Earlier([], [], {})
    # A table's own `address_2` stands before every job's columns.
    added = names[names.index((family("custom_id") or names)[0]) :]
    columns, newer = [*marks, *family("custom_id"), *family("error")], {}
    for field in fields:
        alike = family(field)
        columns += alike
        if len(alike) > 1 and alike[-1] in added and alike[-1].casefold() != field.casefold():
            newer[field] = alike[-1]
    return Earlier(columns, family("error")[-len(marks) :], newer)


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name.strip().casefold())
