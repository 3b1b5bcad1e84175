"""Jobs as the scheduler knows them: what is left, by when, and how fast it has been going."""

from collections import defaultdict
from dataclasses import dataclass, field

import msgspec

from crossdock_policies import tuning
from crossdock_policies.claim import Claim, Reason, expected_output
from crossdock_policies.deadlines.line_times import LineSizes, LineTimes
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.fleet.speed import Ratio, effort


class JobPart(msgspec.Struct, frozen=True):
    """A job's lines that have the same model and needs, and fit the same contexts."""

    model: str
    needs: frozenset[str]
    lines_left: int
    """The lines that have no recorded result, on all replicas."""
    lines_unleased: int
    prompt_tokens: float
    """This and `max_tokens` are means per line."""
    max_tokens: float | None
    allowed: frozenset[str] | None = None


class JobDemand(msgspec.Struct, frozen=True):
    """The lines that a job has left, and its deadline."""

    id: str
    tenant: str
    deadline: float
    eval: bool
    pool: str | None
    paused: bool
    parts: tuple[JobPart, ...]
    revision: str | None = None

    def kind_of(self, part: JobPart) -> Claim:
        return Claim(
            lane="batch",
            model=part.model,
            tenant=self.tenant,
            needs=part.needs,
            pool=self.pool,
            revision=self.revision,
            allowed=part.allowed,
            eval=self.eval,
            prompt_tokens=int(part.prompt_tokens),
            max_tokens=None if part.max_tokens is None else int(part.max_tokens),
            job=self.id,
        )


class PlanStep(msgspec.Struct, frozen=True):
    """One pool's part in a job's plan."""

    pool: str
    billing: str
    endpoints: int
    """The endpoints that are up or expected. A spot pool with no capacity has none."""
    starts_at: float | None = None
    """When it is to be asked for, unless spot capacity has done the work. None if it has been."""


class Forecast(msgspec.Struct, frozen=True):
    """The planner's prediction for one job."""

    finish_at: float | None = None
    """None while nothing is coming to run the job, or before any of its pools is measured."""
    on_time: bool | None = None
    waiting: str | None = None
    """Why the job is not running."""
    waiting_part: int | None = None
    """The part that `waiting` is about, if it is not about the whole job."""
    why_late: str = ""
    plan: tuple[PlanStep, ...] = ()
    needs_spot: bool = False
    """The deadline can be met only if spot capacity stays."""


class JobPlan(msgspec.Struct, frozen=True):
    """The scheduler's answer to a submit: a refusal, or a pool and a forecast."""

    refusal: tuple[Reason, str] | None
    pool: str | None
    """The pool that the job is pinned to."""
    forecast: Forecast
    over_budget: str | None = None
    """Set if the job would use more than its tenant has left this month."""


@dataclass(slots=True, eq=False)
class JobState:
    """A job's demand, the planner's decisions about it, and the measured times of its lines."""

    demand: JobDemand
    known_since: float = 0.0
    urgent: bool = False
    """The job must go first, to meet its own deadline or a later one on the same pools."""
    at_risk_since: float | None = None
    """Set while the job is urgent for its own deadline, which can still be met."""
    metered_pools: dict[int, set[str]] | None = None
    """By part, the pools that cost money and that its deadline needs. None before a plan."""
    is_on_fallback: bool = False
    """It could use spot capacity, but its deadline has made other metered pools start."""
    longest_line: float = 0.0
    """The seconds that the slowest line took, or 0 until a line has ended."""
    times: dict[tuple[int, str], LineTimes] = field(default_factory=dict)
    """The lines' times, by part and pool."""
    sizes: defaultdict[int, LineSizes] = field(default_factory=lambda: defaultdict(LineSizes))
    _seconds: dict[tuple[int, str], Ratio] = field(default_factory=lambda: defaultdict(Ratio))
    _output: dict[int, Ratio] = field(default_factory=lambda: defaultdict(Ratio))

    def record(self, part: int, pool: str, seconds: float, prompt: int, output: int) -> None:
        self._seconds[part, pool].add(seconds)
        self.longest_line = max(self.longest_line, seconds, 1e-6)
        self._output[part].add(output)
        self.sizes[part].add(effort(prompt, output))

    def has_short_lines(self, part: int, pool: PoolState, short_seconds: float) -> bool:
        """Whether even the slow lines are short. Short lines end first, so many must be timed."""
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
        """Returns how long a line may hold a slot.

        Until a line has ended, this assumes `max_tokens`.
        """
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
