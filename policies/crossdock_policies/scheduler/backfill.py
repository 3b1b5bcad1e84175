"""How much batch work a pool may run while it also serves chat.

Batch work slows an engine well before it fills it, so free slots are not the limit; chat's measured
latency is. The allowance falls sharply on a slow call and creeps up on each good one, and settles
where about 3% of calls are slow, which holds a 95th-percentile goal.
"""

import math

from crossdock_policies.fleet.speed import Speed
from crossdock_policies.policy.schema import InteractiveLane

_CUT = 0.75
_ECHO_CUT = 0.9
_GROWTH = 1.008
_SMALLEST = 0.001
_CALLS_PER_SECOND = 10.0
"""Above this rate each call counts for less, or the allowance would outrun its own effects."""
_QUIET_SECONDS = 30.0
_QUIET_DOUBLING_SECONDS = 10.0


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
        if started_at <= self._cut_at <= now:  # the call began before the last cut could help it
            self.fraction = max(_SMALLEST, self.fraction * _ECHO_CUT**weight)
            return
        self.must_shed = in_use / 2 > self.fraction
        # Cutting an allowance that is not used up would change nothing.
        felt = min(self.fraction, max(in_use, self.fraction / 2))
        self.fraction = max(_SMALLEST, felt * _CUT**weight)
        self._cut_at = now

    def note_fast(self, now: float) -> None:
        self.fraction = min(1.0, self.fraction * _GROWTH ** self._weigh(now))

    def _weigh(self, now: float) -> float:
        self._rate = self._rate * math.exp(-abs(now - self._sampled_at)) + 1
        self._sampled_at = now
        return min(1.0, _CALLS_PER_SECOND / self._rate)

    def relax(self, elapsed: float, now: float) -> None:
        """With no chat to protect, give the slots back."""
        if self.fraction < 1 and abs(now - self._sampled_at) > _QUIET_SECONDS:
            self.fraction = min(1.0, self.fraction * 2 ** (elapsed / _QUIET_DOUBLING_SECONDS))


def first_token_limit(lane: InteractiveLane, speed: Speed, tokens_to_read: int) -> float:
    """The first-token time above which batch work is held to blame."""
    quiet = speed.quiet_first_token.at(tokens_to_read)
    if lane.ttft_p95 is None:
        return math.inf if quiet is None else quiet * 1.5 + 0.02
    # A call that would miss the goal on a quiet engine is no reason to stop batch work.
    return max(lane.ttft_p95, (quiet or 0.0) * 1.1)


def token_limit(lane: InteractiveLane, speed: Speed, hurried: bool) -> float:
    """The same per output token. Only a stated goal outranks a deadline that is at risk."""
    quiet = speed.quiet_token_seconds.value
    if lane.tpot_p95 is None:
        return math.inf if quiet is None or hurried else quiet * 4 + 0.005
    return max(lane.tpot_p95, (quiet or 0.0) * 1.1)
