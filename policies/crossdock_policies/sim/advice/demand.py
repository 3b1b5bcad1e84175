"""The work that a fleet must serve, and the endpoints of each chip that it takes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from crossdock_policies import tuning
from crossdock_policies.deadlines.chat_forecast import HOUR, calls_at_peak
from crossdock_policies.policy.schema import BatchLane, InteractiveLane, Lane, Lanes, Policy, Pool
from crossdock_policies.sim.day.load import DayLoad, build_day
from crossdock_policies.sim.day.slots import slots_for
from crossdock_policies.sim.profiles import profile_of
from crossdock_policies.sim.replay import Replay, imagined_endpoints
from crossdock_policies.sim.sizing import MAX_OVER_BOUND, Counts, smallest_fleet
from crossdock_policies.sim.traces import TraceCall

_REPLAYED_CALLS, _MAX_REPLAYED_CALLS = 2000, 8000
_MAX_REPLAYED_SLOTS = 1000
"""A larger peak is replayed in part, which errs toward more endpoints."""
_CALL_LENGTHS = 8
"""A replay lasts for at least this many calls in a row, so that a queue has time to grow."""


class Work(NamedTuple):
    """Some calls or job lines, with their total tokens."""

    requests: float = 0
    prompt_tokens: float = 0
    output_tokens: float = 0

    def plus(self, other: "Work", times: float = 1) -> "Work":
        return Work(*(ours + theirs * times for ours, theirs in zip(self, other, strict=True)))

    @property
    def mean_call(self) -> TraceCall:
        prompt, output = (max(1, round(each / (self.requests or 1))) for each in self[1:])
        return TraceCall(0, prompt, output)


class JobWork(NamedTuple):
    """A job, with its times in hours from the start of the history."""

    submitted: float
    due: float
    work: Work
    chip: str | None = None
    """The chip of the pool that the job is pinned to."""


class History(NamedTuple):
    """Chat in each hour, and the jobs. The period is taken to repeat."""

    chat: Sequence[Work]
    jobs: Sequence[JobWork]


@dataclass(frozen=True, slots=True)
class Chip:
    """One kind of endpoint: a pool that has it, the lanes that may use it, and its prices."""

    pool: Pool
    lanes: frozenset[Lane]
    prices: Mapping[str, float]
    """Dollars for one endpoint for one hour, by term."""

    @property
    def start_hours(self) -> float:
        return (self.pool.start_time or tuning.ASSUMED_START_SECONDS) / HOUR

    def slots(self, work: Work, goals: InteractiveLane) -> int:
        goal = goals.tpot_p95 if "interactive" in self.lanes else None
        fitting = slots_for(profile_of(self.pool)[0], [work.mean_call], goal)
        return min(self.pool.max_concurrency, fitting)

    def hours_for(self, work: Work, goals: InteractiveLane) -> float:
        """The time that one endpoint takes for this work, with all of its slots in use."""
        profile, call = profile_of(self.pool)[0], work.mean_call
        context = (call.prompt_tokens + call.output_tokens / 2) / 1000
        token_ms = profile.step_ms / self.slots(work, goals) + profile.sequence_ms
        token_ms += profile.context_ms * context
        prefill = work.prompt_tokens / profile.prefill_tokens_per_second
        return (prefill + work.output_tokens * token_ms / 1000) / HOUR


def chat_endpoints(policy: Policy, chip: Chip, chat: Sequence[Work]) -> list[float] | None:
    """The endpoints that chat needs in each hour, or None if this chip cannot meet its goals.

    The router's own rule for renting gives the shape. A replay of the busiest hour raises it where
    the goals need more.
    """
    goals = policy.lanes.interactive
    peak = max(chat, key=lambda work: chip.hours_for(work, goals))
    if not peak.requests:
        return [0.0] * len(chat)
    slots = chip.slots(peak, goals)
    at_once = [chip.hours_for(work, goals) * slots for work in chat]
    part = min(1.0, _MAX_REPLAYED_SLOTS / max(1e-9, *at_once))
    rate, call = peak.requests / HOUR * tuning.FORECAST_HEADROOM * part, peak.mean_call
    calls = min(_MAX_REPLAYED_CALLS, max(_REPLAYED_CALLS, _CALL_LENGTHS * max(at_once)))
    load = DayLoad(rate, call.prompt_tokens, call.output_tokens, shape=(1,))
    workload = build_day(load, calls / rate)
    fixed = {"max_concurrency": slots, "scale": None, "quota": None, "billing": "reserved"}
    lane = goals.model_copy(update={"pools": ["chat"], "spill": [], "canary": None})
    lanes = Lanes(interactive=lane, batch=BatchLane(pools=["chat"]))
    pools = {"chat": chip.pool.model_copy(update=fixed)}
    alone = policy.model_copy(update={"pools": pools, "classify": [], "lanes": lanes})

    def replay(policy: Policy, counts: Counts) -> Counts | Lane:
        run = Replay(policy, workload, imagined_endpoints(policy, counts), tick_seconds=1)
        return run.run(stop_on_failure=True).failed_lane or counts

    by_rule = calls_at_peak(max(at_once) * part) / slots
    low = max(1, math.ceil(by_rule))
    found = smallest_fleet(replay, [[alone]], {}, "chat", range(low, MAX_OVER_BOUND * low + 1), low)
    if found is None:
        return None
    raised = found["chat"] / by_rule if found["chat"] > low else 1.0
    return [calls_at_peak(mean) / slots * raised for mean in at_once]
