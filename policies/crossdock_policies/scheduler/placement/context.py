"""Keeps work away from contexts that are too small for it. An estimate never refuses it."""

import math

from crossdock_policies.claim import Claim
from crossdock_policies.fleet.pools import Group, PoolState
from crossdock_policies.fleet.reach import Context

NAME, ABOUT = "context", "fits the prompt and its answer, or else has the largest context"


def context_name(group: Group, model: str) -> int | str:
    return group.context(model) or group.pool.name


def contexts_of(groups: dict[PoolState, list[Group]], model: str) -> list[Context]:
    """Returns the context lengths, smallest first. An empty pool has the policy's `context`."""
    contexts: dict[int | str, Context] = {}
    for pool, able in groups.items():
        names = [context_name(group, model) for group in able]
        for index, name in enumerate(names or [pool.settings.context or pool.name]):
            tokens = name if isinstance(name, int) else math.inf
            contexts.setdefault(name, Context(tokens, name, [])).groups.extend(able[index:][:1])
    return sorted(contexts.values(), key=lambda context: context.tokens)


def not_outgrown(claim: Claim, contexts: list[Context]) -> list[Context]:
    if not claim.too_long_for:
        return contexts
    above = max((name for name in claim.too_long_for if isinstance(name, int)), default=0)
    return [c for c in contexts if c.tokens > above and c.name not in claim.too_long_for]


def fitting(claim: Claim, needed: float, contexts: list[Context]) -> list[Context]:
    """Returns the contexts that fit. If none does, the largest is tried and its engine decides."""
    contexts = not_outgrown(claim, contexts) or contexts
    candidates = contexts
    if claim.job is None:  # a line can wait for a larger context to come up
        candidates = [c for c in contexts if any(group.up for group in c.groups)] or contexts
    needed = min(needed, candidates[-1].tokens)
    return [context for context in contexts if context.tokens >= needed]
