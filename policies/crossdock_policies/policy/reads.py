"""Which facts a condition reads, so that requests that agree on them can share one evaluation.

CEL takes about 10 µs a rule. Most conditions look at one label or compare a count with a number,
and then only that label, or the side of that number, can change the outcome.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter
from typing import Self

from crossdock_policies.facts import Facts

_MAPS = ("labels", "headers")
_NUMBERS = ("prompt_tokens", "max_tokens", "deadline_seconds")
_SCALARS = ("tenant", "model", "path", "stream", "service_tier")
_TOKEN = re.compile(
    r"""[rR](?:"[^"]*"|'[^']*')|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|&&|\|\||[<>=!]=|\S"""
)
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
# What may stand on either side of a comparison without being part of it.
_BEFORE = ("", "(", "&&", "||", "?", ":", ",")
_AFTER = ("", ")", "&&", "||", "?", ":", ",")


@dataclass(slots=True)
class Reads:
    whole: set[str] = field(default_factory=set)
    """Variables whose exact value matters."""
    keys: dict[str, set[str]] = field(default_factory=lambda: {name: set() for name in _MAPS})
    limits: dict[str, set[int]] = field(default_factory=lambda: {name: set() for name in _NUMBERS})
    patterns: list[str] = field(default_factory=list)
    """The literals passed to `matches`."""

    @classmethod
    def of(cls, condition: str) -> Self:
        reads = cls()
        tokens = ["", "", "", *_TOKEN.findall(condition), "", "", ""]
        for index in range(3, len(tokens) - 3):
            reads._note(tokens[index], tokens[index - 3 : index], tokens[index + 1 : index + 4])
        has_comment = any(pair == ("/", "/") for pair in pairwise(tokens))
        if has_comment or '"""' in condition or "'''" in condition:  # beyond this tokeniser
            reads.whole.update(name for name in _MAPS + _NUMBERS + _SCALARS if name in condition)
            reads.patterns.clear()
        return reads

    @classmethod
    def union(cls, many: Iterable["Reads"]) -> Self:
        reads = cls()
        for one in many:
            reads.whole |= one.whole
            for name in _MAPS:
                reads.keys[name] |= one.keys[name]
            for name in _NUMBERS:
                reads.limits[name] |= one.limits[name]
        return reads

    def fingerprinter(self) -> Callable[[Facts], Hashable]:
        """A function whose results are equal only for facts that the conditions treat alike."""
        exact = [name for name in _SCALARS + _NUMBERS if name in self.whole]
        scalars = attrgetter("job", *exact)
        whole_maps = [name for name in _MAPS if name in self.whole]
        labels, headers = list(self.keys["labels"]), list(self.keys["headers"])
        # With both n and n + 1 as edges, "below", "equal" and "above" fall in different ranges.
        edges = [
            (name, sorted(limits | {limit + 1 for limit in limits}))
            for name, limits in self.limits.items()
            if limits
        ]

        def fingerprint(facts: Facts) -> Hashable:
            parts: list[Hashable] = [scalars(facts)]
            for key in labels:
                parts.append(facts.labels.get(key))
            for key in headers:
                parts.append(facts.headers.get(key))
            for name, sorted_edges in edges:
                value = getattr(facts, name)
                parts.append(-1 if value is None else bisect_right(sorted_edges, math.ceil(value)))
            for name in whole_maps:
                parts.append(tuple(getattr(facts, name).items()))
            return tuple(parts)

        return fingerprint

    def _note(self, token: str, before: list[str], after: list[str]) -> None:
        if token in _SCALARS:
            self.whole.add(token)
        elif token in _MAPS:
            key = _key_read(before, after)
            if key is None:
                self.whole.add(token)
            else:
                self.keys[token].add(key)
        elif token in _NUMBERS:
            compared = before[2] in _BEFORE and after[0] in _COMPARISONS and after[2] in _AFTER
            if compared and re.fullmatch("[0-9]{1,15}", after[1]):
                self.limits[token].add(int(after[1]))
            else:
                self.whole.add(token)
        elif token == "matches" and after[::2] == ["(", ")"] and after[1][-1] in "\"'":
            self.patterns.append(after[1])


def _key_read(before: list[str], after: list[str]) -> str | None:
    """The key in `map.key`, `map["key"]` or `"key" in map`."""
    if after[0] == ".":
        return after[1] if after[1].isidentifier() and after[2] != "(" else None
    if after[0] == "[":
        return _plain_text(after[1]) if after[2] == "]" else None
    if before[2] == "in" and before[0] in _BEFORE:
        return _plain_text(before[1])
    return None


def _plain_text(token: str) -> str | None:
    return token[1:-1] if token.startswith(("'", '"')) and "\\" not in token else None
