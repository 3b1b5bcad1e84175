"""What is wrong with pools and their endpoints."""

from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from crossdock.v1.admin_pb2 import Pool, Problem
from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.suggest import list_names
from crossdock_router.fleet.endpoint import Endpoint
from crossdock_router.fleet.endpoints import Endpoints
from crossdock_router.fleet.scaler import Scaler


def fleet_problems(pools: Iterable[Pool], endpoints: Endpoints) -> Iterator[Problem]:
    """Yields what this replica finds wrong with the endpoints that are not drained."""
    in_service = [each for each in endpoints.all() if not endpoints.why_drained(each)]
    # Spot endpoints come and go. A job that suffers for it has a problem of its own.
    in_service = [each for each in in_service if each.healthy or not each.config.is_spot]
    for pool in pools:
        if not pool.draining:
            yield from _of_pool(pool, [each for each in in_service if each.pool == pool.name])
    for endpoint, streams in endpoints.stalled_streams():
        if endpoint.config.is_spot and not endpoint.healthy:
            continue
        seconds = "for longer than a prefill takes"
        yield Problem(
            kind="endpoint_stalled",
            severity="warning",
            subject=endpoint.name,
            summary=f"Answers from {endpoint.url} of pool {endpoint.pool} have stalled",
            cause=f"The engine has given no output {seconds}, and does not answer a probe request"
            if endpoint.stalls.is_hung
            else f"The engine has sent no token {seconds}",
            affects=f"{streams} of its streams" if streams else "Its work, which goes elsewhere",
            next_step="See whether the engine hangs or its KV cache is full, and restart it.",
        )


def drained_lanes(policy: Policy, endpoints: Endpoints) -> Iterator[Problem]:
    """Yields the lanes in which drains have left a model with no endpoint."""
    for lane in get_args(Lane) if endpoints.drained else ():
        pools = policy.lanes.used_pools(lane)
        members = [each for each in endpoints.all() if each.pool in pools]
        drained = [each for each in members if endpoints.why_drained(each) == "operator"]
        left = {m for each in members if not endpoints.why_drained(each) for m in each.models}
        lost = {model for each in drained for model in each.models} - left
        if lost or endpoints.drained.issuperset(pools):
            names = {each.pool for each in drained if each.models & lost} or pools
            is_chat = lane == "interactive"
            yield Problem(
                kind="lane_drained",
                severity="critical" if is_chat else "warning",
                subject=lane,
                summary=f"The {lane} lane has no pool left"
                + (f" for {list_names(lost)}" if left else ""),
                cause=f"Drains in {list_names(names)} cover every endpoint that could serve it",
                affects="Its calls get a 503" if is_chat else "Its calls and jobs wait",
                next_step="Run `crossdock pools undrain POOL`, or add a pool to the lane.",
            )


def cluster_problems(scaler: Scaler) -> Iterator[Problem]:
    for pool, cause in scaler.errors():
        yield Problem(
            kind="kubernetes_failing",
            severity="warning",
            subject=pool,
            summary=f"Pool {pool} cannot be followed or scaled through Kubernetes",
            cause=cause[:500].rstrip("."),
            affects="Its last known endpoints stay in use",
            next_step="Check the API server, the names in the policy, and the router's Role.",
        )


def _of_pool(pool: Pool, members: Sequence[Endpoint]) -> Iterator[Problem]:
    work = " and ".join(pool.roles) or "pinned"
    users = f"{work} work" + (f" for {list_names(pool.models)}" if pool.models else "")
    up = sum(endpoint.serving for endpoint in members)
    if members and not up and all(endpoint.probed for endpoint in members):
        yield Problem(
            kind="pool_down",
            severity="critical",
            subject=pool.name,
            summary=f"Pool {pool.name} has no healthy endpoint",
            cause="; ".join(f"{endpoint.url}: {endpoint.why_ejected}" for endpoint in members[:3]),
            affects=f"All its {users}",
            next_step="Read the engines' logs, and restart them. Work returns by itself.",
        )
    elif up:
        for endpoint in members:
            if endpoint.probed and endpoint.why_ejected and not endpoint.stalls.is_hung:
                yield _of_ejected(
                    endpoint, f"The pool's {users} has {up} of {len(members)} endpoints"
                )
    if pool.billing == "spot":
        return
    if pool.shortage:
        yield Problem(
            kind="endpoints_unavailable",
            severity="warning",
            subject=pool.name,
            summary=f"Kubernetes cannot give pool {pool.name} the endpoints that it asked for",
            cause=pool.shortage[0].upper() + pool.shortage[1:],
            affects="Jobs, which may move to a more expensive pool or be late",
            next_step="Unless a node is on its way, check the node pool and the cloud's quota.",
        )
    elif pool.overdue:
        yield Problem(
            kind="endpoints_overdue",
            severity="warning",
            subject=pool.name,
            summary=f"Pool {pool.name} has not got the endpoints that it asked for",
            cause=f"{pool.overdue} did not come within the time that a start takes",
            affects="Jobs, which may move to a more expensive pool or be late",
            next_step="Check the autoscaler's events and the cloud's quota.",
        )


def _of_ejected(endpoint: Endpoint, affects: str) -> Problem:
    state, next_step = "is ejected", "Read the engine's log, and restart it."
    lanes = {scope.lane or "" for scope in endpoint.health.outages}
    if endpoint.serving and lanes and all(lanes):
        state, affects = "is shedding load", f"Its work in the {list_names(lanes)} lane"
        next_step = "Raise its rate limit or its capacity, or lower the pool's max_concurrency."
    return Problem(
        kind="endpoint_out",
        severity="warning",
        subject=endpoint.name,
        summary=f"Endpoint {endpoint.url} of pool {endpoint.pool} {state}",
        cause=endpoint.why_ejected,
        affects=affects,
        next_step=f"{next_step} Work returns by itself.",
    )
