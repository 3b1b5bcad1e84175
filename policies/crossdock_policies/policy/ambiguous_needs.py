"""Finds rules whose `needs` could mean either an engine feature or the pools that list it.

In storage format 1 these names were tags, so such a rule kept work on the pools that listed them.
Reading the rule as a feature would let that work onto other pools, so the loader refuses it.
"""

from collections.abc import Iterator

from crossdock_policies.policy.findings import Finding
from crossdock_policies.policy.schema import Policy, Rule

_FORMER_TAGS = frozenset(
    {"tools", "json_schema", "rerank", "tokenize", "resume", "seed", "logit_bias", "min_p"}
    | {"min_tokens", "presence_penalty", "frequency_penalty", "repetition_penalty"}
)


def ambiguous_needs(rule: Rule, policy: Policy) -> dict[str, list[str]]:
    """Returns each ambiguous need of the rule, with the pools whose `features` list it."""
    found = {}
    for need in sorted(_FORMER_TAGS.intersection(rule.needs)):
        listing = [name for name, pool in policy.pools.items() if need in pool.features]
        if listing and not set(rule.pools or policy.pools) <= set(listing):
            found[need] = listing
    return found


def ambiguous_needs_errors(policy: Policy) -> Iterator[Finding]:
    for index, rule in enumerate(policy.classify):
        for need, pools in ambiguous_needs(rule, policy).items():
            yield Finding(
                ("classify", index, "needs"),
                f"{need!r} is an engine feature, so needing it does not keep work on the pools "
                f"that list it; to do that, give the rule `pools: [{', '.join(pools)}]`; to allow "
                f"other pools, add {need!r} to their `features` too",
            )
