"""Works out how much of a pool other tenants' jobs will take while a job runs there."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.fleet.reach import ReachOf
from crossdock_policies.policy.schema import Policy


class Share(NamedTuple):
    """The part of a pool that a job's tenant gets while other tenants' jobs run there too."""

    pool: PoolState | None
    """The first pool that the job would use. Tenants are assumed to compete only there."""
    fraction: float
    """The fraction of that pool that the job gets while its lines run."""
    lines_due: float
    """What the pool must do between the deadline before and this one: these lines and what other
    tenants are owed beside them, less what was owed to this tenant beside earlier jobs."""


def fair_shares(
    jobs: Sequence[JobState], reach_of: ReachOf, policy: Policy, idle: set[str]
) -> Mapping[tuple[JobState, int], Share]:
    """Returns the share of each job and part.

    `jobs` must be in deadline order. Tenants in `idle` are at a limit, and take no share.
    """
    shares, sized = {}, []
    loads: dict[PoolState, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for job in jobs:
        for index, part in enumerate(() if job.demand.paused else job.demand.parts):
            reach = reach_of(job.demand.kind_of(part))
            pool = min(reach.own_pools, key=lambda pool: pool.metered, default=None)
            shares[job, index] = Share(pool, 1.0, part.lines_left)
            if pool and part.lines_left > 0 and job.demand.tenant not in idle:
                each = max(job.line_seconds(index, pool)[0], 1e-6)
                loads[pool][job.demand.tenant] += each * part.lines_left
                sized.append((job, index, pool, each, each * part.lines_left))
    urgent = {job.demand.tenant for job in jobs if job.urgent}
    weights = {t: policy.weight_of(t, t in urgent) for load in loads.values() for t in load}
    own: dict[tuple[PoolState, str], float] = defaultdict(float)
    counted: dict[tuple[PoolState, str], float] = defaultdict(float)
    for job, index, pool, each, seconds in sized:
        if len(loads[pool]) == 1:
            continue
        # A job that needs its urgent weight will get it.
        tenant, weight = job.demand.tenant, policy.weight_of(job.demand.tenant, True)
        before, own[pool, tenant] = own[pool, tenant], own[pool, tenant] + seconds
        beside = due = 0.0
        for name, load in loads[pool].items():
            ratio = 1.0 if name == tenant else weights[name] / weight
            served = min(load, (before + seconds) * ratio)
            beside += served - min(load, before * ratio)
            due += max(0.0, served - counted[pool, name])
            counted[pool, name] = max(served, counted[pool, name])
        shares[job, index] = Share(pool, seconds / max(beside, seconds), due / each)
    return shares
