"""Which pools to try first."""

import math
from collections.abc import Mapping

from crossdock_policies.claim import Claim
from crossdock_policies.fleet.pools import Group, PoolState
from crossdock_policies.fleet.reach import Reach, Tier


def build_tiers(
    kind: Claim, groups: Mapping[PoolState, list[Group]], own: list[PoolState]
) -> list[Tier]:
    """Pools that are paid for share their load. Spill and metered pools are tried one by one."""
    tiers: dict[object, Tier] = {}
    for pool in groups:
        is_own = pool in own
        alone = pool.metered or (kind.lane == "interactive" and not is_own)
        tier = tiers.setdefault(pool if alone else is_own, Tier([], [], is_own, pool.metered))
        tier.pools.append(pool)
        tier.groups.extend(groups[pool])
    return list(tiers.values())


def in_order(reach: Reach) -> list[Tier]:
    """A call tries its own pools before it spills. Batch work tries whatever is cheapest."""
    if not reach.has_metered:
        return reach.tiers
    by_cost = sorted(reach.tiers, key=lambda tier: tier.pools[0].cost_rank(reach.kind.model))
    return by_cost if reach.kind.lane == "batch" else sorted(by_cost, key=lambda t: not t.own)


def fastest_first(tiers: list[Tier], model: str) -> list[Tier]:
    """One pool at a time, by its measured time for a token."""
    alone = [
        tier._replace(pools=[pool], groups=[group for group in tier.groups if group.pool is pool])
        for tier in tiers
        for pool in tier.pools
    ]
    return sorted(alone, key=lambda tier: tier.pools[0].speed(model).line_pace.value or math.inf)


def describe(tier: Tier, kind: Claim) -> str:
    if kind.pool is not None:
        why = "the request is pinned to it"
    elif kind.eval:
        why = "the lane's first pool for this model, where an eval stays"
    elif tier.own:
        why = f"one of the {kind.lane} lane's own pools"
    elif kind.lane == "interactive":
        why = "spill: used when the lane's own pools would be too slow"
    else:
        why = "backfill: used while it has idle slots, and given back to chat"
    if tier.metered:
        why += "; it costs money, so it is used only when the pools already paid for will not do"
    return why
