"""The text that a rollback makes live: the earlier one, less the access removed since."""

from typing import Any

import yaml

from crossdock_policies.policy.load import load_stored_policy, policy_data
from crossdock_policies.policy.schema import Policy, Tenant

_LIMITS = ("tokens_per_minute", "tokens_per_month", "usd_per_month")
_HEADER = "# An earlier version, without the access that has been removed since.\n"


def without_restored_access(earlier_text: str, live: Policy) -> str:
    earlier = load_stored_policy(earlier_text, "the earlier version")
    tenants = _tenants(earlier, live)
    bounds = [
        rule
        for rule in live.classify
        if rule.pools
        and not any(
            (old.when, old.pools) == (rule.when, rule.pools) and old.lane in (None, rule.lane)
            for old in earlier.classify
        )
    ]
    private = live.has_private_caches and earlier.prefix_cache == "shared"
    if tenants == earlier.tenants and not bounds and not private:
        return earlier_text
    data = policy_data(earlier_text)
    if tenants:
        data["tenants"] = {name: _written(tenant, earlier) for name, tenant in tenants.items()}
    for rule in bounds:
        name = rule.name
        while any(name == other["name"] for other in data.setdefault("classify", [])):
            name = f"kept {name}"[:100]
        pools = _existing(rule.pools or [], earlier)
        data["classify"].append({"name": name, "when": rule.when, "pools": pools})
    if private:
        data["prefix_cache"] = live.prefix_cache
    return _HEADER + yaml.safe_dump(data, sort_keys=False, allow_unicode=True)


def _tenants(earlier: Policy, live: Policy) -> dict[str, Tenant]:
    if not live.tenants:
        return earlier.tenants
    both = {
        name: _narrower(tenant, live.tenants[name])
        for name, tenant in earlier.tenants.items()
        if name in live.tenants
    }
    if both and any(tenant.admin for tenant in both.values()):
        return both
    # Somebody must still be able to call, and to make the next edit.
    return both | {
        name: tenant for name, tenant in live.tenants.items() if tenant.admin or not both
    }


def _narrower(earlier: Tenant, live: Tenant) -> Tenant:
    changes: dict[str, Any] = {"admin": earlier.admin and live.admin, "lane": earlier.lane}
    changes["monitor"] = live.monitor  # either change of this role would give some access back
    if live.lane == "batch":
        changes["lane"] = "batch"
    if not set(earlier.all_keys) <= set(live.all_keys):
        changes |= {
            name: getattr(live, name) for name in ("key_env", "key_file", "key_sha256", "keys")
        }
    for name in _LIMITS:
        changes[name] = min(
            filter(None, (getattr(earlier, name), getattr(live, name))), default=None
        )
    for name in ("pools", "models"):
        before, now = getattr(earlier, name), getattr(live, name)
        if now is not None:
            changes[name] = [item for item in before or () if item in now] or now
    return earlier.model_copy(update=changes)


def _written(tenant: Tenant, earlier: Policy) -> dict[str, Any]:
    data = tenant.model_dump(exclude_defaults=True)
    return data | {"pools": _existing(tenant.pools, earlier)} if tenant.pools else data


def _existing(pools: list[str], earlier: Policy) -> list[str]:
    """If none exists the names stay, so that the rollback is refused for them."""
    return [name for name in pools if name in earlier.pools] or pools
