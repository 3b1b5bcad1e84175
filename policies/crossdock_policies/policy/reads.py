"""Which facts a condition reads, so that requests that agree on them can share one evaluation.

Most conditions look at one label or compare a count with a number, and then only that label, or
the side of that number, can change the outcome.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from crossdock_policies.facts import Facts

MAPS = ("labels", "headers")
NUMBERS = ("prompt_tokens", "max_tokens", "deadline_seconds")
_COMPARISONS = ("_<_", "_<=_", "_>_", "_>=_", "_==_", "_!=_")

# cel-expr-python ships no classes for its tree, so these are paths of field numbers from an `Expr`
# of the CEL specification's syntax.proto.
_ROOT = (2, 4)  # from the `Any` that holds a `CheckedExpr`
_INT, _TEXT, _NAME = (3, 3), (3, 6), (4, 1)
_OPERAND, _FIELD = (5, 1), (5, 2)
_TARGET, _FUNCTION, _ARGUMENT = (6, 1), (6, 2), (6, 3)
_IN_LISTS_MAPS_AND_LOOPS = ((7, 1), (8, 2, 3), (8, 2, 4), (9, 2), (9, 4), (9, 5), (9, 6), (9, 7))


class Read(NamedTuple):
    name: str
    """A variable, or `matches`."""
    part: Any = None
    """A map's key, the number compared with, or the pattern. None when the whole value matters."""


def reads_of(compiled: bytes) -> Iterator[Read]:
    waiting = _at(compiled, _ROOT)
    while waiting:
        node = waiting.pop()
        inner = [child for path in (_OPERAND, _TARGET, _ARGUMENT) for child in _at(node, path)]
        match _leaf(node, _FUNCTION), [_leaf(child, _NAME) for child in inner]:
            case None, [name] if name in MAPS:
                read = Read(name, _leaf(node, _FIELD))
            case "_[_]", [name, None] if name in MAPS:
                read = Read(name, _leaf(inner[1], _TEXT))
            case "@in", [None, name] if name in MAPS:
                read = Read(name, _leaf(inner[0], _TEXT))
            case function, [name, None] if name in NUMBERS and function in _COMPARISONS:
                read = Read(name, _leaf(inner[1], _INT))
            case "matches", _:
                read = Read("matches", _leaf(inner[-1], _TEXT))
            case _:
                read = Read(_leaf(node, _NAME) or "")
        yield read
        if read.part is None or read.name == "matches":
            waiting += inner + [c for path in _IN_LISTS_MAPS_AND_LOOPS for c in _at(node, path)]


def parts(reads: set[Read], name: str) -> set[Any]:
    return {read.part for read in reads if read.name == name} - {None}


def fingerprinter(reads: set[Read]) -> Callable[[Facts], Hashable]:
    """A function whose results are equal only for facts that the conditions treat alike."""
    whole = [name for name in Facts.__struct_fields__ if Read(name) in reads]
    scalars = attrgetter("job", *(name for name in whole if name not in MAPS))
    whole_maps = [name for name in whole if name in MAPS]
    labels, headers = list(parts(reads, "labels")), list(parts(reads, "headers"))
    # With both n and n + 1 as edges, "below", "equal" and "above" fall in different ranges.
    edges = [
        (name, sorted(limits | {limit + 1 for limit in limits}))
        for name in NUMBERS
        if (limits := parts(reads, name))
    ]

    def fingerprint(facts: Facts) -> Hashable:
        found: list[Hashable] = [scalars(facts)]
        for key in labels:  # plain loops: `map` costs more than these few look-ups
            found.append(facts.labels.get(key))
        for key in headers:
            found.append(facts.headers.get(key))
        for name, sorted_edges in edges:
            value = getattr(facts, name)
            found.append(-1 if value is None else bisect_right(sorted_edges, math.ceil(value)))
        for name in whole_maps:
            found.append(tuple(getattr(facts, name).items()))
        return tuple(found)

    return fingerprint


def _at(message: bytes, path: tuple[int, ...]) -> list[Any]:
    found: list[Any] = [message]
    for number in path:
        messages: list[Any] = [UnknownFieldSet(Empty.FromString(data)) for data in found]
        found = [field.data for one in messages for field in one if field.field_number == number]
    return found


def _leaf(node: bytes, path: tuple[int, ...]) -> Any:
    value = next(iter(_at(node, path)), None)
    if isinstance(value, int):
        return value - 2**64 if value >= 2**63 else value  # the wire has no sign
    text = None if value is None else value.decode()
    return text.lstrip(".") if text and path == _NAME else text
