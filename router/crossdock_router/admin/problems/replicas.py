"""What is wrong with the replicas themselves, and the union of what each of them finds."""

from collections.abc import Iterable, Iterator, Mapping

from crossdock.v1.admin_pb2 import Problem
from crossdock_policies.policy.durations import format_duration
from crossdock_policies.suggest import list_names
from crossdock_router.fleet.replicas import LOST_SECONDS, Replicas
from crossdock_router.store import clock

_SKEW_SECONDS = 30
_COUNTED_BY_REPLICA = ("calls_failing", "plugin_failing", "clock_skewed")
"""The kinds whose figures are one replica's, even if every replica has the problem."""


def skewed_clock() -> Iterator[Problem]:
    if abs(skew := clock.skew()) > _SKEW_SECONDS:
        yield Problem(
            kind="clock_skewed",
            severity="warning",
            summary="The machine's clock differs from Redis's",
            cause=f"It is {format_duration(round(abs(skew)))} {'ahead' if skew > 0 else 'behind'}",
            affects="The times in its log. Deadlines and limits go by Redis's clock",
            next_step="Repair time synchronization on that machine, or on Redis's.",
        )


def lost_replicas(replicas: Replicas) -> Iterator[Problem]:
    if lost := replicas.lost():
        names = list_names(name for _, name in lost)
        yield Problem(
            kind="replica_lost",
            severity="warning",
            summary=f"Replica {names} has disappeared"
            if len(lost) == 1
            else f"Replicas {names} have disappeared",
            cause="Its heartbeat ended with no shutdown, so it has crashed or lost Redis",
            affects=f"The calls that it was serving. Live replicas: {replicas.count}",
            next_step="Read its log and its pod's events. "
            f"This is listed for {format_duration(LOST_SECONDS)}, or until it is back.",
        )


def union(by_replica: Mapping[str, Iterable[Problem]]) -> Iterator[Problem]:
    """Yields each problem once, in the same words on every replica."""
    found: dict[tuple[str, str], Problem] = {}
    for replica in sorted(by_replica):
        for problem in by_replica[replica]:
            if (merged := found.get(key := (problem.kind, problem.subject))) is None:
                (merged := found.setdefault(key, Problem())).CopyFrom(problem)
            merged.since = min(merged.since, problem.since)
            merged.replicas.append(replica)
    for problem in found.values():
        first, *others = problem.replicas
        is_everywhere = len(problem.replicas) == len(by_replica)
        if len(by_replica) > 1 and (not is_everywhere or problem.kind in _COUNTED_BY_REPLICA):
            more = f", and {len(others):,} more have this problem" if others else ""
            problem.summary += f" (on replica {first}{more})"
        yield problem
