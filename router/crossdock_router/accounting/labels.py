"""Bounds the labels in the ledger. One such as a trace id would give every call a row."""

from collections.abc import Mapping

from crossdock_router.telemetry.sums import Labels

OTHER = "(other)"

_NAMES = 50
_VALUES = 200
_SETS = 2000


class LabelRoom:
    """Of one tenant, for one day."""

    def __init__(self) -> None:
        self._values: dict[str, set[str]] = {}
        self._sets: set[Labels] = set()

    def bounded(self, labels: Mapping[str, str]) -> Labels:
        given = tuple(sorted(labels.items()))
        if given in self._sets:
            return given
        kept = []
        for name, value in given:
            if name in self._values or len(self._values) < _NAMES:
                seen = self._values.setdefault(name, set())
                if len(seen) < _VALUES:
                    seen.add(value)
                kept.append((name, value if value in seen else OTHER))
        bounded = tuple(kept)
        if len(self._sets) < _SETS:
            self._sets.add(bounded)
        return bounded if bounded in self._sets else ((OTHER, OTHER),)
