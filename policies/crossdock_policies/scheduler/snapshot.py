"""Views of the scheduler's state: for operators, and for sharing slots among replicas."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import msgspec

from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.deadlines.leasing import usable_groups
from crossdock_policies.deadlines.scaling import ScaleStatus
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.pools import Group, PoolState
from crossdock_policies.fleet.reach import ReachOf
from crossdock_policies.policy.schema import Lane
from crossdock_policies.scheduler.fairness import FairQueue
from crossdock_policies.scheduler.placement.plugged import PluginErrors


class EndpointLoad(msgspec.Struct, frozen=True):
    """This replica's slots on one endpoint."""

    pool: str
    url: str
    up: bool
    interactive: int
    batch: int
    limit: int


class LaneQueue(msgspec.Struct, frozen=True):
    """The length of one lane's queue."""

    waiting_callers: int
    waiting_lines: int


class ModelCost(msgspec.Struct, frozen=True):
    """The measured price of more work for one model on one pool."""

    pool: str
    model: str
    marginal_usd_per_million_tokens: float | None


class Snapshot(msgspec.Struct, frozen=True):
    """The scheduler's state at one moment."""

    endpoints: list[EndpointLoad]
    lanes: dict[str, LaneQueue]
    costs: list[ModelCost]
    batch_allowance: dict[str, int]
    """For each pool, the most batch work that this replica would run there now."""
    plugin_errors: dict[str, str]
    """Each plug-in's latest error under this policy."""
    plugin_error_counts: dict[str, int]
    missing_plugins: list[str]
    scales: dict[str, ScaleStatus]


def take_snapshot(
    fleet: Fleet,
    queues: Mapping[Lane, FairQueue],
    plugin_errors: PluginErrors,
    scales: dict[str, ScaleStatus],
) -> Snapshot:
    endpoints = [
        EndpointLoad(e.pool, e.url, e.up, e.load.interactive, e.load.batch, e.limit)
        for e in fleet.endpoints.values()
    ]
    return Snapshot(
        endpoints,
        {
            lane: LaneQueue(queue.callers().total(), sum(queue.lines().values()))
            for lane, queue in queues.items()
        },
        [ModelCost(n, m, p.marginal_cost(m)) for n, p in fleet.pools.items() for m in p.speeds],
        {name: pool.batch_allowance() for name, pool in fleet.pools.items()},
        dict(plugin_errors.latest),
        dict(plugin_errors.counts),
        list(plugin_errors.missing),
        scales,
    )


def slot_demand(
    fleet: Fleet, reach_of: ReachOf, queues: Mapping[Lane, FairQueue], jobs: Iterable[JobState]
) -> dict[tuple[str, str], tuple[int, int]]:
    """The slots that each lane could use on each endpoint. Resets the interactive peaks."""
    waiting: dict[tuple[Lane, Group], float] = defaultdict(float)

    def spread(lane: Lane, count: int, groups: list[Group]) -> None:
        if endpoints := sum(group.up for group in groups):
            for group in groups:
                waiting[lane, group] += count / endpoints

    for lane, queue in queues.items():
        for flow in queue.flows.values():
            if flow.job is None or not flow.job.demand.paused:
                spread(lane, len(flow.claims), flow.reach.groups)
    for job in jobs:
        for index, part in enumerate(() if job.demand.paused else job.demand.parts):
            reach = reach_of(job.demand.kind_of(part))
            spread("batch", max(0, part.lines_unleased), usable_groups(job, index, reach))
    demand = {}
    for key, endpoint in fleet.endpoints.items():
        interactive, batch = endpoint.peak_interactive, endpoint.load.batch
        endpoint.peak_interactive = endpoint.load.interactive
        if endpoint.up:
            interactive += math.ceil(waiting.get(("interactive", endpoint.group), 0))
            batch += math.ceil(waiting.get(("batch", endpoint.group), 0))
        most = endpoint.group.pool.settings.max_concurrency
        demand[key] = (min(interactive, most), min(batch, most))
    return demand


def endpoints_for_callers(
    fleet: Fleet, queues: Mapping[Lane, FairQueue], scalable: Collection[str]
) -> dict[str, float]:
    """The endpoints that running and waiting callers fill."""

    def to_grow(pools: list[PoolState], lane: Lane) -> str:
        """Chat that finds its pools full rents more, but never depends on spot capacity."""
        if lane == "interactive":
            pools = sorted(pools, key=lambda p: (p.settings.is_spot, p.name not in scalable))
        return pools[0].name

    callers, chat_pools = dict.fromkeys(fleet.pools, 0), fleet.lanes.interactive.pools
    for name, pool in fleet.pools.items():
        callers[name] += sum(slot.size for slot in pool.running_work() if slot.claim.job is None)
        if pool.settings.is_spot and pool.load.interactive and name in chat_pools:
            peers = [fleet.pools[each] for each in chat_pools]
            peers = [p for p in peers if not (p.models and p.models.isdisjoint(pool.models or ()))]
            callers[name] -= pool.load.interactive
            callers[to_grow(peers or [pool], "interactive")] += pool.load.interactive
    for lane, queue in queues.items():
        for flow in queue.flows.values():
            if flow.job is None and flow.reach.own_pools:
                callers[to_grow(flow.reach.own_pools, lane)] += len(flow.claims)
            elif len(flow.reach.contexts) > 1 and not any(g.up for g in flow.reach.groups):
                # Lines that proved longer than their job's plan thought.
                callers[flow.reach.pools[0].name] += len(flow.claims)
    needed = {}
    for name, pool in fleet.pools.items():
        least = 1.0 if callers[name] and not pool.up else 0.0
        needed[name] = max(least, callers[name] / pool.settings.max_concurrency)
    return needed
