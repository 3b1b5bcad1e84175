"""Decides a request's lane, whether it is an eval, and the features that it needs."""

from collections.abc import Hashable

import msgspec

from crossdock_policies.facts import Facts
from crossdock_policies.policy.conditions import Condition, variables_of
from crossdock_policies.policy.reads import Read, fingerprinter, parts
from crossdock_policies.policy.schema import Lane, Policy

PATIENT_SECONDS = 15 * 60
"""A stated deadline of this length or more signals the batch lane."""

_MOST_REMEMBERED = 4096
_LONGEST_REMEMBERED = 2048


class Decision(msgspec.Struct, frozen=True):
    lane: Lane
    rule: str
    eval: bool
    needs: frozenset[str]


class _Matched(msgspec.Struct):
    """What the policy's rules say, before the other sources are asked."""

    lane: Lane | None = None
    rule: str = ""
    eval: bool = False
    needs: frozenset[str] = frozenset()


class Classifier:
    def __init__(self, policy: Policy) -> None:
        self._rules = [(rule, Condition(rule.when)) for rule in policy.classify]
        self._signals = policy.signals
        self._batch_tenants = {name for name, t in policy.tenants.items() if t.lane == "batch"}
        reads = {read for _, condition in self._rules for read in condition.reads}
        self._fingerprint = fingerprinter(reads)
        self._remembered: dict[Hashable, _Matched] = {}
        self.header_names = frozenset(parts(reads, "headers"))
        """The headers that rules name."""
        self.reads_all_headers = Read("headers") in reads
        """Whether a rule also looks at headers that it does not name, as `headers.exists` does."""

    def classify(self, facts: Facts) -> Decision:
        fingerprint = self._fingerprint(facts)
        matched = self._remembered.get(fingerprint)
        if matched is None:
            matched = self._match(facts)
            if len(self._remembered) >= _MOST_REMEMBERED:
                self._remembered.clear()
            if len(repr(fingerprint)) <= _LONGEST_REMEMBERED:
                self._remembered[fingerprint] = matched
        is_eval = matched.eval or facts.eval_hint or facts.scoring or "x-irid" in facts.headers
        lane, rule = self._lane(facts, matched, is_eval)
        return Decision(lane, rule, is_eval, matched.needs)

    def outcomes(self, facts: Facts) -> list[bool | str]:
        """For each rule that is tried: whether it matches, or why it cannot be evaluated."""
        variables = variables_of(facts)
        outcomes = []
        for rule, condition in self._rules:
            outcomes.append(condition.evaluate(variables))
            if outcomes[-1] is True and rule.lane is not None:
                break
        return outcomes

    def _match(self, facts: Facts) -> _Matched:
        matched = _Matched()
        for (rule, _), outcome in zip(self._rules, self.outcomes(facts), strict=False):
            if outcome is True:
                needs = matched.needs.union(rule.needs)
                matched = _Matched(rule.lane, rule.name, matched.eval or rule.eval, needs)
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
