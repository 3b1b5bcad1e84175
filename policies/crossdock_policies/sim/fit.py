"""Profiles from measurements."""

import math
from collections.abc import Sequence
from statistics import linear_regression, median
from typing import NamedTuple

from crossdock_policies.fleet.speed import effort
from crossdock_policies.policy.schema import Profile
from crossdock_policies.sim.recorded import RecordedCall

_LEAST_RECORDED = 5
_SHORTEST_SECONDS = 1e-7


class DecodeSample(NamedTuple):
    sequences: int
    context_tokens: int
    """Of all the sequences together."""
    step_seconds: float


def fit_profile(
    prefills: Sequence[tuple[int, float]],
    alone: DecodeSample,
    crowd: DecodeSample,
    long_crowd: DecodeSample,
    chunk: int,
) -> Profile:
    """From (prompt tokens, first-token seconds) of lone calls, and three kinds of decoding."""
    more_context = max(1, long_crowd.context_tokens - crowd.context_tokens)
    context = max(0.0, long_crowd.step_seconds - crowd.step_seconds) / more_context
    lone, crowded = (s.step_seconds - s.context_tokens * context for s in (alone, crowd))
    sequence = max(0.0, crowded - lone) / max(1, crowd.sequences - alone.sequences)
    step = max(lone - sequence * alone.sequences, _SHORTEST_SECONDS)
    sizes = sorted({size for size, _ in prefills})
    # A prompt pays for one step per chunk, which is no part of the rate at which it is read.
    reading = [
        median(wait for tokens, wait in prefills if tokens == size) - math.ceil(size / chunk) * step
        for size in sizes
    ]
    slope = linear_regression(sizes, reading).slope
    return Profile(
        prefill_tokens_per_second=_rounded(1 / max(slope, _SHORTEST_SECONDS)),
        step_ms=_rounded(step * 1000),
        sequence_ms=_rounded(sequence * 1000),
        context_ms=_rounded(context * 1e6),
        prefill_chunk=chunk,
    )


def profile_from_calls(calls: Sequence[RecordedCall]) -> Profile | None:
    """A rough profile that gives a pool's recorded calls about the times that they had."""
    if len(calls) < _LEAST_RECORDED:
        return None
    streams = [c for c in calls if c.first_token_seconds is not None and c.completion_tokens > 1]
    if len(streams) >= _LEAST_RECORDED:
        waiting = sum(call.first_token_seconds or 0.0 for call in streams)
        decoding = sum(call.seconds for call in streams) - waiting
        step = decoding / sum(call.completion_tokens - 1 for call in streams)
        reading = max(waiting - step * len(streams), waiting / 10)
        token = reading / max(1, sum(call.facts.prompt_tokens for call in streams))
    else:
        size = sum(effort(call.facts.prompt_tokens, call.completion_tokens) for call in calls)
        step = sum(call.seconds for call in calls) / size
        token = step * (effort(1, 0) - effort(0, 0))
    return Profile(
        prefill_tokens_per_second=1 / max(token, _SHORTEST_SECONDS),
        step_ms=max(step, _SHORTEST_SECONDS) * 1000,
    )


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
