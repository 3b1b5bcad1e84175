"""Checks across a policy's sections: names that refer to each other, and likely oversights."""

from collections.abc import Iterator
from typing import Any

from crossdock_backends.dialects import ENGINE_FEATURES
from crossdock_policies.plugins import PluginError, load_plugin
from crossdock_policies.policy.findings import Finding
from crossdock_policies.policy.schema import Policy
from crossdock_policies.suggest import suggest


def reference_errors(data: dict[str, Any]) -> Iterator[Finding]:
    """Works on unvalidated data, so that these errors are reported along with the schema's."""
    pools = _section(data, "pools")
    for lane, settings in _section(data, "lanes").items():
        for key in ("pools", "spill", "backfill"):
            names = settings.get(key) if isinstance(settings, dict) else None
            if key == "pools" and names == []:
                yield Finding(("lanes", lane, key), f"lanes.{lane}.pools: must not be empty")
            for index, name in enumerate(names if isinstance(names, list) else [names]):
                if pools and isinstance(name, str) and name.strip() not in pools:
                    message = f"unknown pool {name!r}; {suggest(name, pools)}"
                    yield Finding(("lanes", lane, key, index), message)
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
    owners: dict[object, str] = {}
    for name, tenant in policy.tenants.items():
        owner = owners.setdefault((tenant.key_env, tenant.key_file, tenant.key_sha256), name)
        if owner != name:
            yield Finding(("tenants", name), f"tenants {owner!r} and {name!r} have the same key")


def oversights(policy: Policy) -> Iterator[Finding]:
    chat, used = policy.lanes.interactive, policy.lanes.used_pools()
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
    features = ENGINE_FEATURES.union(*(pool.features for pool in policy.pools.values()))
    decided: dict[str, str] = {}
    for index, rule in enumerate(policy.classify):
        if earlier := decided.get(rule.when) or decided.get("true"):
            message = f"rule {rule.name!r} is never reached: {earlier!r} matches first"
            yield Finding(("classify", index), message)
        elif rule.lane is not None:
            decided[rule.when] = rule.name
        for need in rule.needs:
            if need not in features:
                message = f"no pool has the feature {need!r}; {suggest(need, features)}"
                yield Finding(("classify", index, "needs"), message)
    if policy.tenants and not any(tenant.admin for tenant in policy.tenants.values()):
        yield Finding(("tenants",), "no tenant has `admin: true`, so nobody can make admin calls")


def _section(data: dict[str, Any], key: str) -> dict[str, Any]:
    value = data.get(key)
    return value if isinstance(value, dict) else {}


def _entries(data: dict[str, Any], key: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The entries of a list that have a name."""
    entries = data.get(key)
    for index, entry in enumerate(entries if isinstance(entries, list) else []):
        if isinstance(entry, dict) and isinstance(entry.get("name"), str):
            yield index, entry
