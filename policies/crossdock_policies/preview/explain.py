"""Why a request would take its lane, and what the placement chain would do with it."""

from collections.abc import Sequence

import msgspec

from crossdock_policies.claim import Claim
from crossdock_policies.classify import Classifier
from crossdock_policies.facts import Facts
from crossdock_policies.fleet.fleet import EndpointStatus, Fleet
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.fleet.reach import needs_as_chat
from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.scheduler.placement import context
from crossdock_policies.scheduler.placement.chain import Chain, last_to_drop
from crossdock_policies.scheduler.placement.tiers import describe, in_order


class RuleOutcome(msgspec.Struct, frozen=True):
    """Whether one rule matches the request, and why."""

    name: str
    matched: bool
    why: str


class PoolOutcome(msgspec.Struct, frozen=True):
    """Whether one pool could take the request, and why."""

    name: str
    taken: bool
    why: str
    tier: int | None = None


class Link(msgspec.Struct, frozen=True):
    """One filter or scorer of the placement chain."""

    name: str
    about: str
    weight: float = 1.0


class Explanation(msgspec.Struct, frozen=True):
    """The output of `crossdock policy explain` for one request."""

    rule: str
    lane: Lane
    eval: bool
    needs: list[str]
    rules: list[RuleOutcome]
    pools: list[PoolOutcome]
    """The pools that are taken come first, in the order in which they are tried."""
    refusal: str | None
    """What the caller would be told, if no pool can serve the request."""
    filters: list[Link]
    scorers: list[Link]


def explain(
    policy: Policy,
    facts: Facts,
    needs: frozenset[str],
    pool_pin: str | None,
    endpoints: Sequence[EndpointStatus],
) -> Explanation:
    classifier = Classifier(policy)
    decision = classifier.classify(facts)
    outcomes = zip(policy.classify, classifier.outcomes(facts), strict=True)
    rules = [_rule_outcome(rule.name, outcome) for rule, outcome in outcomes]
    fleet = Fleet(policy)
    for status in endpoints:
        fleet.update(status)
    claim = decision.claim_for(facts, needs, pool_pin)
    claim.job = "job" if facts.job else None
    chain = Chain(policy, fleet)
    if "responses" in needs:
        claim.needs = needs_as_chat(claim, chain.reach) or claim.needs
    reach = chain.reach(claim)
    probed = {status.pool for status in endpoints if status.models is not None}
    pools = [
        _candidate(chain, claim, pool, describe(tier, claim), number, pool.name in probed)
        for number, tier in enumerate(in_order(reach), 1)
        for pool in tier.pools
    ]
    pools.sort(key=lambda pool: not pool.taken)
    for name in fleet.pools:
        if fleet.pools[name] not in reach.pools:
            why = "an eval uses only the lane's first pool that serves its model"
            if fleet.pools[name] in chain.reach_at_any_size(claim).pools:
                needed = fleet.prompt_sizes.needed(claim)
                why = f"its context is too small: the request may need {needed:,.0f} tokens"
            if verdict := last_to_drop(chain.kind_filters, claim, fleet.samples(name)):
                why = verdict[0].why_not(claim, verdict[1][0])
            pools.append(PoolOutcome(name, False, why))
    filters = [Link(check.name, check.about) for check in chain.filters]
    filters.insert(len(chain.kind_filters), Link(context.NAME, context.ABOUT))
    refusal = reach.refusal or reach.likely_refusal
    return Explanation(
        decision.rule,
        decision.lane,
        decision.eval,
        sorted(claim.needs),
        rules,
        pools,
        refusal and refusal[1],
        filters,
        [Link(scorer.name, scorer.about, scorer.weight) for scorer in chain.scorers],
    )


def _rule_outcome(name: str, outcome: bool | str | None) -> RuleOutcome:
    if outcome is None:
        return RuleOutcome(name, False, "not tried: an earlier rule decided")
    if isinstance(outcome, str):
        cause = outcome.split(": ", 1)[-1]
        return RuleOutcome(name, False, f"cannot be evaluated, so it does not match: {cause}")
    return RuleOutcome(name, outcome, "matches" if outcome else "does not match")


def _candidate(
    chain: Chain, claim: Claim, pool: PoolState, why: str, tier: int, probed: bool
) -> PoolOutcome:
    members = [each for each in chain.reach(claim).endpoints() if each.pool == pool.name]
    filters = chain.unindexed_filters if probed else chain.work_filters
    if not pool.settings.endpoints:
        return PoolOutcome(pool.name, False, f"{why}; but it has no endpoints")
    if verdict := last_to_drop(filters, claim, members):
        return PoolOutcome(pool.name, False, f"{why}; but {verdict[0].why_not(claim, members[0])}")
    if not probed:
        why += f"; its health {'is' if pool.settings.models else 'and models are'} not known"
    return PoolOutcome(pool.name, True, why, tier)
