"""What a replay measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.policy.schema import Lane, Policy, Pool
from crossdock_policies.sim.engine import BatchingEngine
from crossdock_policies.sim.profiles import profile_of

GOAL_SHARE = 0.95


class CallOutcome(msgspec.Struct, gc=False):
    """Where one simulated call ran, and how long it took."""

    at: float
    lane: Lane
    pool: str | None = None
    via: str = "own"
    refusal: str | None = None
    first_token_seconds: float | None = None
    token_seconds: float | None = None
    seconds: float | None = None


class JobOutcome(msgspec.Struct):
    """The progress of one simulated job."""

    submitted: float
    deadline: float
    lines: int
    lines_left: int
    finished: float | None = None
    """When the job finished, or None if it had lines left at its deadline."""


class Sample(msgspec.Struct):
    """The slots in use and the job backlog at one moment."""

    at: float
    slots: dict[str, tuple[int, int]]
    """By pool, the slots that interactive and batch work hold."""
    lines_left: int


@dataclass(slots=True, eq=False)
class SimulatedEndpoint:
    """One simulated endpoint."""

    status: EndpointStatus
    engine: BatchingEngine
    calls: int = 0
    lines: int = 0
    prompt_tokens: int = 0
    """Includes the prompts that resumed work had prefilled again."""
    output_tokens: int = 0
    kept_slot_seconds: float = 0.0
    lost_slot_seconds: float = 0.0
    minutes_up: set[int] = field(default_factory=set)
    scheduled: float = math.inf
    """The engine event that is in the replay's calendar."""
    asked_at: float | None = None
    """When an autoscaler asked for the endpoint, or None for a fixed endpoint."""
    given_up_at: float = math.inf
    busy_until: float = 0.0

    @property
    def pool(self) -> str:
        return self.status.pool

    def billed_seconds(self, on_demand: bool, seconds: float) -> float:
        """The paid time in a replay of `seconds`. An autoscaled endpoint's start is paid."""
        if self.asked_at is not None:
            end = seconds if self.given_up_at == math.inf else self.given_up_at
            return max(end, self.busy_until, self.asked_at) - self.asked_at
        return min(len(self.minutes_up) * 60, seconds) if on_demand else seconds


class PoolResult(msgspec.Struct):
    """One pool's totals over a replay."""

    name: str
    endpoints: int
    profile: str
    calls: int
    lines: int
    usd: float | None
    utilisation: float
    """The part of its engines' time that went to tokens."""
    slot_use: float
    """The part of its slot time that went to work that was kept."""
    slot_waste: float
    """The part of its slot time that went to discarded work, or to the prefill of a resume."""
    prefix_hits: float
    """The part of the prompt tokens that were cached."""
    peak_to_mean_load: float
    """The slot time of its busiest endpoint, over the mean."""


class Summary(msgspec.Struct):
    """A replay's cost, latency and deadlines."""

    seconds: float
    usd: float | None
    """The total cost, or None if a pool has no price."""
    calls: int
    refused: int
    spilled: int
    first_token_p50: float | None
    first_token_p95: float | None
    first_token_p99: float | None
    token_seconds_p95: float | None
    within_goal: float | None
    """The part of the interactive calls that had a first token within ttft_p95."""
    jobs: int
    deadlines_met: int
    lines: int
    preemptions: int
    pools: list[PoolResult]
    within_token_goal: float | None = None
    """The part of the interactive answers that were decoded within tpot_p95."""

    @property
    def meets_chat_goal(self) -> bool:
        shares = self.within_goal, self.within_token_goal
        return not self.refused and all(share is None or share >= GOAL_SHARE for share in shares)

    @property
    def meets_goals(self) -> bool:
        return self.meets_chat_goal and self.deadlines_met == self.jobs


@dataclass(slots=True)
class Record:
    """Every call, job and sample of a replay."""

    endpoints: list[SimulatedEndpoint]
    calls: list[CallOutcome] = field(default_factory=list)
    jobs: list[JobOutcome] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    preemptions: int = 0
    seconds: float = 0.0
    failed_lane: Lane | None = None
    """The first lane that missed a goal."""

    def summary(self, policy: Policy) -> Summary:
        chat = [call for call in self.calls if call.lane == "interactive"]
        waits = sorted(c.first_token_seconds for c in chat if c.first_token_seconds is not None)
        paces = sorted(c.token_seconds for c in chat if c.token_seconds is not None)
        goal, pace = policy.lanes.interactive.ttft_p95, policy.lanes.interactive.tpot_p95
        within_pace = 1 - sum(p > pace for p in paces) / len(chat) if pace and chat else None
        names = dict.fromkeys(endpoint.pool for endpoint in self.endpoints)
        pools = [self._pool(name, policy.pools[name]) for name in names]
        bills = [pool.usd for pool in pools if pool.usd is not None]
        return Summary(
            seconds=self.seconds,
            usd=sum(bills) if len(bills) == len(pools) else None,
            calls=len(self.calls),
            refused=sum(call.refusal is not None for call in self.calls),
            spilled=sum(call.via == "spill" for call in chat),
            first_token_p50=percentile(waits, 0.5),
            first_token_p95=percentile(waits, 0.95),
            first_token_p99=percentile(waits, 0.99),
            token_seconds_p95=percentile(paces, 0.95),
            within_goal=sum(wait <= goal for wait in waits) / len(chat) if goal and chat else None,
            jobs=len(self.jobs),
            deadlines_met=sum(job.finished is not None for job in self.jobs),
            lines=sum(endpoint.lines for endpoint in self.endpoints),
            preemptions=self.preemptions,
            pools=pools,
            within_token_goal=within_pace,
        )

    def _pool(self, name: str, pool: Pool) -> PoolResult:
        endpoints = [endpoint for endpoint in self.endpoints if endpoint.pool == name]
        endpoint_seconds = max(sum(e.billed_seconds(False, self.seconds) for e in endpoints), 1e-9)
        slot_seconds = endpoint_seconds * pool.max_concurrency
        loads = [endpoint.kept_slot_seconds for endpoint in endpoints]
        prompt_tokens = sum(endpoint.prompt_tokens for endpoint in endpoints)
        return PoolResult(
            name=name,
            endpoints=len(endpoints),
            profile=profile_of(pool)[1],
            calls=sum(endpoint.calls for endpoint in endpoints),
            lines=sum(endpoint.lines for endpoint in endpoints),
            usd=self._bill(pool, endpoints),
            utilisation=sum(m.engine.working_seconds for m in endpoints) / endpoint_seconds,
            slot_use=sum(loads) / slot_seconds,
            slot_waste=sum(endpoint.lost_slot_seconds for endpoint in endpoints) / slot_seconds,
            prefix_hits=sum(m.engine.cached_tokens for m in endpoints) / max(1, prompt_tokens),
            peak_to_mean_load=max(loads) * len(loads) / sum(loads) if sum(loads) else 1.0,
        )

    def _bill(self, pool: Pool, endpoints: list[SimulatedEndpoint]) -> float | None:
        if pool.usd_per_endpoint_hour is None:
            prompt = sum(each.prompt_tokens for each in endpoints)
            cached = min(prompt, sum(each.engine.cached_tokens for each in endpoints))
            return pool.price(0, prompt, sum(each.output_tokens for each in endpoints), cached)
        seconds = sum(m.billed_seconds(pool.metered, self.seconds) for m in endpoints)
        return seconds / 3600 * pool.usd_per_endpoint_hour


def percentile(ordered: Sequence[float], share: float) -> float | None:
    return ordered[max(0, math.ceil(share * len(ordered)) - 1)] if ordered else None
