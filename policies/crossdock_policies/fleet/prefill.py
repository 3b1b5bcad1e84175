"""Predicts when an endpoint will have prefilled the calls of agent runs that it was sent.

An unstreamed call does not show when its prefill ends. So the time of a prompt token is measured
from whole calls, as the part of their time that grows with the tokens that were not cached.
"""

from crossdock_policies import tuning
from crossdock_policies.fleet.endpoints import Slot
from crossdock_policies.fleet.speed import Speed


class PrefillQueue:
    """One endpoint's prefills, which an engine does in the order of their arrival."""

    __slots__ = ("_ends_at", "_last")

    def __init__(self) -> None:
        self._last: Slot | None = None
        self._ends_at = 0.0

    def add(self, slot: Slot, now: float) -> None:
        starts_at = now if self.is_empty(now) else self._ends_at
        seconds = slot.uncached_tokens * seconds_per_prompt_token(slot.speed)
        # Other replicas fill the same queue unseen, so each uses only its share of the time.
        self._last, self._ends_at = slot, starts_at + seconds / (slot.endpoint.replica_share or 1)

    def is_empty(self, now: float) -> bool:
        last = self._last
        is_over = last is None or last.claim.slot is not last or last.first_token_at is not None
        return is_over or self._ends_at <= now


def seconds_per_prompt_token(speed: Speed) -> float:
    """Until it is measured, prefill counts as slow, so that no context is evicted on a guess."""
    return speed.run_prefill.slope or 1 / tuning.SLOWEST_PREFILL_RATE


def learn_prefill(slot: Slot, output_tokens: int, now: float) -> None:
    """Measures a call at its first token, or at its end if it showed no first token."""
    if slot.first_token_at is None and slot.uncached_tokens and output_tokens:
        # Divided by the output tokens, the decode time is the same in every sample.
        seconds = max(0.0, now - slot.started_at)
        slot.speed.run_prefill.add(slot.uncached_tokens / output_tokens, seconds / output_tokens)
