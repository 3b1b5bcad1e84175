"""Which job lines to fetch next, so that no slot idles and no job is kept from its share."""

from collections.abc import Iterable

from crossdock_policies.deadlines.demand import Job
from crossdock_policies.fleet.groups import Group
from crossdock_policies.fleet.reach import Route, Routes
from crossdock_policies.scheduler.budgets import TokenLimits
from crossdock_policies.scheduler.fairness import FairQueue

_READ_AHEAD_SECONDS = 0.1
_MOST_READ_AHEAD = 1024
_MOST_OPEN_PARTS = 8
"""For each tenant and route. Each open part holds a lease's worth of lines in memory."""


def usable_groups(job: Job, part: int, route: Route) -> list[Group]:
    if not route.metered:
        return route.groups
    hired = (job.metered_pools or {}).get(part, ())
    return [group for group in route.groups if not group.pool.metered or group.pool.name in hired]


def wanted_lines(
    jobs: Iterable[Job], routes: Routes, queue: FairQueue, limits: TokenLimits, now: float
) -> list[tuple[str, int, int]]:
    active = [
        job for job in jobs if not job.demand.paused and not limits.exceeded(job.demand.tenant, now)
    ]
    # Jobs that are owed the turns that urgent jobs leave must also have lines at hand.
    wanted: dict[tuple[str, int], int] = {}
    for hurry in (True, False) if any(job.urgent for job in active) else (False,):
        if len(active) > 1:
            active.sort(key=lambda job: queue.rank(job.demand.tenant, job, hurry))
        for key, count in _wanted_in_order(active, routes, queue).items():
            wanted.setdefault(key, count)
    return [(job_id, part, count) for (job_id, part), count in wanted.items()]


def _wanted_in_order(
    jobs: list[Job], routes: Routes, queue: FairQueue
) -> dict[tuple[str, int], int]:
    wanted: dict[tuple[str, int], int] = {}
    appetite: dict[Group, float] = {}
    open_parts: dict[tuple[str, Route], int] = {}
    for flow in queue.flows.values():
        if flow.job is not None and not flow.job.demand.paused:
            open_parts[flow.tenant, flow.route] = open_parts.get((flow.tenant, flow.route), 0) + 1
    for job in jobs:
        demand = job.demand
        for index, part in enumerate(demand.parts):
            waiting = queue.lines_of.get((demand.id, index), 0)
            if part.lines_unleased <= 0 and not waiting:
                continue
            route = routes.find(demand.route_key(part))
            groups = usable_groups(job, index, route)
            room = 0.0
            for group in groups:
                if group not in appetite:
                    appetite[group] = _appetite(group, job, index)
                room += appetite[group]
            if room < 1:
                continue
            count = min(int(room) - waiting, part.lines_unleased)
            crowded = open_parts.get((demand.tenant, route), 0) >= _MOST_OPEN_PARTS
            if count > 0 and (waiting or job.urgent or not crowded):
                wanted[demand.id, index] = count
            # Lines not yet leased count half, since another replica may get them first.
            taken = waiting + wanted.get((demand.id, index), 0) / 2
            for group in groups:
                appetite[group] *= max(0.0, 1 - taken / room)
    return wanted


def _appetite(group: Group, job: Job, part: int) -> float:
    """The lines that could start now, and a few to follow them."""
    pool = group.pool
    allowance = min(group.slots, pool.batch_allowance())
    if allowance <= 0:
        return 0.0
    soon = allowance * _READ_AHEAD_SECONDS / job.line_seconds(part, pool)[0]
    ahead = min(_MOST_READ_AHEAD, max(2, allowance / 4, soon))
    return max(0, min(group.free, allowance - pool.batch)) + ahead
