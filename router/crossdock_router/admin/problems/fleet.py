"""What is wrong with pools and their endpoints."""

import time
from collections.abc import Iterable, Iterator, Sequence

from crossdock.v1.admin_pb2 import Pool, Problem
from crossdock_policies.suggest import list_names
from crossdock_router.fleet.endpoint import Endpoint


def fleet_problems(
    pools: Iterable[Pool], endpoints: Sequence[Endpoint], stall_seconds: float
) -> Iterator[Problem]:
    for pool in pools:
        if not pool.draining:
            members = [each for each in endpoints if each.pool == pool.name]
            yield from _of_pool(pool, members, stall_seconds)


def _of_pool(pool: Pool, members: Sequence[Endpoint], stall_seconds: float) -> Iterator[Problem]:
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
            if endpoint.probed and endpoint.why_ejected:
                yield Problem(
                    kind="endpoint_out",
                    severity="warning",
                    subject=f"{pool.name} {endpoint.url}",
                    summary=f"Endpoint {endpoint.url} of pool {pool.name} is ejected",
                    cause=endpoint.why_ejected,
                    affects=f"The pool's {users} has {up} of {len(members)} endpoints",
                    next_step="Read the engine's log, and restart it. Work returns by itself.",
                )
    for endpoint in members:
        if count := endpoint.origin.stalled_streams(stall_seconds, time.monotonic()):
            yield Problem(
                kind="endpoint_stalled",
                severity="warning",
                subject=f"{pool.name} {endpoint.url}",
                summary=f"Answers from {endpoint.url} of pool {pool.name} have stalled",
                cause=f"The engine has sent no token for {stall_seconds:g} s or more",
                affects=f"{count} of this replica's answers, in the pool's {users}",
                next_step="See whether the engine hangs or its cache is full. "
                "The answers move elsewhere at the pool's timeout.",
            )
    if pool.overdue:
        yield Problem(
            kind="endpoints_overdue",
            severity="warning",
            subject=pool.name,
            summary=f"Pool {pool.name} has not got the endpoints that it asked for",
            cause=f"{pool.overdue} did not come within the time that a start takes",
            affects="Jobs, which may move to a more expensive pool or be late",
            next_step="Check the autoscaler's events and the cloud's quota.",
        )
