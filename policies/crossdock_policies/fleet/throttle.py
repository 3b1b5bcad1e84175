"""How much batch work a pool may run while it also serves chat.

Batch work slows an engine well before it fills it, so free slots are not the limit; chat's measured
latency is. The allowance falls sharply on a slow call and creeps up on each good one.
"""

import math

from crossdock_policies import tuning

_MIN_FRACTION = 0.001  # growth multiplies, so it could never leave zero

Goals = tuple[float | None, float | None]
"""A rule's goals for TTFT and TPOT. Many easy calls must not outvote a few strict ones."""


class Throttle:
    """Multiplicative increase and decrease of one pool's batch allowance."""

    def __init__(self) -> None:
        self.fraction = 1.0
        """The part of the pool's slots that batch work may hold."""
        self._cut_at = self._sampled_at = -math.inf
        self._cut_for: Goals = None, None
        self._rates: dict[Goals, tuple[float, float]] = {self._cut_for: (0.0, -math.inf)}

    def note_slow(self, started_at: float, in_use: float, goals: Goals, now: float) -> None:
        """A call was slow beside batch work, which now holds the part `in_use` of the slots."""
        weight = self._weigh(goals, now)
        if started_at <= self._cut_at <= now:
            self.fraction = max(_MIN_FRACTION, self.fraction * tuning.LATE_ALLOWANCE_CUT**weight)
            return
        # Cutting an allowance that is not used up would change nothing.
        felt = min(self.fraction, max(in_use, self.fraction / 2))
        self.fraction = max(_MIN_FRACTION, felt * tuning.ALLOWANCE_CUT**weight)
        self._cut_at, self._cut_for = now, goals

    def note_fast(self, goals: Goals, now: float) -> None:
        weight = self._weigh(goals, now)
        if goals == self._cut_for or abs(now - self._rates[self._cut_for][1]) > tuning.IDLE_SECONDS:
            self.fraction = min(1.0, self.fraction * tuning.ALLOWANCE_GROWTH**weight)

    def _weigh(self, goals: Goals, now: float) -> float:
        rate, at = self._rates.get(goals, (0.0, now))
        rate = rate * math.exp(-abs(now - at)) + 1
        self._rates[goals], self._sampled_at = (rate, now), now
        return min(1.0, tuning.FULL_WEIGHT_CALLS_PER_SECOND / rate)

    def reset_if_idle(self, now: float) -> None:
        """With no chat to protect, batch work gets all the slots back."""
        if abs(now - self._sampled_at) > tuning.IDLE_SECONDS:
            self.fraction = 1.0
