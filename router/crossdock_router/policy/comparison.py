"""Whether the policy before a guarded edit would have failed a request too."""

from typing import NamedTuple, cast

from crossdock_policies.classify import Classifier, narrowed
from crossdock_policies.facts import Facts
from crossdock_policies.policy.load import load_stored_policy
from crossdock_policies.policy.schema import Lane, Policy, Pool
from crossdock_router.policy.live import CompiledPolicy
from crossdock_router.telemetry.completion import Attempt, Completion

# A pool's other settings decide what its engines are sent, and how long they may take.
_SIZE_AND_PRICE = {
    "endpoints",
    "max_concurrency",
    "chip",
    "profile",
    "start_time",
    "usd_per_endpoint_hour",
    "usd_per_million_tokens",
}


class _Route(NamedTuple):
    """How one policy treats a request."""

    model: str
    lane: Lane
    needs: frozenset[str]
    own_pools: dict[str, Pool]
    all_pools: dict[str, Pool]
    queue: tuple[float, ...]
    """The settings that let it wait for a slot. More of each is better for the request."""


class Comparison:
    """Routes failed requests under the previous policy and under the live one."""

    def __init__(self, previous_text: str, live: CompiledPolicy) -> None:
        self.version = live.version
        previous = load_stored_policy(previous_text, "the previous version")
        self._previous = previous, Classifier(previous)
        self._live = live.policy, live.classifier

    def would_have_failed(self, row: Completion) -> bool:
        old, new = _route(row, *self._previous), _route(row, *self._live)
        if not old.all_pools:
            return True  # it would have been refused
        is_sent_alike = (old.model, old.lane, old.needs) == (new.model, new.lane, new.needs)
        has_same_plugins = self._previous[0].plugins == self._live[0].plugins
        if not (is_sent_alike and has_same_plugins):
            return False
        failures = [each for each in row.attempts if each.failed and each.via != "canary"]
        if failures and not any(_was_used_alike(each, old, new) for each in failures):
            return False
        return row.outcome == "engine_failed" or _takes_nothing_away(old, new)


def _route(row: Completion, policy: Policy, classifier: Classifier) -> _Route:
    named = row.named_model or row.model
    facts = Facts(
        model=policy.aliases.get(named, named),
        path=row.path,
        tenant=row.tenant,
        labels=row.labels,
        headers=row.headers,
        stream=row.stream,
        service_tier=row.service_tier,
        prompt_tokens=row.estimated_prompt_tokens,
        max_tokens=row.max_tokens,
        deadline_seconds=row.deadline_seconds,
        lane_hint=cast(Lane | None, row.lane_hint),
        eval_hint=row.eval_hint,
        scoring=row.scoring,
        job=row.job is not None,
    )
    decision, tenant = classifier.classify(facts), policy.tenants.get(row.tenant)
    allowed = narrowed(decision.pools, tenant.pools if tenant else None)
    allowed = narrowed(allowed, [row.pool_pin] if row.pool_pin else None)
    own, others = (
        {name: policy.pools[name] for name in names if allowed is None or name in allowed}
        for names in policy.lanes.pools_of(decision.lane)
    )
    lane = policy.lanes.batch if decision.lane == "batch" else policy.lanes.interactive
    queue = lane.max_queue, lane.max_wait, tenant.weight if tenant else 1.0
    return _Route(facts.model, decision.lane, decision.needs, own or others, own | others, queue)


def _was_used_alike(attempt: Attempt, old: _Route, new: _Route) -> bool:
    """Whether the previous policy would have sent the same request to the attempt's endpoint."""
    before = (old.own_pools if attempt.pool in new.own_pools else old.all_pools).get(attempt.pool)
    after = new.all_pools.get(attempt.pool)
    return bool(
        before
        and after
        and _same_settings(before, after)
        and (attempt.endpoint in before.endpoints or set(after.endpoints) <= set(before.endpoints))
    )


def _takes_nothing_away(old: _Route, new: _Route) -> bool:
    if any(after < before for before, after in zip(old.queue, new.queue, strict=True)):
        return False
    return all(
        (after := new.all_pools.get(name))
        and _same_settings(before, after)
        and set(before.endpoints) <= set(after.endpoints)
        and before.max_concurrency <= after.max_concurrency
        for name, before in old.all_pools.items()
    )


def _same_settings(before: Pool, after: Pool) -> bool:
    return before.model_dump(exclude=_SIZE_AND_PRICE) == after.model_dump(exclude=_SIZE_AND_PRICE)
