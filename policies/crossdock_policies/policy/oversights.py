"""What a policy allows, but its author probably did not mean."""

from collections.abc import Iterator

from crossdock_backends.dialects import ENGINE_FEATURES, can_separate_caches
from crossdock_policies.policy.conditions import SECRET_HEADER, Condition
from crossdock_policies.policy.findings import Finding
from crossdock_policies.policy.schema import Policy, Rule
from crossdock_policies.suggest import suggest


def oversights(policy: Policy) -> Iterator[Finding]:
    yield from _of_pools(policy)
    yield from _of_spot(policy)
    yield from _of_rules(policy)
    yield from _of_tenants(policy)


def _of_pools(policy: Policy) -> Iterator[Finding]:
    chat, batch = policy.lanes.interactive, policy.lanes.batch
    used = policy.lanes.used_pools() + [c.pool for c in (chat.canary, batch.canary) if c]
    owners: dict[str, str] = {}
    for name, pool in policy.pools.items():
        if name not in used:
            yield Finding(("pools", name), f"pool {name!r} is unused: no lane names it")
        elif not pool.endpoints:
            yield Finding(("pools", name), f"pool {name!r} has no endpoints; its jobs will wait")
        for index, url in enumerate(pool.endpoints):
            if owners.setdefault(url, name) != name:
                message = f"{url} is also in pool {owners[url]!r}; their max_concurrency adds up"
                yield Finding(("pools", name, "endpoints", index), message)
    for name in chat.spill:
        if name in chat.pools:
            message = f"spill to {name!r} has no effect: it is one of the lane's own pools"
            yield Finding(("lanes", "interactive", "spill"), message)


def _of_spot(policy: Policy) -> Iterator[Finding]:
    chat = policy.lanes.interactive.pools
    if all(policy.pools[name].is_spot for name in chat):
        message = "chat fails whenever spot capacity is reclaimed; add a pool that is not spot"
        yield Finding(("lanes", "interactive", "pools"), message)
    batch = {name: policy.pools[name] for name in policy.lanes.used_pools("batch")}
    if not any(pool.is_spot for pool in batch.values()):
        return
    if all(pool.is_spot for pool in batch.values()):
        message = "no deadline is safe on spot capacity alone; add a pool to fall back on"
        yield Finding(("lanes", "batch", "pools"), message)
    for name, pool in batch.items():
        if pool.billing == "on_demand" and pool.start_time and not (pool.scale or pool.quota):
            message = f"pool {name!r} starts early, since its maximum is unknown; give it a `quota`"
            yield Finding(("pools", name), message)


def _of_rules(policy: Policy) -> Iterator[Finding]:
    features = ENGINE_FEATURES.union(*(pool.features for pool in policy.pools.values()))
    for index, rule in enumerate(policy.classify):
        if message := _hidden(rule, [r for r in policy.classify[:index] if r.lane]):
            yield Finding(("classify", index), message)
        for need in rule.needs:
            if need not in features:
                message = f"no pool has the feature {need!r}; {suggest(need, features)}"
                yield Finding(("classify", index, "needs"), message)
        if rule.pools and set(rule.pools).isdisjoint(policy.lanes.used_pools(rule.lane)):
            where = f"the {rule.lane} lane uses none" if rule.lane else "no lane uses any"
            message = f"rule {rule.name!r} refuses all that it matches: {where} of its pools"
            yield Finding(("classify", index, "pools"), message)
        for header in sorted(Condition(rule.when).header_names) if rule.pools else ():
            if SECRET_HEADER.search(header):
                message = f"a submit that sends {header} is refused: jobs keep no header that may"
                yield Finding(("classify", index, "when"), f"{message} be a secret; use a label")
        if rule.lane == "batch" and (rule.ttft_p95 or rule.tpot_p95):
            message = f"the goals of rule {rule.name!r} have no effect in the batch lane"
            yield Finding(("classify", index), message)


def _hidden(rule: Rule, deciders: list[Rule]) -> str | None:
    """`deciders` are the earlier rules that name a lane."""
    if not (deciders and (rule.lane or rule.eval)):
        return None
    if always := next((r for r in deciders if r.when in (rule.when, "true")), None):
        what = "never chooses the lane" if rule.pools or rule.needs else "is never reached"
        return f"rule {rule.name!r} {what}: {always.name!r} matches first"
    if rule.lane is None:
        hides = f"is hidden from requests that {deciders[0].name!r} matches"
        return f"the `eval` of rule {rule.name!r} {hides}; move it above the rules that name a lane"
    if rule.pools and rule.when == "true":
        also = f"also restrict the requests that {deciders[0].name!r} matches"
        return f"the `pools` of rule {rule.name!r} {also}; give it a narrower `when`"
    return None


def _of_tenants(policy: Policy) -> Iterator[Finding]:
    if policy.tenants and not any(tenant.admin for tenant in policy.tenants.values()):
        yield Finding(("tenants",), "no tenant has `admin: true`, so nobody can make admin calls")
    for name, tenant in policy.tenants.items():
        if tenant.pools and set(tenant.pools).isdisjoint(policy.lanes.used_pools(tenant.lane)):
            message = f"tenant {name!r} can run nothing: its lanes use none of its pools"
            yield Finding(("tenants", name, "pools"), message)
        for pool in tenant.pools or policy.lanes.used_pools() if tenant.usd_per_month else ():
            if policy.pools[pool].price(0, 0, 0) is None:
                message = f"pool {pool!r} has no price, so it does not count towards this limit"
                yield Finding(("tenants", name, "usd_per_month"), message)
    callers = sum(not tenant.monitor for tenant in policy.tenants.values())
    for name, settings in policy.pools.items() if policy.has_private_caches and callers > 1 else ():
        # With no `engine` key, the router will recognise the engine when it probes it.
        if "engine" in settings.model_fields_set and not can_separate_caches(
            settings.engine, settings.features_with(settings.engine)
        ):
            message = f"tenants share the cache of pool {name!r}: its engine takes no salt"
            yield Finding(("pools", name, "engine"), message)
