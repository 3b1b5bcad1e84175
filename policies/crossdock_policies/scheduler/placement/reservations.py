"""Slots that are free on an endpoint, but kept for other work."""

import math

from crossdock_policies import tuning
from crossdock_policies.claim import Claim
from crossdock_policies.fleet.endpoints import EndpointState
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.pools import PoolState


def reserved(endpoint: EndpointState, claim: Claim, fleet: Fleet) -> int:
    """How many of the endpoint's slots the claim must leave to others.

    Batch work must also stay within its pool's allowance, `PoolState.admits_batch`.
    """
    everything, other = endpoint.limit + 1, endpoint.gathering_for
    if other and other is not claim and (other.lane, claim.lane) != ("batch", "interactive"):
        return everything
    if claim.lane == "interactive":
        pool = endpoint.group.pool
        return (
            everything if len(pool.recent_callers) > 1 and _is_flooding(claim, pool, fleet) else 0
        )
    if claim.job and (returning := fleet.runs.returning_to(endpoint)):
        return min(returning, max(1, int(endpoint.limit * tuning.GUEST_SHARE)))
    return 0


def _is_flooding(claim: Claim, pool: PoolState, fleet: Fleet) -> bool:
    """Whether the tenant is over its share, and the free slots are other tenants' headroom."""
    slots, calls, own = pool.slots, pool.load.interactive, pool.calls_of[claim.tenant]
    headroom = tuning.TENANT_HEADROOM_DEVIATIONS * math.sqrt(calls - own + 1)
    policy = fleet.policy
    if len(policy.tenants) < 2 or slots - calls > min(headroom, slots * tuning.MINORITY_SHARE):
        return False
    total = sum(map(policy.weight_of, {*pool.recent_callers, claim.tenant}))
    return own >= slots * policy.weight_of(claim.tenant) / total
