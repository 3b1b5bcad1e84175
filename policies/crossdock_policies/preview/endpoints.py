"""The endpoints that a policy would have, from what the router knows of the live ones."""

from collections.abc import Sequence

from msgspec.structs import replace

from crossdock_backends.dialects import with_changes
from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.policy.schema import Policy
from crossdock_policies.policy.values import is_discovered


def endpoints_under(
    policy: Policy, old: Policy, live: Sequence[EndpointStatus], *, like_peers: bool = False
) -> list[EndpointStatus]:
    """`live` are the endpoints under `old`. One that the edit adds is taken to be healthy.

    Its models are unknown, or with `like_peers` those of its pool's live endpoints.
    """
    by_url, endpoints = {status.url: status for status in live}, {}
    for name, pool in policy.pools.items():
        peers, usual = [each for each in live if each.pool == name], pool.features_with(pool.engine)
        added = EndpointStatus(name, "", True, None, usual)
        if like_peers and peers:
            added = replace(peers[0], healthy=True, draining=None)
        for url in pool.endpoints:
            found = [by_url[url]] if url in by_url else []
            if is_discovered(url) and name in old.pools and url in old.pools[name].endpoints:
                found = [each for each in peers if each.url not in old.pools[name].endpoints]
            for status in found or [replace(added, url=url)]:
                # A feature that only the old policy changed goes back to the engine's default.
                before = old.pools.get(status.pool, pool).features
                undone = {each.removeprefix("-") for each in before if each not in pool.features}
                features = with_changes(status.features - undone | usual & undone, pool.features)
                endpoints[name, status.url] = replace(status, pool=name, features=features)
    return list(endpoints.values())
