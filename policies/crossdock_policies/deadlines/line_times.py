"""How long job lines take over many batches.

A wrong replica count takes a whole start-up time to correct, so scaling needs a steadier measure
than the last few lines give.
"""

import math

import msgspec

from crossdock_policies import tuning


class LineTimes(msgspec.Struct):
    """Exponentially decaying sums over the lines that have ended."""

    lines: float = 0.0
    seconds: float = 0.0
    squares: float = 0.0
    prompt_tokens: float = 0.0
    output_tokens: float = 0.0

    def add(self, seconds: float, prompt_tokens: int, output_tokens: int, slots: int) -> None:
        keep = max(tuning.DECAY, 1 - 1 / (tuning.STEADY_BATCHES * max(1, slots)))
        self.lines = self.lines * keep + 1
        self.seconds = self.seconds * keep + seconds
        self.squares = self.squares * keep + seconds * seconds
        self.prompt_tokens = self.prompt_tokens * keep + prompt_tokens
        self.output_tokens = self.output_tokens * keep + output_tokens

    @property
    def slow_to_mean(self) -> float:
        """The ratio of a slow line's time (about p95) to the mean line's."""
        if not self.seconds:
            return 1.0
        variance = self.squares * self.lines / self.seconds**2 - 1
        return 1 + tuning.P95_DEVIATIONS * math.sqrt(max(0.0, variance))
