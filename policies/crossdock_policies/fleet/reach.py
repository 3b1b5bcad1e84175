"""The pools that can serve a kind of work, whatever their health and load."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import msgspec

from crossdock_policies.claim import Claim, Reason
from crossdock_policies.fleet.endpoints import EndpointState
from crossdock_policies.fleet.pools import Group, PoolState


class Tier(NamedTuple):
    """Pools that are tried together."""

    pools: list[PoolState]
    groups: list[Group]
    own: bool
    """These are the lane's own pools, and not its spill or backfill pools."""
    metered: bool


class Context(NamedTuple):
    """One context length, and the endpoints that have it."""

    tokens: float
    """Infinite if neither the engine nor the policy gives a length."""
    name: int | str
    """The length, or the pool's name if the length is unknown."""
    groups: list[Group]


class Reach(msgspec.Struct, eq=False):
    """The pools and endpoint groups that are eligible for one kind of work."""

    kind: Claim
    """A claim with only the fields that decide eligibility, such as the lane and the model."""
    pools: list[PoolState] = []
    own_pools: list[PoolState] = []
    groups: list[Group] = []
    tiers: list[Tier] = []
    """Reserved tiers are in order. `in_order` sorts metered tiers by their current cost."""
    has_metered: bool = False
    refusal: tuple[Reason, str] | None = None
    """Set when it is certain that no pool can serve the work."""
    likely_refusal: tuple[Reason, str] | None = None
    """Set when only a spill or backfill pool that has never answered might serve it."""
    key: Hashable = None
    """Equal for the same kind and size of work, also after the fleet has changed."""
    contexts: list[Context] = []
    """The context lengths, smallest first. `by_size` narrows the reach to those that fit."""
    by_size: dict[Hashable, "Reach"] = {}

    def endpoints(self) -> list[EndpointState]:
        return [endpoint for group in self.groups for endpoint in group.members.values()]

    @property
    def missing_revision(self) -> str | None:
        """Says so if the work waits for an endpoint with its revision."""
        if self.kind.revision is None or self.groups:
            return None
        return f"no endpoint has revision {self.kind.revision!r} of {self.kind.model!r}"


ReachOf = Callable[[Claim], Reach]


def needs_as_chat(claim: Claim, reach_of: ReachOf) -> frozenset[str] | None:
    """What Responses work needs as chat, if a pool that should serve it lacks that route."""
    needs = claim.needs - {"responses"} | {"chat"}
    reach = reach_of(msgspec.structs.replace(claim, needs=needs))
    own = [group for group in reach.groups if group.pool in reach.own_pools]
    groups = own if any(group.up for group in own) else reach.groups
    return needs if any("responses" not in group.features for group in groups) else None
