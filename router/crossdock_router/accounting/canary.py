"""Compares a canary with the rest of its lane. docs/costs.md gives the method."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from crossdock.v1 import admin_pb2
from crossdock_router.telemetry.sums import Account, Sums

_MIN_SAMPLES = 30
_MIN_ERRORS = 3
_DEVIATIONS = 3
# A smaller relative difference is ignored, even where many calls make it significant.
_NOTICEABLE = 0.05

TOO_FEW, UNCLEAR = "too few", "no clear difference"


class _Times(NamedTuple):
    samples: float
    total: float
    squares: float

    @property
    def mean(self) -> float:
        return self.total / self.samples

    @property
    def variance_of_mean(self) -> float:
        return max(0.0, self.squares / self.samples - self.mean**2) / (self.samples - 1)


def beside_a_canary(period: Mapping[Account, Sums]) -> dict[Account, Sums]:
    """Returns one period's entries for the lanes and models that had a canary in it."""
    tried = {(account.lane, account.model) for account in period if account.via == "canary"}
    return {a: sums for a, sums in period.items() if (a.lane, a.model) in tried}


def compare_canaries(entries: Mapping[Account, Sums]) -> list[admin_pb2.CanaryComparison]:
    canaries: defaultdict[tuple[str, str, str], dict[Account, Sums]] = defaultdict(dict)
    rest: defaultdict[tuple[str, str], dict[Account, Sums]] = defaultdict(dict)
    for account, sums in entries.items():
        if account.via == "canary":
            canaries[account.lane, account.model, account.pool][account] = sums
        else:
            rest[account.lane, account.model][account] = sums
    return [
        _compare(lane, model, tried, rest[lane, model])
        for (lane, model, _), tried in sorted(canaries.items())
    ]


def _compare(
    lane: str, model: str, tried: Mapping[Account, Sums], others: Mapping[Account, Sums]
) -> admin_pb2.CanaryComparison:
    canary, rest = _total(tried), _total(others)
    return admin_pb2.CanaryComparison(
        lane=lane,
        model=model,
        canary=_side(tried, canary),
        rest=_side(others, rest),
        errors=_judge_errors(canary, rest),
        first_token=_judge_times(_first_token(canary), _first_token(rest)),
        output_token=_judge_times(_output_token(canary), _output_token(rest)),
    )


def _total(entries: Mapping[Account, Sums]) -> Sums:
    total = Sums()
    for sums in entries.values():
        total.add(sums)
    return total


def _first_token(sums: Sums) -> _Times:
    return _Times(sums.streams, sums.first_token_seconds, sums.first_token_squares)


def _output_token(sums: Sums) -> _Times:
    return _Times(sums.paced, sums.output_token_seconds, sums.output_token_squares)


def _side(entries: Mapping[Account, Sums], total: Sums) -> admin_pb2.CanarySide:
    tokens = sum(sums.tokens for account, sums in entries.items() if account.kind == "work")
    return admin_pb2.CanarySide(
        pools=sorted({account.pool for account in entries}),
        requests=int(total.attempts),
        errors=int(total.errors),
        error_rate=total.errors / total.attempts if total.attempts else None,
        mean_first_token_seconds=_first_token(total).mean if total.streams else None,
        mean_output_token_seconds=_output_token(total).mean if total.paced else None,
        usd_per_million_tokens=total.usd / tokens * 1e6 if tokens and not total.unpriced else None,
    )


def _error_bounds(sums: Sums) -> tuple[float, float]:
    """Returns Wilson's interval for the error rate, which holds also for rates near zero."""
    spread = _DEVIATIONS * math.sqrt(
        sums.errors * (1 - sums.errors / sums.attempts) + _DEVIATIONS**2 / 4
    )
    centre, size = sums.errors + _DEVIATIONS**2 / 2, sums.attempts + _DEVIATIONS**2
    return (centre - spread) / size, (centre + spread) / size


def _judge_errors(canary: Sums, rest: Sums) -> str:
    if min(canary.attempts, rest.attempts) < _MIN_SAMPLES:
        return TOO_FEW
    for verdict, worse, better in (("higher", canary, rest), ("lower", rest, canary)):
        if worse.errors >= _MIN_ERRORS and _error_bounds(worse)[0] > _error_bounds(better)[1]:
            return verdict
    return UNCLEAR


def _judge_times(canary: _Times, rest: _Times) -> str:
    if min(canary.samples, rest.samples) < _MIN_SAMPLES:
        return TOO_FEW
    gap = canary.mean - rest.mean
    chance = _DEVIATIONS * math.sqrt(canary.variance_of_mean + rest.variance_of_mean)
    if abs(gap) <= max(chance, _NOTICEABLE * rest.mean):
        return UNCLEAR
    return "higher" if gap > 0 else "lower"
