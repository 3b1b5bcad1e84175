"""The ways to run a fleet that a policy is compared with.

All of them keep Crossdock's balancing, deadline order and engine priority. They differ only in what
they are named for, so that a gap in the results is due to that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.pools import EndpointState
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.fleet.throttle import Goals, Throttle
from crossdock_policies.policy.schema import Policy
from crossdock_policies.scheduler.claim import Claim
from crossdock_policies.scheduler.placement.placement import Placement

GATE_THRESHOLDS = (0.125, 0.25, 0.5, 0.8)


@dataclass(frozen=True, slots=True)
class Strategy:
    name: str
    policy: Policy
    placement: Callable[[Policy, Fleet], Placement] = Placement
    setting: str = ""


def strategies(policy: Policy) -> dict[str, list[Strategy]]:
    """The policy and each baseline. Where a baseline has variants, it gets the best of them."""
    chat = policy.lanes.interactive.pools
    split = _with_lanes(policy, backfill=[])
    gate = _with_lanes(policy, backfill=[p for p in chat if p not in policy.lanes.batch.pools])
    gpu = policy.pools[chat[0]]
    gpus = {
        name: pool if name in chat else gpu.model_copy(update={"endpoints": pool.endpoints})
        for name, pool in policy.pools.items()
    }
    return {
        "crossdock": [Strategy("crossdock", policy)],
        "gpu-only": [Strategy("gpu-only", split.model_copy(update={"pools": gpus}))],
        "static-split": [Strategy("static-split", split)],
        "saturation-gate": [
            Strategy("saturation-gate", gate, partial(_GatePlacement, load), f"below {load:.0%}")
            for load in GATE_THRESHOLDS
        ],
    }


def _with_lanes(policy: Policy, backfill: list[str]) -> Policy:
    lanes = {
        "interactive": policy.lanes.interactive.model_copy(update={"spill": []}),
        "batch": policy.lanes.batch.model_copy(update={"backfill": backfill}),
    }
    return policy.model_copy(update={"lanes": policy.lanes.model_copy(update=lanes)})


class _GatePlacement(Placement):
    """Batch work starts on a chat endpoint only while its load is under a threshold, and stays."""

    def __init__(self, threshold: float, policy: Policy, fleet: Fleet) -> None:
        super().__init__(policy, fleet)
        self._threshold = threshold
        for pool in fleet.pools.values():
            pool.throttle = _NoThrottle()

    def for_batch(
        self, claim: Claim, reach: Reach, job: JobState | None, now: float
    ) -> EndpointState | None:
        endpoint = super().for_batch(claim, reach, job, now)
        if endpoint is None or not endpoint.group.pool.serves_chat:
            return endpoint
        return endpoint if endpoint.running < endpoint.limit * self._threshold else None

    def by_preempting(self, *_: object) -> None:
        return None


class _NoThrottle(Throttle):
    def note_slow(self, started_at: float, in_use: float, goals: Goals, now: float) -> None:
        """A gate does not look at latency."""
