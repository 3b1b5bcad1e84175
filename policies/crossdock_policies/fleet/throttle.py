"""How much batch work a pool may run while it also serves chat.

Batch work slows an engine well before it fills it, so free slots are not the limit; chat's measured
latency is. The allowance falls sharply on a slow call and creeps up on each good one.
"""

import math

from crossdock_policies import tuning


class Throttle:
    __slots__ = ("_cut_at", "_rate", "_sampled_at", "fraction", "must_shed")

    def __init__(self) -> None:
        self.fraction = 1.0
        """The part of the pool's slots that batch work may hold."""
        self.must_shed = False
        """Set when waiting for lines to end has not been enough."""
        self._cut_at = self._sampled_at = -math.inf
        self._rate = 0.0

    def note_slow(self, started_at: float, in_use: float, now: float) -> None:
        """A call was slow beside batch work, which now holds the part `in_use` of the slots."""
        weight = self._weigh(now)
        if started_at <= self._cut_at <= now:
            self.fraction = max(tuning.SMALLEST_ALLOWANCE, self.fraction * tuning.LATE_CUT**weight)
            return
        self.must_shed = in_use / tuning.SHED_ABOVE > self.fraction
        # Cutting an allowance that is not used up would change nothing.
        felt = min(self.fraction, max(in_use, self.fraction / 2))
        self.fraction = max(tuning.SMALLEST_ALLOWANCE, felt * tuning.CUT**weight)
        self._cut_at = now

    def note_fast(self, now: float) -> None:
        self.fraction = min(1.0, self.fraction * tuning.GROWTH ** self._weigh(now))

    def _weigh(self, now: float) -> float:
        self._rate = self._rate * math.exp(-abs(now - self._sampled_at)) + 1
        self._sampled_at = now
        return min(1.0, tuning.FULL_WEIGHT_CALLS_PER_SECOND / self._rate)

    def relax(self, elapsed: float, now: float) -> None:
        """With no chat to protect, give the slots back."""
        if self.fraction < 1 and abs(now - self._sampled_at) > tuning.QUIET_SECONDS:
            self.fraction = min(1.0, self.fraction * 2 ** (elapsed / tuning.QUIET_DOUBLING_SECONDS))
