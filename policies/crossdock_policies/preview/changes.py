"""The difference between two policies, in plain words."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from crossdock_policies.policy.durations import format_duration
from crossdock_policies.policy.schema import Policy, Pool, Rule, Tenant
from crossdock_policies.preview.bounds import describe_moves

_DURATIONS = (
    "timeout",
    "ttft_p95",
    "tpot_p95",
    "max_wait",
    "deadline",
    "start_time",
    "keep",
    "guard",
)
_SETS = ("endpoints", "models", "features", "needs", "forward_headers")
_SECTIONS = {"signals": "Signals", "affinity": "Prefix affinity", "responses": "Stored responses"}
_DESCRIBED_APART = ("pools", "lanes", "classify", "aliases", "tenants")
_KEYS = ("key_env", "key_file", "key_sha256", "keys")


def describe_changes(old: Policy, new: Policy) -> list[str]:
    """One sentence for each change; none if the policies mean the same."""
    return [
        *_pools(old.pools, new.pools),
        *_fields("The interactive lane", old.lanes.interactive, new.lanes.interactive),
        *_fields("The batch lane", old.lanes.batch, new.lanes.batch),
        *_rules(old.classify, new.classify),
        *_aliases(old.aliases, new.aliases),
        *_tenants(old.tenants, new.tenants),
        *_policy_keys(old, new),
        *describe_moves(old, new),
    ]


def _policy_keys(old: Policy, new: Policy) -> Iterator[str]:
    """Covers every other key, so that one which is added to the schema cannot be overlooked."""
    for key, value in new:
        if key in _SECTIONS:
            yield from _fields(_SECTIONS[key], getattr(old, key), value)
        elif key not in _DESCRIBED_APART:
            yield from _value("The policy", key, getattr(old, key), value)


def _pools(old: Mapping[str, Pool], new: Mapping[str, Pool]) -> Iterator[str]:
    for name, pool in new.items():
        if name in old:
            yield from _fields(f"Pool {name}", old[name], pool)
        else:
            count = len(pool.endpoints)
            noun = "endpoint" if count == 1 else "endpoints"
            yield f"Pool {name} is new, with {count} {pool.accelerator} {noun}."
    for name in old:
        if name not in new:
            yield f"Pool {name} is removed. Work that is running there will finish."


def _rules(old: list[Rule], new: list[Rule]) -> Iterator[str]:
    before, after = {rule.name: rule for rule in old}, {rule.name: rule for rule in new}
    for name, rule in after.items():
        if name in before:
            yield from _fields(f"Rule {name}", before[name], rule)
            continue
        effects = [f"goes to the {rule.lane} lane"] if rule.lane else []
        effects += ["is an eval"] if rule.eval else []
        effects += [f"needs {', '.join(rule.needs)}"] if rule.needs else []
        effects += [f"runs only on {', '.join(rule.pools)}"] if rule.pools else []
        for goal in ("ttft_p95", "tpot_p95"):
            effects += [f"has a {goal} of {_shown(goal, t)}"] if (t := getattr(rule, goal)) else []
        yield f"Rule {name} is new: a request that matches `{rule.when}` {' and '.join(effects)}."
    yield from (f"Rule {name} is removed." for name in before if name not in after)
    if [name for name in before if name in after] != [name for name in after if name in before]:
        yield f"Rules are now tried in this order: {', '.join(after)}."


def _aliases(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for alias, model in new.items():
        if alias not in old:
            yield f"Alias {alias} is new, and means {model}."
        elif old[alias] != model:
            yield f"Alias {alias} now means {model}, not {old[alias]}."
    yield from (f"Alias {alias} is removed." for alias in old if alias not in new)


def _tenants(old: Mapping[str, Tenant], new: Mapping[str, Tenant]) -> Iterator[str]:
    if new and not old:
        yield "Every call will need an API key."
    if old and not new:
        yield "No call will need an API key any more."
    for name, tenant in new.items():
        if name not in old:
            role = ", and is an admin" * tenant.admin + ", and only monitors" * tenant.monitor
            yield f"Tenant {name} is new{role}."
            continue
        before, after = set(old[name].all_keys), set(tenant.all_keys)
        if before - after and after - before:
            yield f"Tenant {name} has another key."
        elif before != after:
            yield f"Tenant {name} {'loses' if before - after else 'gains'} a key."
        yield from _fields(f"Tenant {name}", old[name], tenant, skip=_KEYS)
    for name in old:
        if name not in new:
            yield f"Tenant {name} is removed{'; its key stops working' * bool(new)}."


def _fields(
    subject: str, old: BaseModel, new: BaseModel, skip: tuple[str, ...] = ()
) -> Iterator[str]:
    for key in type(old).model_fields:
        if key not in skip:
            yield from _value(subject, key, getattr(old, key), getattr(new, key))


def _value(subject: str, key: str, old: Any, new: Any) -> Iterator[str]:
    if key == "models":
        old, new = map(_model_names, (old, new))
    if key in _SETS and old is not None and new is not None:
        if added := [item for item in new if item not in old]:
            yield f"{subject}: {key} gains {', '.join(added)}."
        if removed := [item for item in old if item not in new]:
            yield f"{subject}: {key} loses {', '.join(removed)}."
    elif old != new:
        yield f"{subject}: {key} changes from {_shown(key, old)} to {_shown(key, new)}."


def _model_names(models: Mapping[str, str] | list[str] | None) -> list[str] | None:
    if not isinstance(models, Mapping):
        return models
    return [ours if ours == theirs else f"{ours} as {theirs}" for ours, theirs in models.items()]


def _shown(key: str, value: Any) -> str:
    if value is None or value in ([], {}):
        return "none"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return ", ".join(_shown(key, item) for item in value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_shown('', item)}" for name, item in value.items()) + "}"
    if isinstance(value, BaseModel):
        return "{" + ", ".join(f"{name}: {_shown(name, item)}" for name, item in value) + "}"
    if key == "share":
        return f"{value * 100:g}%"
    if isinstance(value, float):
        return format_duration(value) if key in _DURATIONS else f"{value:g}"
    return f"`{value}`" if key == "when" else str(value)
