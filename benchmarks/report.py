"""Prints results as Markdown tables."""

import os
from collections.abc import Iterable


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|", flush=True)


def print_table(titles: list[str], rows: Iterable[Iterable[object]]) -> None:
    """Prints a live result, followed by the load average, which shows whether to trust it."""
    print_header(*titles)
    for row in rows:
        print_row(*row)
    print(f"\nLoad average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
