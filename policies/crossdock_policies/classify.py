"""Decides a request's lane, whether it is an eval, where it may run, and its goals."""

from collections.abc import Iterable

import msgspec

from crossdock_policies.claim import Claim
from crossdock_policies.facts import Facts
from crossdock_policies.policy.conditions import AnyOf, Condition, variables_of
from crossdock_policies.policy.schema import Lane, Policy, Rule

BATCH_DEADLINE_SECONDS = 15 * 60
"""A stated deadline of this length or more signals the batch lane."""


class Decision(msgspec.Struct, frozen=True):
    """The result of classifying a request: its lane, the deciding rule, and its constraints."""

    lane: Lane
    rule: str
    eval: bool
    needs: frozenset[str] = frozenset()
    pools: frozenset[str] | None = None
    ttft_p95: float | None = None
    tpot_p95: float | None = None

    def claim_for(self, facts: Facts, needs: frozenset[str], pool_pin: str | None) -> Claim:
        """A claim for a request of which only these facts are known, as in a replay."""
        return Claim(
            lane=self.lane,
            model=facts.model,
            tenant=facts.tenant,
            needs=needs | self.needs,
            pool=pool_pin,
            allowed=self.pools,
            eval=self.eval,
            ttft_p95=self.ttft_p95,
            tpot_p95=self.tpot_p95,
            stream=facts.stream,
            prompt_tokens=facts.prompt_tokens,
            max_tokens=facts.max_tokens,
            max_wait=facts.deadline_seconds,
        )


def narrowed(pools: frozenset[str] | None, to: Iterable[str] | None) -> frozenset[str] | None:
    """Returns the intersection of two sets of pools. None stands for all pools."""
    if to is None:
        return pools
    return frozenset(to) if pools is None else pools.intersection(to)


class Classifier:
    """A policy's `classify` rules and signals, compiled once."""

    def __init__(self, policy: Policy) -> None:
        self._rules = [(rule, Condition(rule.when)) for rule in policy.classify]
        self.bindings = [(rule.when, rule.pools) for rule in policy.classify if rule.pools]
        """The parts of the rules that decide where work may run."""
        self._signals = policy.signals
        self._batch_tenants = {name for name, t in policy.tenants.items() if t.lane == "batch"}
        self._any_rule = AnyOf(rule.when for rule in policy.classify)
        self.header_names = frozenset(n for _, when in self._rules for n in when.header_names)
        """The headers that rules name."""
        self.reads_any_header = any(when.reads_any_header for _, when in self._rules)
        self.binding_headers = {
            name: rule.name
            for rule, condition in self._rules
            if rule.pools
            for name in condition.header_names
        }
        """The headers that decide where work may run, each with a rule that reads it."""

    def classify(self, facts: Facts) -> Decision:
        is_eval = facts.eval_hint or facts.scoring or "x-irid" in facts.headers
        if self._rules and self._any_rule.may_match(variables_of(facts)):
            return self._by_rules(facts, is_eval)
        lane, reason = self._lane(facts, None, is_eval)
        return Decision(lane, reason, is_eval)

    def outcomes(self, facts: Facts) -> list[bool | str | None]:
        """For each rule: whether it matches, why it cannot be evaluated, or None if not tried."""
        variables, decided = variables_of(facts), False
        outcomes: list[bool | str | None] = []
        for rule, condition in self._rules:
            # No order of rules may let work out of its pools, or onto a pool that lacks a need.
            has_goals = not rule.lane and (rule.ttft_p95 or rule.tpot_p95)
            tried = not decided or rule.pools or rule.needs or has_goals
            outcomes.append(condition.evaluate(variables) if tried else None)
            decided |= outcomes[-1] is True and rule.lane is not None
        return outcomes

    def _by_rules(self, facts: Facts, is_eval: bool) -> Decision:
        decider = pools = ttft_p95 = tpot_p95 = None
        needs = frozenset[str]()
        for (rule, _), outcome in zip(self._rules, self.outcomes(facts), strict=True):
            if outcome is not True:
                continue
            pools, needs = narrowed(pools, rule.pools), needs.union(rule.needs)
            if decider is None or rule.lane is None:
                ttft_p95, tpot_p95 = ttft_p95 or rule.ttft_p95, tpot_p95 or rule.tpot_p95
            if decider is None:
                decider, is_eval = rule if rule.lane else None, is_eval or rule.eval
        lane, reason = self._lane(facts, decider, is_eval)
        return Decision(lane, reason, is_eval, needs, pools, ttft_p95, tpot_p95)

    def _lane(self, facts: Facts, decider: Rule | None, is_eval: bool) -> tuple[Lane, str]:
        if facts.job:
            return "batch", "job"
        if decider and decider.lane:
            return decider.lane, decider.name
        if facts.tenant in self._batch_tenants:
            return "batch", "tenant"
        if facts.lane_hint is not None:
            return facts.lane_hint, "hint"
        if is_eval and self._signals.eval:
            return "batch", "signal:eval"
        if facts.service_tier == "flex" and self._signals.flex:
            return "batch", "signal:flex"
        if facts.background and self._signals.background:
            return "batch", "signal:background"
        if (facts.deadline_seconds or 0) >= BATCH_DEADLINE_SECONDS and self._signals.deadline:
            return "batch", "signal:deadline"
        return "interactive", "default"
