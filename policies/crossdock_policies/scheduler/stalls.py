"""Decides which running work should leave a stalled endpoint.

A stalled endpoint may only be busy, since its probe can wait behind a long prefill or a full
batch. So work moves only when the silence has far outlasted what those could explain.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from crossdock_policies import tuning
from crossdock_policies.claim import Claim
from crossdock_policies.fleet.endpoints import EndpointState, Slot
from crossdock_policies.fleet.reach import ReachOf
from crossdock_policies.fleet.speed import effort


class Stall(NamedTuple):
    """What the router has seen of a stalled endpoint."""

    silent_seconds: float
    others_prefill_seconds: float
    """The time that the other replicas' prompts may take there."""
    may_have_queue: bool
    """False if the engine reports that no request waits, so that the probe cannot be waiting."""
    resumes_with: Callable[[Claim], frozenset[str]]
    """Gives the features with which a stream that has begun could go on elsewhere."""


class Verdict(NamedTuple):
    """Whether the endpoint must be hung, and the work that should go elsewhere."""

    is_hung: bool
    to_move: list[Claim]


def prefill_seconds(endpoint: EndpointState, silent_since: float) -> float:
    """Returns a generous estimate of the prefill that may be holding the endpoint up."""
    total = 0.0
    for slot in endpoint.slots:
        if slot.first_token_at is None:
            tokens = slot.claim.prompt_tokens + slot.claim.kept_tokens
            seconds = _prefill_seconds(slot, tokens)
            # Unstreamed work never shows its first token, so its age must say that it is past it.
            if _is_streamed(slot) or slot.started_at + seconds > silent_since:
                total += seconds
    return total


def judge(
    endpoint: EndpointState, stall: Stall, hung_seconds: float, reach_of: ReachOf, now: float
) -> Verdict:
    prefill = prefill_seconds(endpoint, now - stall.silent_seconds) + stall.others_prefill_seconds
    overdue = stall.silent_seconds - prefill
    decoding = [slot for slot in endpoint.slots if stall.may_have_queue and _may_decode(slot, now)]

    def should_move(slot: Slot) -> bool:
        has_begun = slot.first_token_at is not None
        others = [e for e in reach_of(slot.claim).endpoints() if e.up and not e.stalled]
        if has_begun and slot.claim.stream:
            ways, weights = stall.resumes_with(slot.claim), endpoint.weights.get(slot.claim.model)
            others = [
                other
                for other in others
                if ways & other.features and weights and not slot.claim.eval
                if weights.same_model(other.weights.get(slot.claim.model))
            ]
        # A stream with no token yet has nothing to lose, and its caller may not wait long.
        is_cheap = slot.claim.stream and not has_begun and slot.speed.ttft.at(0) is not None
        limit = hung_seconds * (tuning.EARLY_MOVE_SHARE if is_cheap else 1)
        return bool(others) and overdue >= limit and slot not in decoding

    to_move = [slot.claim for slot in endpoint.slots if should_move(slot)]
    return Verdict(overdue >= hung_seconds and not decoding, to_move)


def _is_streamed(slot: Slot) -> bool:
    return slot.claim.stream or slot.resumable


def _prefill_seconds(slot: Slot, tokens: int) -> float:
    measured = slot.speed.ttft.at_most(tokens)
    if measured is None:
        return tokens * tuning.ASSUMED_TOKEN_SECONDS
    # The measurements may all be of prefix cache hits, which say nothing of a cold prompt.
    return max(tuning.STALL_MARGIN * measured, tokens / tuning.SLOWEST_PREFILL_RATE)


def _may_decode(slot: Slot, now: float) -> bool:
    """Whether unstreamed work, which is silent until its end, may still be on schedule."""
    claim = slot.claim
    output = math.inf if claim.max_tokens is None else claim.max_tokens
    # Short answers on an idle engine can be many times faster than a long one under load.
    pace = max(slot.pace, tuning.ASSUMED_TOKEN_SECONDS)
    expected = pace * effort(claim.prompt_tokens, output)
    return not _is_streamed(slot) and now - slot.started_at < tuning.STALL_MARGIN * expected
