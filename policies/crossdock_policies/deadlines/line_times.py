"""How long job lines are, and how long they take, over many batches.

A wrong replica count takes a whole start-up time to correct, so scaling needs a steadier measure
than the last few lines give.
"""

import math

import msgspec

from crossdock_policies import tuning
from crossdock_policies.fleet.speed import effort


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
    def effort(self) -> float:
        return self.lines * effort(self.prompt_tokens / self.lines, self.output_tokens / self.lines)

    @property
    def slow_to_mean(self) -> float:
        """The ratio of a slow line's time (about p95) to the mean line's."""
        if not self.seconds:
            return 1.0
        variance = self.squares * self.lines / self.seconds**2 - 1
        return 1 + tuning.P95_DEVIATIONS * math.sqrt(max(0.0, variance))


class LineSizes(msgspec.Struct):
    """The effort of a job's lines on all pools. Sums decay slowly, in case the file is sorted."""

    lines: float = 0.0
    total: float = 0.0
    squares: float = 0.0

    def add(self, size: float) -> None:
        keep = 1 - 1 / tuning.LINES_REMEMBERED
        self.lines = self.lines * keep + 1
        self.total = self.total * keep + size
        self.squares = self.squares * keep + size * size

    def trust(self, slots: int) -> float:
        """Returns how far the mean can be trusted, from 0 to 1. Short lines end first."""
        return min(1.0, self.lines / min(tuning.LINES_TO_TRUST, 8 * slots))

    def error(self, lines_left: float) -> float:
        """Returns the standard error of the remaining lines' predicted effort, as a share of it."""
        if self.lines < 2 or not self.total:
            return 0.0
        variance = max(0.0, self.squares * self.lines / self.total**2 - 1)
        return math.sqrt(variance * (1 / (self.lines - 1) + 1 / max(1.0, lines_left)))
