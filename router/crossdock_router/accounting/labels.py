"""Bounds the labels in the ledger. A label such as a trace id would give every call a row."""

from collections.abc import Mapping

from crossdock_router.telemetry.sums import Labels

OTHER = "(other)"
PARITY_LABEL = ("job", "parity")
"""The label of the calls of `crossdock parity`, which are not demand."""

_MAX_NAMES = 50
_MAX_SETS = 2000


class LabelLimiter:
    """The labels that one tenant has used today. Labels past the limits become `OTHER`."""

    def __init__(self, max_values: int) -> None:
        self._max_values = max_values
        self._values: dict[str, set[str]] = {}
        self._sets: set[Labels] = set()

    def bounded(self, labels: Mapping[str, str]) -> Labels:
        given = tuple(sorted(labels.items()))
        if given in self._sets:
            return given
        kept = []
        for name, value in given:
            if name in self._values or len(self._values) < _MAX_NAMES:
                seen = self._values.setdefault(name, set())
                if len(seen) < self._max_values:
                    seen.add(value)
                kept.append((name, value if value in seen else OTHER))
        bounded = tuple(kept)
        if len(self._sets) < _MAX_SETS:
            self._sets.add(bounded)
        return bounded if bounded in self._sets else ((OTHER, OTHER),)
