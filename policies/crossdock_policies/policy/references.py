"""Checks across a policy's sections: names that refer to each other, and repeats."""

from collections.abc import Iterator
from typing import Any, get_args

from crossdock_policies.plugins import PluginError, load_plugin
from crossdock_policies.policy.document import Path
from crossdock_policies.policy.findings import Finding
from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.policy.values import service_of
from crossdock_policies.suggest import suggest


def reference_errors(data: dict[str, Any]) -> Iterator[Finding]:
    """Works on unvalidated data, so that these errors are reported along with the schema's."""
    pools = _section(data, "pools")
    for path, names in _pool_references(data):
        if path[0] == "lanes" and path[-1] == "pools" and names == []:
            yield Finding(path, f"lanes.{path[1]}.pools: must not be empty")
        for index, name in enumerate(names if isinstance(names, list) else [names]):
            if pools and isinstance(name, str) and name.strip() not in pools:
                yield Finding((*path, index), f"unknown pool {name!r}; {suggest(name, pools)}")
    quotas = _section(data, "quotas")
    for name in pools:
        quota = _section(pools, name).get("quota")
        if isinstance(quota, str) and quota.strip() not in quotas:
            advice = suggest(quota, quotas) if quotas else "give its size under `quotas`"
            yield Finding(("pools", name, "quota"), f"unknown quota {quota!r}; {advice}")
    if "tenants" in data and not data["tenants"]:
        message = "`tenants` is empty; add a tenant, or remove the key to need no API keys"
        yield Finding(("tenants",), message)
    aliases = _section(data, "aliases")
    for alias, model in aliases.items():
        if isinstance(model, str) and aliases.get(model, model) != model:
            message = f"alias {alias!r} points to the alias {model!r}; name the model itself"
            yield Finding(("aliases", alias), message)
    rule_names = []
    for index, rule in _entries(data, "classify"):
        if rule["name"] in rule_names:
            yield Finding(("classify", index, "name"), f"two rules are named {rule['name']!r}")
        rule_names.append(rule["name"])


def _pool_references(data: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
    lanes, tenants = _section(data, "lanes"), _section(data, "tenants")
    for lane in lanes:
        settings = _section(lanes, lane)
        for key in ("pools", "spill", "backfill"):
            yield ("lanes", lane, key), settings.get(key)
        yield ("lanes", lane, "canary", "pool"), _section(settings, "canary").get("pool")
    for tenant in tenants:
        yield ("tenants", tenant, "pools"), _section(tenants, tenant).get("pools")
    for index, rule in _entries(data, "classify"):
        yield ("classify", index, "pools"), rule.get("pools")


def plugin_errors(data: dict[str, Any]) -> Iterator[Finding]:
    for index, plugin in _entries(data, "plugins"):
        try:
            load_plugin(plugin["name"], _section(plugin, "options"))
        except PluginError as error:
            yield Finding(("plugins", index, "name"), str(error))


def repeat_errors(policy: Policy) -> Iterator[Finding]:
    """Repeats that show only once values are normalised."""
    for name, pool in policy.pools.items():
        seen = set()
        for index, url in enumerate(pool.endpoints):
            if url in seen:
                yield Finding(("pools", name, "endpoints", index), f"{url} is listed twice")
            seen.add(url)
    for lane in get_args(Lane):
        canary, (own, _) = policy.lanes.canary_of(lane), policy.lanes.pools_of(lane)
        if canary and canary.pool in own:
            message = f"the canary {canary.pool!r} is one of the lane's own pools; name another"
            yield Finding(("lanes", lane, "canary", "pool"), message)
    yield from _scale_errors(policy)
    owners: dict[object, str] = {}
    for name, tenant in policy.tenants.items():
        for key in tenant.all_keys:
            if (owner := owners.setdefault(key, name)) != name:
                message = f"tenants {owner!r} and {name!r} have the same key"
                yield Finding(("tenants", name), message)


def _scale_errors(policy: Policy) -> Iterator[Finding]:
    scalers: dict[tuple[str, str], str] = {}
    for name, pool in policy.pools.items():
        if pool.scale:
            target = pool.scale.deployment, service_of(pool.endpoints[0]).namespace
            if (other := scalers.setdefault(target, name)) != name:
                message = f"pools {other!r} and {name!r} scale the same Deployment"
                yield Finding(("pools", name, "scale", "deployment"), message)
    for name, size in policy.quotas.items():
        least = sum(pool.min_endpoints for pool in policy.pools.values() if pool.quota == name)
        if least > size:
            message = f"quota {name!r} is {size}, but its pools' `scale.min` add up to {least}"
            yield Finding(("quotas", name), message)


def _section(data: dict[str, Any], key: str) -> dict[str, Any]:
    value = data.get(key)
    return value if isinstance(value, dict) else {}


def _entries(data: dict[str, Any], key: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The entries of a list that have a name."""
    entries = data.get(key)
    for index, entry in enumerate(entries if isinstance(entries, list) else []):
        if isinstance(entry, dict) and isinstance(entry.get("name"), str):
            yield index, entry
