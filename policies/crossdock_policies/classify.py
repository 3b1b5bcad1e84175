"""Decides a request's lane, whether it is an eval, where it may run, and its goals."""

from collections.abc import Iterable

import msgspec

from crossdock_backends.dialects import ONCE_ONLY_TAGS
from crossdock_policies.facts import Facts
from crossdock_policies.policy.conditions import AnyOf, Condition, variables_of
from crossdock_policies.policy.schema import Lane, Policy, Rule

PATIENT_SECONDS = 15 * 60
"""A stated deadline of this length or more signals the batch lane."""


class Decision(msgspec.Struct, frozen=True):
    lane: Lane
    rule: str
    eval: bool
    needs: frozenset[str]
    pools: frozenset[str] | None = None
    ttft_p95: float | None = None
    tpot_p95: float | None = None


class _Matched(msgspec.Struct):
    """What the policy's rules say, before the other sources are asked."""

    lane: Lane | None = None
    rule: str = ""
    eval: bool = False
    needs: frozenset[str] = frozenset()
    pools: frozenset[str] | None = None
    ttft_p95: float | None = None
    tpot_p95: float | None = None


_NO_MATCH = _Matched()


def pools_of_rule(rule: Rule, policy: Policy) -> frozenset[str] | None:
    """Its `pools`. A need for what was once only a tag still means the pools that have the tag."""
    pools = None if rule.pools is None else frozenset(rule.pools)
    for tag in ONCE_ONLY_TAGS.intersection(rule.needs):
        if tagged := frozenset(name for name, p in policy.pools.items() if tag in p.features):
            pools = narrowed(pools, tagged)
    return pools


def narrowed(pools: frozenset[str] | None, to: Iterable[str] | None) -> frozenset[str] | None:
    """None stands for all pools."""
    if to is None:
        return pools
    return frozenset(to) if pools is None else pools.intersection(to)


class Classifier:
    def __init__(self, policy: Policy) -> None:
        self._rules = [(rule, Condition(rule.when)) for rule in policy.classify]
        self._pools = [pools_of_rule(rule, policy) for rule in policy.classify]
        self.bindings = (
            [
                (r.when, r.lane, p)
                for r, p in zip(policy.classify, self._pools, strict=True)
                if r.lane or p
            ]
            if any(self._pools)
            else []
        )
        """What decides where rules let work run. Empty if none narrows that."""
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
        """Those that decide where work may run, each with a rule that reads it."""

    def classify(self, facts: Facts) -> Decision:
        may_match = self._rules and self._any_rule.may_match(variables_of(facts))
        matched = self._match(facts) if may_match else _NO_MATCH
        is_eval = matched.eval or facts.eval_hint or facts.scoring or "x-irid" in facts.headers
        lane, rule = self._lane(facts, matched, is_eval)
        return Decision(
            lane, rule, is_eval, matched.needs, matched.pools, matched.ttft_p95, matched.tpot_p95
        )

    def outcomes(self, facts: Facts) -> list[bool | str | None]:
        """For each rule: whether it matches, why it cannot be evaluated, or None if not tried."""
        variables, decided = variables_of(facts), False
        outcomes: list[bool | str | None] = []
        for rule, condition in self._rules:
            # No order of rules may let work out of its pools.
            tried = not decided or (
                not rule.lane and (rule.pools or rule.ttft_p95 or rule.tpot_p95)
            )
            outcomes.append(condition.evaluate(variables) if tried else None)
            decided |= outcomes[-1] is True and rule.lane is not None
        return outcomes

    def _match(self, facts: Facts) -> _Matched:
        matched = _Matched()
        rules = zip(self._rules, self._pools, self.outcomes(facts), strict=True)
        for (rule, _), pools, outcome in rules:
            if outcome is not True:
                continue
            matched.pools = narrowed(matched.pools, pools)
            matched.ttft_p95 = matched.ttft_p95 or rule.ttft_p95
            matched.tpot_p95 = matched.tpot_p95 or rule.tpot_p95
            if matched.lane is None:
                matched.lane, matched.rule = rule.lane, rule.name
                matched.eval |= rule.eval
                matched.needs = matched.needs.union(rule.needs)
        return matched

    def _lane(self, facts: Facts, matched: _Matched, is_eval: bool) -> tuple[Lane, str]:
        if facts.job:
            return "batch", "job"
        if matched.lane is not None:
            return matched.lane, matched.rule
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
        if (facts.deadline_seconds or 0) >= PATIENT_SECONDS and self._signals.deadline:
            return "batch", "signal:deadline"
        return "interactive", "default"
