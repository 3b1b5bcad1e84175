"""Why a request would take its lane, and why each pool would be taken or dropped."""

from collections.abc import Sequence

import msgspec

from crossdock_policies.classify import Classifier
from crossdock_policies.facts import Facts
from crossdock_policies.fleet.fleet import EndpointStatus, Fleet
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.fleet.reach import Route, Routes, fit
from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.suggest import list_names


class RuleOutcome(msgspec.Struct, frozen=True):
    name: str
    matched: bool
    why: str


class PoolOutcome(msgspec.Struct, frozen=True):
    name: str
    taken: bool
    why: str


class Explanation(msgspec.Struct, frozen=True):
    rule: str
    lane: Lane
    eval: bool
    needs: list[str]
    rules: list[RuleOutcome]
    pools: list[PoolOutcome]
    """The pools that are taken come first, in the order in which they are tried."""
    refusal: str | None
    """What the caller would be told, if no pool can serve the request."""


def explain(
    policy: Policy,
    facts: Facts,
    needs: frozenset[str],
    pool_pin: str | None,
    endpoints: Sequence[EndpointStatus],
) -> Explanation:
    classifier = Classifier(policy)
    decision = classifier.classify(facts)
    outcomes = classifier.outcomes(facts)
    rules = [
        _rule_outcome(rule.name, outcomes[index] if index < len(outcomes) else None)
        for index, rule in enumerate(policy.classify)
    ]
    fleet = Fleet(policy)
    for status in endpoints:
        fleet.update(status)
    needs |= decision.needs
    routes = Routes(policy, fleet)
    route = routes.find((decision.lane, facts.model, needs, pool_pin, decision.eval))
    in_order = sorted(route.own_pools + route.other_pools, key=lambda p: _turn(p, route))
    unprobed = {name for name in policy.pools if not _probed(name, endpoints)}
    pools = [_candidate(pool, route, pool.name in unprobed) for pool in in_order]
    pools.sort(key=lambda pool: not pool.taken)
    pools += [
        PoolOutcome(name, False, _why_dropped(pool, route, routes))
        for name, pool in fleet.pools.items()
        if pool not in in_order
    ]
    refusal = route.refusal or route.doubt
    return Explanation(
        decision.rule,
        decision.lane,
        decision.eval,
        sorted(needs),
        rules,
        pools,
        refusal and refusal[1],
    )


def _rule_outcome(name: str, outcome: bool | str | None) -> RuleOutcome:
    if outcome is None:
        return RuleOutcome(name, False, "not tried: an earlier rule decided")
    if isinstance(outcome, str):
        cause = outcome.split(": ", 1)[-1]
        return RuleOutcome(name, False, f"cannot be evaluated, so it does not match: {cause}")
    return RuleOutcome(name, outcome, "matches" if outcome else "does not match")


def _probed(pool: str, endpoints: Sequence[EndpointStatus]) -> bool:
    return any(status.pool == pool and status.models is not None for status in endpoints)


def _turn(pool: PoolState, route: Route) -> tuple[object, ...]:
    borrowed, cost = pool not in route.own_pools, pool.cost_rank(route.key[1])
    return (borrowed, cost) if route.key[0] == "interactive" else (cost, borrowed)


def _candidate(pool: PoolState, route: Route, unprobed: bool) -> PoolOutcome:
    lane, model, _, pin, is_eval = route.key
    if pin is not None:
        why = "the request is pinned to it"
    elif is_eval:
        why = "the lane's first pool for this model, where an eval stays"
    elif pool in route.own_pools:
        why = f"one of the {lane} lane's own pools"
    elif lane == "interactive":
        why = "spill: used when the lane's own pools would be too slow"
    else:
        why = "backfill: used while it has idle slots, and given back to chat"
    if pool.metered:
        why += "; it costs money, so it is used only when the pools already paid for will not do"
    if not pool.settings.endpoints:
        return PoolOutcome(pool.name, False, f"{why}; but it has no endpoints")
    if unprobed:
        unknown = "its health is" if pool.settings.models else "its health and models are"
        return PoolOutcome(pool.name, True, f"{why}; {unknown} not known")
    if not any(group.up for group in route.groups if group.pool is pool):
        why += f"; but every endpoint for {model!r} is unhealthy or draining"
        return PoolOutcome(pool.name, False, why)
    return PoolOutcome(pool.name, True, why)


def _why_dropped(pool: PoolState, route: Route, routes: Routes) -> str:
    lane, model, needs, pin, is_eval = route.key
    own, others = routes.policy.lanes.pools_of(lane)
    if pool.name not in own + others:
        return f"not a pool of the {lane} lane"
    if pin is not None and pin != pool.name:
        return f"the request is pinned to {pin!r}"
    found = fit(pool, model, needs)
    if found.verdict == "no_model":
        return f"does not serve {model!r}; its models: {list_names(routes.models([pool.name]))}"
    if found.verdict == "no_feature":
        return f"lacks the feature {list_names(found.missing)}"
    if is_eval and pool.name in others:
        return "evals never spill or backfill"
    return "an eval uses only the lane's first pool that serves its model"
