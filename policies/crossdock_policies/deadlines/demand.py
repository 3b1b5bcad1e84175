"""Jobs as the scheduler knows them: what is left, by when, and how fast it has been going."""

from dataclasses import dataclass, field

import msgspec

from crossdock_policies import tuning
from crossdock_policies.claim import Claim, Reason, expected_output
from crossdock_policies.deadlines.line_times import LineTimes
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.fleet.speed import Ratio, effort


class JobPart(msgspec.Struct, frozen=True):
    """A job's lines that have the same model and needs, and fit the same contexts."""

    model: str
    needs: frozenset[str]
    lines_left: int
    """Across all replicas, not yet recorded."""
    lines_unleased: int
    prompt_tokens: float
    """The mean per line, as is `max_tokens`."""
    max_tokens: float | None
    allowed: frozenset[str] | None = None


class JobDemand(msgspec.Struct, frozen=True):
    id: str
    tenant: str
    deadline: float
    eval: bool
    pool: str | None
    paused: bool
    parts: tuple[JobPart, ...]

    def kind_of(self, part: JobPart) -> Claim:
        return Claim(
            lane="batch",
            model=part.model,
            tenant=self.tenant,
            needs=part.needs,
            pool=self.pool,
            allowed=part.allowed,
            eval=self.eval,
            prompt_tokens=int(part.prompt_tokens),
            max_tokens=None if part.max_tokens is None else int(part.max_tokens),
            job=self.id,
        )


class Forecast(msgspec.Struct, frozen=True):
    finish_at: float | None = None
    """None while nothing is coming to run the job, or before any of its pools is measured."""
    on_time: bool | None = None
    waiting: str | None = None
    """Why the job is not running."""


class JobPlan(msgspec.Struct, frozen=True):
    refusal: tuple[Reason, str] | None
    pool: str | None
    """The pool that the job is pinned to."""
    forecast: Forecast


@dataclass(slots=True, eq=False)
class JobState:
    demand: JobDemand
    known_since: float = 0.0
    urgent: bool = False
    """Its deadline, or a later one on the same pools, needs it to go first."""
    at_risk_since: float | None = None
    """Set while its own deadline needs that, and can still be met."""
    metered_pools: dict[int, set[str]] | None = None
    """By part, the pools that cost money and that its deadline needs. None before a plan."""
    longest_line: float = 0.0
    """In seconds; 0 until a line has ended."""
    times: dict[tuple[int, str], LineTimes] = field(default_factory=dict)
    """By part and pool."""
    _seconds: dict[tuple[int, str], Ratio] = field(default_factory=dict)
    _output: dict[int, Ratio] = field(default_factory=dict)

    def record(self, part: int, pool: str, seconds: float, output_tokens: int) -> None:
        if (part, pool) not in self._seconds:
            self._seconds[part, pool] = Ratio()
            self._output.setdefault(part, Ratio())
        self._seconds[part, pool].add(seconds)
        self.longest_line = max(self.longest_line, seconds, 1e-6)
        self._output[part].add(output_tokens)

    def has_short_lines(self, part: int, pool: PoolState, short_seconds: float) -> bool:
        """Whether even the slow lines are short. Few are no guide: the shortest end first."""
        times = self.times.get((part, pool.name))
        return (
            times is not None
            and times.lines >= tuning.LINES_TO_TRUST
            and times.seconds / times.lines * times.slow_to_mean <= short_seconds
        )

    def output_tokens(self, part: int) -> float:
        measured = self._output[part].value if part in self._output else None
        return expected_output(self.demand.parts[part].max_tokens) if measured is None else measured

    def longest_hold(self, part: int, pool: PoolState) -> float:
        """How long a line may keep its slot. Until one has ended, it may write all that it can."""
        if self.longest_line:
            return self.longest_line
        lines = self.demand.parts[part]
        speed = pool.speeds.get(lines.model)
        pace = (speed and speed.line_pace.value) or tuning.ASSUMED_TOKEN_SECONDS
        return pace * effort(lines.prompt_tokens, lines.max_tokens or tuning.USUAL_OUTPUT_TOKENS)

    def line_seconds(self, part: int, pool: PoolState) -> tuple[float, bool]:
        """How long a line holds a slot of `pool`, and whether that rests on a measurement."""
        own = self._seconds.get((part, pool.name))
        if own is not None:
            return max(own.value or 0.0, 1e-6), True
        lines = self.demand.parts[part]
        speed = pool.speeds.get(lines.model)
        pace = speed.line_pace.value if speed else None
        output = self.output_tokens(part)
        if speed and part not in self._output and (usual := speed.output_tokens.value):
            output = min(usual, lines.max_tokens or usual)
        size = effort(lines.prompt_tokens, output)
        return size * (pace or tuning.ASSUMED_TOKEN_SECONDS), bool(pace)
