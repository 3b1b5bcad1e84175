"""A policy beside the baselines: on one fleet, or each on the cheapest fleet that it needs."""

import msgspec

from crossdock_policies.policy.schema import Policy
from crossdock_policies.sim.autoscaler import SpotMarket
from crossdock_policies.sim.baselines import Strategy, strategies
from crossdock_policies.sim.hindsight import Hindsight
from crossdock_policies.sim.replay import Replay
from crossdock_policies.sim.results import Record, Summary
from crossdock_policies.sim.sizing import (
    Counts,
    OnReplay,
    SizedFleet,
    SizingError,
    cheapest_fleet,
    possible_fleets,
)
from crossdock_policies.sim.workload import Workload


class Comparison(msgspec.Struct):
    """The result of each strategy on one fleet."""

    results: dict[str, Summary]
    settings: dict[str, str]
    """The variant of each strategy that did best."""
    least_usd_per_hour: float | None
    """The lower bound on cost, even if endpoints were sold in fractions."""
    simulated: bool = True


class Sizing(msgspec.Struct):
    """The cheapest fleet of each strategy, and the lower bound for any strategy."""

    fleets: dict[str, SizedFleet | None]
    lower_bound: SizedFleet | None
    simulated: bool = True


def compare(
    policy: Policy,
    workload: Workload,
    counts: Counts,
    baselines: bool,
    on_replay: OnReplay,
    market: SpotMarket | None = None,
) -> tuple[Comparison, dict[str, Record]]:
    """For a pool that has `scale`, `counts` gives the maximum."""
    # The bound is for a fleet of one size, which a rented fleet can beat.
    bound = None if rented_pools(policy) else Hindsight(policy, workload).least_usd_per_hour()
    comparison = Comparison({}, {}, bound)
    records = {}
    for name, variants in _chosen(policy, baselines).items():
        runs = []
        for strategy in variants:
            on_replay(strategy, counts)
            record = replay_on(strategy, counts, workload, market or SpotMarket()).run()
            runs.append((record.summary(strategy.policy), strategy.setting, record))
            if runs[-1][0].meets_goals:
                break
        best = max(runs, key=lambda run: _merit(run[0]))
        comparison.results[name], comparison.settings[name], records[name] = best
    return comparison, records


def replay_on(
    strategy: Strategy,
    counts: Counts,
    workload: Workload,
    market: SpotMarket,
    tick_seconds: float = 0.1,
) -> Replay:
    """A replay in which the pools follow their `scale`, their quota and the spot market."""
    seconds = max([workload.seconds, *(job.deadline for job in workload.jobs)])
    autoscaled = {
        name: market.autoscaled(name, strategy.policy.pools[name], counts[name], seconds)
        for name in rented_pools(strategy.policy)
    }
    at_first = counts | {name: each.min_endpoints for name, each in autoscaled.items()}
    return strategy.replay(workload, at_first, autoscaled=autoscaled, tick_seconds=tick_seconds)


def rented_pools(policy: Policy) -> list[str]:
    return [name for name, pool in policy.pools.items() if pool.scale or pool.is_spot]


def size_all(policy: Policy, workload: Workload, baselines: bool, on_replay: OnReplay) -> Sizing:
    if rented := rented_pools(policy):
        raise SizingError(
            f"sizing is for pools of a fixed size, and {rented[0]!r} has `scale` or is spot; "
            "`crossdock advise` sizes a fleet that rents"
        )
    fleets = {
        name: cheapest_fleet(variants, workload, on_replay)
        for name, variants in _chosen(policy, baselines).items()
    }
    return Sizing(fleets, next(possible_fleets(policy, workload), None))


def _chosen(policy: Policy, baselines: bool) -> dict[str, list[Strategy]]:
    every = strategies(policy)
    return every if baselines else {"crossdock": every["crossdock"]}


def _merit(result: Summary) -> tuple[bool, int, float]:
    return result.meets_chat_goal, result.deadlines_met, result.within_goal or 0.0
