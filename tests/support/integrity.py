"""Checks that the scheduler's indexes and running totals agree with its claims."""

import math
from collections import Counter, defaultdict

from crossdock_policies.fleet.endpoints import Load


def check_integrity(scheduler):
    _check_fleet(scheduler._fleet)
    _check_runs(scheduler._runs)
    for queue in scheduler._queues.values():
        for flow in queue.flows.values():
            assert flow.claims and all(c.flow is flow and not c.slot for c in flow.claims)


def _check_fleet(fleet):
    pool_loads = defaultdict(Load, {pool: Load() for pool in fleet.pools.values()})
    calls = defaultdict(Counter)
    for endpoint in fleet.endpoints.values():
        load, pool = Load(), endpoint.group.pool
        for slot in endpoint.slots:
            assert slot.claim.slot is slot and slot.claim.flow is None
            load.count(slot, 1, pool_loads[pool])
            calls[pool][slot.claim.tenant] += slot.size * (slot.claim.lane == "interactive")
        assert load == endpoint.load
    for pool, load in pool_loads.items():
        assert load == pool.load and +calls[pool] == +Counter(pool.calls_of)
        assert pool.up == sum(group.up for group in pool.groups.values())
        assert pool.slots == sum(group.slots for group in pool.groups.values())
        for group in pool.groups.values():
            up = [endpoint for endpoint in group.members.values() if endpoint.up]
            assert (group.up, group.slots) == (len(up), sum(e.limit for e in up))
            assert group.with_free_slots.free == sum(max(0, e.limit - e.running) for e in up)


def _check_runs(runs):
    every = [run for known in runs._by_tenant.values() for run in known.values()]
    for endpoint, cache in runs._caches.items():
        here = [run for run in every if run.endpoint is endpoint]
        assert cache.runs.keys() == {run for run in here if not run.of_lines}
        total = cache.run_tokens + cache.prefix_tokens
        assert math.isclose(total, sum(run.tokens for run in here), abs_tol=1e-3)
