"""Replays a day on one fleet, and says what it was billed and how it was used."""

from dataclasses import dataclass, replace

from crossdock_policies.policy.schema import Policy
from crossdock_policies.sim.autoscaler import Autoscaled
from crossdock_policies.sim.baselines import Strategy
from crossdock_policies.sim.day.load import DAY_SECONDS
from crossdock_policies.sim.replay import Replay, imagined_endpoints
from crossdock_policies.sim.results import Record, Sample, Summary
from crossdock_policies.sim.sizing import Counts
from crossdock_policies.sim.workload import Workload
from crossdock_policies.tuning import ASSUMED_START_SECONDS

_TICK_SECONDS = 0.5
"""The scheduler's tick. The router's is five times as fast, which long lines do not notice."""


@dataclass(frozen=True, slots=True)
class DayFleet:
    """A fleet that met the day's goals, with its bill and its use over the day."""

    endpoints: Counts
    """For an on-demand pool, the max replicas of its autoscaler."""
    billed: dict[str, float]
    """The endpoints that are paid for, as a mean over the day."""
    strategy: Strategy
    """Its `policy` has the lanes and slots that were replayed, and its `setting` names them."""
    result: Summary
    samples: list[Sample]
    usd_per_hour: float = 0.0


def replay_day(
    strategy: Strategy, counts: Counts, workload: Workload, *, stop_on_failure: bool = False
) -> Record:
    """Replays a day. On-demand pools follow `/scale`, with delays scaled to the day's length."""
    part, policy = workload.seconds / DAY_SECONDS, strategy.policy
    autoscaled = {
        name: Autoscaled(
            (pool.start_time or ASSUMED_START_SECONDS) * part,
            min_endpoints=int(name in policy.lanes.interactive.pools),
            max_endpoints=counts[name],
            poll_seconds=max(1.0, 15 * part),
        )
        for name, pool in policy.pools.items()
        if pool.billing == "on_demand" and counts[name]
    }
    policy = policy.with_pools({n: {"start_time": a.start_seconds} for n, a in autoscaled.items()})
    strategy = replace(strategy, policy=policy)
    replay = strategy.replay(workload, counts, autoscaled=autoscaled, tick_seconds=_TICK_SECONDS)
    return replay.run(stop_on_failure=stop_on_failure)


def keeps_up(policy: Policy, counts: Counts, peak: Workload) -> bool:
    """Whether the fleet carries chat's peak rate.

    Slow calls are allowed there, but not a queue that grows until calls are refused.
    """
    endpoints = imagined_endpoints(policy, counts)
    result = Replay(policy, peak, endpoints, tick_seconds=_TICK_SECONDS).run().summary(policy)
    return not result.refused and (result.within_goal is None or result.within_goal >= 0.5)


def fleet_of(strategy: Strategy, counts: Counts, record: Record, workload: Workload) -> DayFleet:
    seconds, billed = workload.seconds, dict.fromkeys(strategy.policy.pools, 0.0)
    for endpoint in record.endpoints:
        billed[endpoint.pool] += endpoint.billed_seconds(False, seconds) / seconds
    samples = [sample for sample in record.samples if sample.at <= seconds]
    return DayFleet(counts, billed, strategy, record.summary(strategy.policy), samples)
