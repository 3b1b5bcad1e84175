"""Runs of agents, summed from the record of calls."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

Row = dict[str, Any]


def by_run(calls: Iterable[Row]) -> list[list[Row]]:
    found: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for call in calls:
        found[call["tenant"], call["run"]].append(call)
    return list(found.values())


def summary_of(calls: list[Row]) -> Row:
    """Sums up one run from its calls, which are newest first."""
    sums = ("queue_seconds", "prompt_tokens", "cached_tokens", "completion_tokens")
    prices = [call["usd"] for call in calls if call["attempts"]]
    return {
        "run": calls[0]["run"],
        "tenant": calls[0]["tenant"],
        "at": calls[0]["at"],
        "steps": len(calls),
        "failed": sum(call["outcome"] != "ok" for call in calls),
        **{name: sum(call[name] for call in calls) for name in sums},
        "usd": None if None in prices else sum(prices),
        "known_usd": sum(filter(None, prices)),
    }
