"""Live measurements of one model on one pool. Recent samples count most."""

import math

from crossdock_policies.tuning import DECAY, PROMPT_TOKEN_EFFORT

_FLAT_VARIANCE = 400.0  # keeps a trend flat until prompts have differed by tens of tokens


def effort(prompt_tokens: float, output_tokens: float) -> float:
    """The slot time of a request, in output tokens."""
    return 1 + output_tokens + prompt_tokens * PROMPT_TOKEN_EFFORT


class Ratio:
    """The ratio of two decaying sums."""

    __slots__ = ("above", "below")

    def __init__(self) -> None:
        self.above = self.below = 0.0

    def add(self, above: float, below: float = 1.0) -> None:
        self.above = self.above * DECAY + above
        self.below = self.below * DECAY + below

    @property
    def value(self) -> float | None:
        return self.above / self.below if self.below > 0 else None


class Trend:
    """A rising line fitted to samples: TTFT against the tokens to prefill."""

    __slots__ = ("_count", "_x", "_xx", "_xy", "_y", "_yy")

    def __init__(self) -> None:
        self._count = self._x = self._y = self._xx = self._xy = self._yy = 0.0

    def add(self, x: float, y: float) -> None:
        self._count = self._count * DECAY + 1.0
        self._x = self._x * DECAY + x
        self._y = self._y * DECAY + y
        self._xx = self._xx * DECAY + x * x
        self._xy = self._xy * DECAY + x * y
        self._yy = self._yy * DECAY + y * y

    def margin(self) -> float:
        """How far above the line the 95th percentile lies, if the errors are normal."""
        count = self._count or 1.0
        mean_x, mean_y = self._x / count, self._y / count
        covariance = self._xy / count - mean_x * mean_y
        explained = (
            covariance * covariance / (abs(self._xx / count - mean_x * mean_x) + _FLAT_VARIANCE)
        )
        unexplained = self._yy / count - mean_y * mean_y - explained
        return 1.645 * math.sqrt(unexplained) if unexplained > 0 else 0.0

    def at_most(self, x: float) -> float | None:
        """The value at `x` if it grew in proportion beyond the samples, which may all be small."""
        at = self.at(x)
        return at and max(at, self._y * x / max(self._x, self._count))

    @property
    def slope(self) -> float:
        """The rise for each unit of `x`, which is zero until the samples show one."""
        return (self.at(1) or 0.0) - (self.at(0) or 0.0)

    def at(self, x: float) -> float | None:
        count = self._count
        if not count:
            return None
        mean_x, mean_y = self._x / count, self._y / count
        spread = abs(self._xx / count - mean_x * mean_x) + _FLAT_VARIANCE
        slope = (self._xy / count - mean_x * mean_y) / spread
        if slope <= 0:
            return mean_y
        if slope * mean_x > mean_y:  # the line would cross zero
            slope = mean_y / mean_x
        return mean_y + slope * (x - mean_x)


class Speed:
    """The measurements of one model on one pool."""

    def __init__(self) -> None:
        self.throughput = Ratio()
        """Tokens per second of one endpoint while it is busy."""
        self.output_tokens = Ratio()
        self.call_seconds = Ratio()
        """How long an interactive call holds its slot."""
        self.line_output = Ratio()
        """The whole answer of a job's line."""
        self.line_pace = Ratio()
        """Slot seconds per unit of `effort`."""
        self.ttft = Trend()
        self.ttft_sampled_at = -math.inf
        self.unloaded_ttft = Trend()
        """TTFT with no batch work on the endpoint."""
        self.unloaded_tpot = Ratio()
        self.run_prefill = Trend()
        """The time of agents' calls against their uncached tokens, both per output token."""

    @property
    def output_share(self) -> float | None:
        tokens = self.throughput.above
        return self.output_tokens.above / tokens if tokens else None

    def record(
        self, prompt_tokens: int, output_tokens: int, seconds: float, sharing: float
    ) -> None:
        """Note work that took `seconds` as one of `sharing` on its endpoint."""
        self.throughput.add(prompt_tokens + output_tokens, seconds / sharing)
        self.output_tokens.add(output_tokens)
        self.line_pace.add(seconds, effort(prompt_tokens, output_tokens))
