"""The ways to run a fleet that a policy is compared with.

All keep Crossdock's balancing, spill, deadline order, admission of runs and engine priority.
They differ only in what they are named for, so that a gap in the results is due to that.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from crossdock_policies.claim import Claim
from crossdock_policies.fleet.endpoints import EndpointState
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.pools import Group
from crossdock_policies.fleet.throttle import Goals, Throttle
from crossdock_policies.policy.schema import Policy
from crossdock_policies.scheduler.placement.filters import Check
from crossdock_policies.scheduler.placement.placement import Placement
from crossdock_policies.sim.replay import Replay, imagined_endpoints
from crossdock_policies.sim.workload import Workload

THRESHOLDS = (0.125, 0.25, 0.375, 0.5, 0.625, 0.8, 0.9)


@dataclass(frozen=True, slots=True)
class Strategy:
    """One way to run a fleet: a policy, its placement, and the name of its setting."""

    name: str
    policy: Policy
    placement: Callable[[Policy, Fleet], Placement] = Placement
    setting: str = ""

    def replay(self, workload: Workload, counts: Mapping[str, int], **options: Any) -> Replay:
        """A replay that begins with `counts` endpoints. `options` are those of `Replay`."""
        endpoints = imagined_endpoints(self.policy, counts)
        return Replay(self.policy, workload, endpoints, placement=self.placement, **options)


def strategies(policy: Policy) -> dict[str, list[Strategy]]:
    """The policy and each baseline. Where a baseline has variants, it gets the best of them."""
    chat, batch = policy.lanes.interactive, policy.lanes.batch
    split, every = static_split(policy).policy, policy.lanes.used_pools()
    backfill = [name for name in chat.pools if name not in batch.pools]
    gpu = policy.pools[chat.pools[0]]
    gpus = {
        name: pool if name in chat.pools else gpu.model_copy(update={"endpoints": pool.endpoints})
        for name, pool in policy.pools.items()
    }
    return {
        "crossdock": [Strategy("crossdock", policy)],
        "gpu-only": [Strategy("gpu-only", split.model_copy(update={"pools": gpus}))],
        "static-split": [static_split(policy)],
        "saturation-gate": gates(with_lanes(policy, chat.pools, chat.spill, batch.pools, backfill)),
        "shared-pool": shared_pools(with_lanes(policy, every, [], every, [])),
        "restart": [restart(policy)],
    }


def static_split(policy: Policy) -> Strategy:
    chat, batch = policy.lanes.interactive, policy.lanes.batch
    return Strategy("static-split", with_lanes(policy, chat.pools, chat.spill, batch.pools, []))


def gates(policy: Policy) -> list[Strategy]:
    """Saturation gates: batch work starts on a chat endpoint only below a load threshold."""
    return [
        Strategy("saturation-gate", policy, partial(_Gated, load, True), f"below {load:.0%}")
        for load in THRESHOLDS
    ]


def shared_pools(policy: Policy) -> list[Strategy]:
    """Shared pools: batch work gets a fixed part of each endpoint's slots."""
    return [
        Strategy("shared-pool", policy, partial(_Gated, part, False), f"batch {part:.0%}")
        for part in THRESHOLDS
    ]


def restart(policy: Policy) -> Strategy:
    """Crossdock, but preempted work starts again."""
    changes = {n: {"features": [*pool.features, "-resume"]} for n, pool in policy.pools.items()}
    return Strategy("restart", policy.with_pools(changes))


def with_lanes(
    policy: Policy, chat: list[str], spill: list[str], batch: list[str], backfill: list[str]
) -> Policy:
    lanes = {
        "interactive": policy.lanes.interactive.model_copy(update={"pools": chat, "spill": spill}),
        "batch": policy.lanes.batch.model_copy(update={"pools": batch, "backfill": backfill}),
    }
    return policy.model_copy(update={"lanes": policy.lanes.model_copy(update=lanes)})


class _Gate(Check):
    name, about, reads = "gate", "is under the threshold", "moment"

    def __init__(self, threshold: float, counts_chat: bool) -> None:
        self._threshold, self._counts_chat = threshold, counts_chat

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        return claim.lane == "interactive" or self.is_open(endpoint)

    def is_open(self, endpoint: EndpointState) -> bool:
        if not endpoint.group.pool.serves_chat:
            return True
        load = endpoint.running - (0 if self._counts_chat else endpoint.load.interactive)
        return load < endpoint.limit * self._threshold


class _Gated(Placement):
    preempts = False

    def __init__(self, threshold: float, counts_chat: bool, policy: Policy, fleet: Fleet) -> None:
        super().__init__(policy, fleet)
        self._gate = _Gate(threshold, counts_chat)
        for filters in (self._filters, self._returning, self._retrying):
            filters.insert(0, self._gate)
        for pool in fleet.pools.values():
            pool.throttle = _NoThrottle()

    def has_batch_room(self, group: Group) -> bool:
        return any(map(self._gate.is_open, group.members.values()))


class _NoThrottle(Throttle):
    def note_slow(self, started_at: float, in_use: float, goals: Goals, now: float) -> None:
        """A gate does not look at latency."""
