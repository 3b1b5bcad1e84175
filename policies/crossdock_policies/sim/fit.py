"""Profiles from measurements."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from statistics import linear_regression, median, pstdev
from typing import NamedTuple

from crossdock_policies.fleet.speed import effort
from crossdock_policies.policy.schema import Profile
from crossdock_policies.sim.recorded import RecordedCall

_MIN_RECORDED = 5
_MIN_STREAMS = 20
_MIN_SECONDS = 1e-7


class FitError(ValueError):
    """The measurements are too few or too uniform to fit a profile."""


class Served(NamedTuple):
    """One call's time on an endpoint."""

    endpoint: str
    began: float
    first_token_at: float | None
    ended: float
    prompt_tokens: int
    output_tokens: int


class DecodeSample(NamedTuple):
    """The mean time of a decode step, and the mean load during those steps."""

    sequences: float
    context_tokens: float
    """The sum of all the sequences' context lengths."""
    step_seconds: float


def fit_profile(
    prefills: Sequence[tuple[int, float]],
    few: DecodeSample,
    crowd: DecodeSample,
    long_crowd: DecodeSample,
    chunk: int,
) -> Profile:
    """A profile from the (prompt tokens, TTFT) of lone calls, and three decode samples."""
    more_context = max(1, long_crowd.context_tokens - crowd.context_tokens)
    context = max(0.0, long_crowd.step_seconds - crowd.step_seconds) / more_context
    light, crowded = (s.step_seconds - s.context_tokens * context for s in (few, crowd))
    sequence = max(0.0, crowded - light) / max(1, crowd.sequences - few.sequences)
    step = max(light - sequence * few.sequences, _MIN_SECONDS)
    sizes = sorted({size for size, _ in prefills})
    # A prompt pays for one step per chunk, which is no part of the prefill rate.
    prefill = [
        median(wait for tokens, wait in prefills if tokens == size) - math.ceil(size / chunk) * step
        for size in sizes
    ]
    slope = linear_regression(sizes, prefill).slope
    return Profile(
        prefill_tokens_per_second=_rounded(1 / max(slope, _MIN_SECONDS)),
        step_ms=_rounded(step * 1000),
        sequence_ms=_rounded(sequence * 1000),
        context_ms=_rounded(context * 1e6),
        prefill_chunk=chunk,
    )


def fit_traffic(calls: Sequence[Served], chunk: int) -> Profile:
    """A profile from live calls: TTFT against prompt length, and decode time against load."""
    prefills, decodes = [], []
    for endpoint in {call.endpoint for call in calls}:
        own = [call for call in calls if call.endpoint == endpoint]
        waiting = _overlap([(c.began, c.first_token_at or c.began) for c in own])
        decoding = _overlap([(c.first_token_at or c.began, c.ended) for c in own])
        read = _sum_until([(c.first_token_at or c.began, c.prompt_tokens) for c in own])
        for _, began, first, ended, prompt, output in own:
            if first is None or output < 2 or not began < first < ended:
                continue
            if waiting(began, first) < 1.05:  # No other prefill overlapped this one.
                prefills.append((prompt, first - began))
            others = read(ended) - read(first)
            decodes.append((decoding(first, ended), ended - first, others, output - 1))
    if len(prefills) < _MIN_STREAMS:
        raise FitError(
            f"{len(prefills)} streamed calls had a prefill that overlapped no other; "
            f"{_MIN_STREAMS} are needed"
        )
    prompts, waits = zip(*prefills, strict=True)
    crowds = [crowd for crowd, *_ in decodes]
    if max(prompts) < 2 * min(prompts) or pstdev(crowds) < 0.5:
        raise FitError("the prompts' lengths or the endpoints' load varied too little")
    token = linear_regression(prompts, waits).slope
    steps = [(seconds - others * token) / count for _, seconds, others, count in decodes]
    sequence, step = linear_regression(crowds, steps)
    if token <= 0 or step <= 0:
        raise FitError("the calls' times do not follow their lengths and the load")
    return Profile(
        prefill_tokens_per_second=_rounded(1 / token),
        step_ms=_rounded(step * 1000),
        sequence_ms=_rounded(max(0.0, sequence) * 1000),
        prefill_chunk=chunk,
    )


def _sum_until(amounts: list[tuple[float, float]]) -> Callable[[float], float]:
    ordered = sorted(amounts)
    times, sums = [at for at, _ in ordered], [0.0, *accumulate(size for _, size in ordered)]
    return lambda until: sums[bisect_right(times, until)]


def _overlap(spans: list[tuple[float, float]]) -> Callable[[float, float], float]:
    """The mean number of these spans that are open between two times."""
    origin = spans[0][0]  # sums of whole timestamps would lose their fractions
    edges = [(at, sign) for span in spans for at, sign in zip(span, (1.0, -1.0), strict=True)]
    count, moment = _sum_until(edges), _sum_until([(at, s * (at - origin)) for at, s in edges])

    def area(until: float) -> float:
        return count(until) * (until - origin) - moment(until)

    return lambda start, end: (area(end) - area(start)) / (end - start)


def profile_from_calls(calls: Sequence[RecordedCall]) -> Profile | None:
    """A rough profile that gives a pool's recorded calls about the times that they had."""
    if len(calls) < _MIN_RECORDED:
        return None
    streams = [c for c in calls if c.first_token_seconds is not None and c.completion_tokens > 1]
    if len(streams) >= _MIN_RECORDED:
        waiting = sum(call.first_token_seconds or 0.0 for call in streams)
        decoding = sum(call.seconds for call in streams) - waiting
        step = decoding / sum(call.completion_tokens - 1 for call in streams)
        prefill = max(waiting - step * len(streams), waiting / 10)
        token = prefill / max(1, sum(call.facts.prompt_tokens for call in streams))
    else:
        size = sum(effort(call.facts.prompt_tokens, call.completion_tokens) for call in calls)
        step = sum(call.seconds for call in calls) / size
        token = step * (effort(1, 0) - effort(0, 0))
    return Profile(
        prefill_tokens_per_second=1 / max(token, _MIN_SECONDS),
        step_ms=max(step, _MIN_SECONDS) * 1000,
    )


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
