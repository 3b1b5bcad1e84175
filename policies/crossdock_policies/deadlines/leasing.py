"""Which job lines to fetch next, so that no slot idles and no job is kept from its share."""

from collections import Counter
from collections.abc import Callable, Mapping

from crossdock_policies import capacity, tuning
from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.fleet.pools import Group
from crossdock_policies.fleet.reach import Reach, ReachOf

Lines = Mapping[tuple[str, int], int]
"""A number of lines, by job and part."""
Rank = Callable[[JobState, bool], tuple[float, ...]]


def usable_groups(job: JobState, part: int, reach: Reach) -> list[Group]:
    if not reach.has_metered:
        return reach.groups
    planned = (job.metered_pools or {}).get(part, ())
    return [group for group in reach.groups if not group.pool.metered or group.pool.name in planned]


def wanted_lines(
    jobs: list[JobState], reach_of: ReachOf, waiting: Lines, rank: Rank
) -> list[tuple[str, int, int]]:
    # Jobs that are not urgent still get some starts, so they need leased lines too.
    wanted: dict[tuple[str, int], int] = {}
    for by_deadline in (True, False) if any(job.urgent for job in jobs) else (False,):
        if len(jobs) > 1:
            jobs.sort(key=lambda job: rank(job, by_deadline))
        for key, count in _wanted_in_order(jobs, reach_of, waiting).items():
            wanted.setdefault(key, count)
    return [(job_id, part, count) for (job_id, part), count in wanted.items()]


def _wanted_in_order(jobs: list[JobState], reach_of: ReachOf, waiting: Lines) -> Lines:
    parts = [
        (job, index, reach_of(job.demand.kind_of(part)), waiting.get((job.demand.id, index), 0))
        for job in jobs
        for index, part in enumerate(job.demand.parts)
        if part.lines_unleased > 0 or (job.demand.id, index) in waiting
    ]
    open_parts = Counter([(job.demand.tenant, reach) for job, _, reach, held in parts if held])
    wanted: dict[tuple[str, int], int] = {}
    # Each tenant needs leased lines when its turn comes, whatever the others hold.
    wanted_by: dict[str, dict[Group, float]] = {}
    for job, index, reach, held in parts:
        open_in = wanted_by.setdefault(job.demand.tenant, {})
        groups = usable_groups(job, index, reach)
        open_slots = 0.0
        for group in groups:
            if group not in open_in:
                open_in[group] = _open_slots(group, job, index)
            open_slots += open_in[group]
        if open_slots < 1:
            continue
        count = min(int(open_slots) - held, job.demand.parts[index].lines_unleased)
        crowded = open_parts[job.demand.tenant, reach] >= capacity.MAX_JOBS_PER_TENANT
        if count > 0 and (held or job.urgent or not crowded):
            wanted[job.demand.id, index] = count
        # Lines not yet leased count half, since another replica may get them first.
        taken = held + wanted.get((job.demand.id, index), 0) / 2
        for group in groups:
            open_in[group] *= max(0.0, 1 - taken / open_slots)
    return wanted


def _open_slots(group: Group, job: JobState, part: int) -> float:
    """Returns the number of lines that could start now, plus a few to read ahead."""
    pool = group.pool
    allowance = min(group.slots, pool.batch_allowance())
    if allowance <= 0:
        return 0.0
    soon = allowance * tuning.READ_AHEAD_SECONDS / job.line_seconds(part, pool)[0]
    ahead = min(capacity.MAX_READ_AHEAD_LINES, max(2, allowance / 4, soon))
    return max(0, min(group.with_free_slots.free, allowance - pool.load.batch)) + ahead
