"""Finds the lines of a job that share a long prefix, so that they can run together."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

LONG_BYTES = 4096
"""About a thousand tokens. A shorter prefix is too cheap to prefill to be worth a wait."""


def shared_bytes(first: bytes, second: bytes) -> int:
    """Returns the length of the common prefix if it is long and most of both prompts, else 0."""
    low, high = max(LONG_BYTES, len(first) // 2, len(second) // 2), min(len(first), len(second))
    if low > high or first[:low] != second[:low]:
        return 0
    while low < high:  # by halves, since slices compare far faster than a loop over bytes
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def families(prompts: Sequence[bytes]) -> Iterator[tuple[range, int]]:
    """Yields each run of neighbours that share a long prefix, with the prefix's length in bytes."""
    start, shortest = 0, 0
    for index, (before, prompt) in enumerate(pairwise([*prompts, b""]), 1):
        if shared := shared_bytes(before, prompt):
            shortest = min(shortest or shared, shared)
            continue
        if shortest:
            yield range(start, index), shortest
        start, shortest = index, 0
