"""The plan's result for one job, and the sentences that explain it."""

import math
from dataclasses import dataclass, field

from crossdock_policies import tuning
from crossdock_policies.deadlines.demand import Forecast, JobState, PlanStep
from crossdock_policies.deadlines.supply import Supply
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.policy.durations import format_duration


@dataclass(slots=True)
class Outlook:
    """The plan's result for one job."""

    job: JobState
    planned_at: float
    urgent: bool = False
    metered_pools: dict[int, set[str]] = field(default_factory=dict)
    pools: set[str] = field(default_factory=set)
    seconds_alone: float = 0.0
    """The time that the job would take if no other job of its tenant ran."""
    seconds_in_order: float = 0.0
    """The time that the job would take if jobs ran in deadline order."""
    seconds_in_turns: float = 0.0
    """The time that the job would take in equal turns with the jobs that are not urgent."""
    measured: bool = True
    at_risk: bool = False
    hopeless: bool = False
    waiting: str | None = None
    waiting_part: int | None = None
    supplies: list[Supply] = field(default_factory=list)
    """The pools that could run its slowest part."""
    is_rate_limited: bool = False
    starting: str | None = None
    """Why the job waits, while every endpoint that could run it is still starting."""
    slack: float = math.inf
    """How long it could wait for slots before it would be at risk."""
    longest_hold: float = 0.0
    steps: dict[str, PlanStep] = field(default_factory=dict)
    rents_spot: bool = False
    is_on_fallback: bool = False
    needs_spot: bool = False
    """It would be late if all spot capacity vanished."""

    def forecast(self) -> Forecast:
        plan = tuple(self.steps.values())
        if self.waiting:
            return Forecast(None, None, self.waiting, self.waiting_part, "", plan, self.needs_spot)
        window, finish_at, on_time = self.job.demand.deadline - self.planned_at, None, None
        if self.measured:
            seconds = self.seconds_in_order if self.urgent else self.seconds_in_turns
            finish_at, on_time = self.planned_at + seconds, seconds <= window
        elif self.seconds_in_order > window * tuning.SURELY_LATE_ABOVE:
            on_time = False
        cause = why_late(self, window) if on_time is False else ""
        needs_spot = self.needs_spot and self.measured
        return Forecast(finish_at, on_time, self.starting, None, cause, plan, needs_spot)


def why_starting(supplies: list[Supply]) -> str:
    seconds, name = min((at, supply.pool.name) for supply in supplies for at, _ in supply.coming)
    when = f"in about {format_duration(round(seconds))}" if seconds >= 1 else "now"
    return f"pool {name!r} is starting, and its first endpoint is due {when}"


def why_late(outlook: Outlook, window: float) -> str:
    """Names what takes the most capacity from the job, or else says that there is too little."""
    if outlook.is_rate_limited:
        return "its tenant's tokens_per_minute does not allow its lines in time"
    if outlook.seconds_alone <= window:
        return "jobs with earlier deadlines take its slots"
    lost: list[tuple[float, str]] = []
    for supply in outlook.supplies:
        pool, slots = supply.pool, supply.pool.settings.max_concurrency
        up, spare, count = pool.up, pool.spare, sum(1 for _ in pool.endpoints())
        name, others = f"pool {pool.name!r}", 1 - supply.fraction
        lost += [
            (
                slots * (count - up),
                f"{count - up} of {count} endpoints of {name} are out of service",
            ),
            (slots * up * (1 - spare), f"chat takes {1 - spare:.0%} of the slots of {name}"),
            (slots * up * spare * others, f"other tenants' jobs take {others:.0%} of {name}"),
        ]
    left = sum(s.endpoints * s.fraction * s.pool.settings.max_concurrency for s in outlook.supplies)
    taken = sum(slots for slots, _ in lost)
    # Losing a slot is the cause only if the job would be on time with all of them.
    if (taken and outlook.seconds_alone * left / (left + taken) <= window) or taken > left:
        return max(lost)[1]
    return "at their measured speed, its pools cannot run the remaining lines by the deadline"


def why_waiting(reach: Reach) -> str:
    if reach.refusal is not None:
        return reach.refusal[1]
    for pool in reach.pools:
        if outage := pool.outage(reach.kind):
            return f"pool {pool.name!r} is ejected for {reach.kind.model!r}: {outage.cause}"
    if reach.missing_revision:
        return reach.missing_revision
    pool = reach.pools[0]
    if not pool.groups:
        return f"pool {pool.name!r} has no endpoints"
    return (
        f"pool {pool.name!r} has no healthy endpoint for {reach.kind.model!r} that is not draining"
    )
