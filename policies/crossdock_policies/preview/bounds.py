"""How an edit changes where bound work may run, whether or not any has come lately."""

from collections.abc import Iterator
from typing import get_args

from crossdock_backends.dialects import ENGINE_FEATURES
from crossdock_policies.classify import narrowed
from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.suggest import list_names

Bound = frozenset[str] | None


def describe_moves(old: Policy, new: Policy) -> Iterator[str]:
    """Describes how an edit changes the pools of work that a tenant or a rule restricts."""
    before, after = _bounds(old), _bounds(new)
    for subject in before | after:
        yield from _moves(subject, old, before.get(subject), new, after.get(subject))


def _moves(subject: str, old: Policy, was_bound: Bound, new: Policy, bound: Bound) -> Iterator[str]:
    for lane in get_args(Lane):
        was, now = _pools(old, lane, was_bound), _pools(new, lane, bound)
        changes = [
            f"{word} {list_names(pools)}"
            for word, pools in (("gains", now - was), ("loses", was - now))
            if pools
        ]
        if changes:
            places = f"may run on {list_names(now)}" if now else "can run nowhere"
            yield f"In the {lane} lane, {subject} {' and '.join(changes)}: it {places}."


def _bounds(policy: Policy) -> dict[str, frozenset[str]]:
    tenants = policy.tenants.items()
    bounds = {f"the work of tenant {name}": frozenset(t.pools) for name, t in tenants if t.pools}
    for rule in policy.classify:
        subject = f"work that matches `{rule.when}`"
        pools = narrowed(bounds.get(subject), rule.pools)
        for tag in set(rule.needs) - ENGINE_FEATURES:
            pools = narrowed(pools, (n for n, p in policy.pools.items() if tag in p.features))
        if pools is not None:
            bounds[subject] = pools
    return bounds


def _pools(policy: Policy, lane: Lane, bound: Bound) -> frozenset[str]:
    canary = policy.lanes.canary_of(lane)
    pools = frozenset(policy.lanes.used_pools(lane) + ([canary.pool] if canary else []))
    return pools if bound is None else pools & bound
