"""A policy beside the baselines: on one fleet, or each on the cheapest fleet that it needs."""

import msgspec

from crossdock_policies.policy.schema import Policy
from crossdock_policies.sim.baselines import Strategy, strategies
from crossdock_policies.sim.hindsight import Hindsight
from crossdock_policies.sim.replay import Replay, imagined_endpoints
from crossdock_policies.sim.results import Record, Summary
from crossdock_policies.sim.sizing import Counts, OnReplay, SizedFleet, cheapest_fleet, lower_bound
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
    policy: Policy, workload: Workload, counts: Counts, baselines: bool, on_replay: OnReplay
) -> tuple[Comparison, dict[str, Record]]:
    comparison = Comparison({}, {}, Hindsight(policy, workload).least_usd_per_hour())
    records = {}
    for name, variants in _chosen(policy, baselines).items():
        runs = []
        for strategy in variants:
            on_replay(strategy, counts)
            endpoints = imagined_endpoints(strategy.policy, counts)
            record = Replay(
                strategy.policy, workload, endpoints, placement=strategy.placement
            ).run()
            runs.append((record.summary(strategy.policy), strategy.setting, record))
            if runs[-1][0].meets_goals:
                break
        best = max(runs, key=lambda run: _merit(run[0]))
        comparison.results[name], comparison.settings[name], records[name] = best
    return comparison, records


def size_all(policy: Policy, workload: Workload, baselines: bool, on_replay: OnReplay) -> Sizing:
    fleets = {
        name: cheapest_fleet(variants, workload, on_replay)
        for name, variants in _chosen(policy, baselines).items()
    }
    return Sizing(fleets, lower_bound(policy, workload))


def _chosen(policy: Policy, baselines: bool) -> dict[str, list[Strategy]]:
    every = strategies(policy)
    return every if baselines else {"crossdock": every["crossdock"]}


def _merit(result: Summary) -> tuple[bool, int, float]:
    return result.meets_chat_goal, result.deadlines_met, result.within_goal or 0.0
