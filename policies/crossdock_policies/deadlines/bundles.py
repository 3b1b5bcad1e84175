"""Bundles a tenant's similar jobs, so that planning costs the same however many there are."""

import math
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import msgspec

from crossdock_policies.deadlines.demand import JobDemand, JobState
from crossdock_policies.fleet.reach import ReachOf

_SPREAD = 8
"""A bundle's jobs differ by at most this factor in size, since they run in turn. Their deadlines
differ by at most the time left divided by this, since all are planned by the earliest deadline."""
_Place = tuple[float, str]
"""A job's deadline and id."""


def likeness(demand: JobDemand, reach_of: ReachOf, now: float) -> Hashable:
    """Returns a key that is equal for jobs of one kind, similar size and similar deadline."""
    step = 2 ** int(math.log2(max(1.0, (demand.deadline - now) / _SPREAD)))
    due = None if demand.paused else (step, demand.deadline // step)
    kinds = tuple(
        (part.model, part.needs, part.allowed, reach_of(demand.kind_of(part)).key)
        for part in demand.parts
    )
    size = int(math.log(max(1, sum(p.lines_left for p in demand.parts)), _SPREAD))
    return demand.tenant, demand.eval, demand.pool, due, kinds, size


@dataclass(slots=True)
class _Sums:
    left: int = 0
    unleased: int = 0
    prompt_tokens: float = 0.0
    max_tokens: float = 0.0
    unlimited: int = 0
    """The lines that have no `max_tokens`."""
    to_lease: list[_Place] = field(default_factory=list)


class Bundle:
    """Similar jobs of one tenant, which the planner and the queue treat as one job."""

    def __init__(self, name: str, key: Hashable, first: JobDemand, now: float) -> None:
        self.key = key
        whole = msgspec.structs.replace(first, id=name)
        self.state = JobState(whole, now)
        """The lines of all member jobs, with the earliest of their deadlines."""
        self.members: dict[str, JobDemand] = {}
        self._places: list[_Place] = []
        self._parts = [_Sums() for _ in first.parts]

    def put(self, demand: JobDemand) -> None:
        if earlier := self.members.get(demand.id):
            self._count(earlier, -1)
        self.members[demand.id] = demand
        self._count(demand, 1)
        self._sum_up()

    def remove(self, job_id: str) -> None:
        self._count(self.members.pop(job_id), -1)
        if self.members:
            self._sum_up()

    def to_lease(self, part: int, lines: int) -> Iterator[tuple[str, int, int]]:
        """Yields the jobs to lease these lines from, earliest deadline first."""
        for _, job_id in self._parts[part].to_lease:
            if lines <= 0:
                return
            count = min(lines, self.members[job_id].parts[part].lines_unleased)
            yield job_id, part, count
            lines -= count

    def _count(self, demand: JobDemand, sign: int) -> None:
        lists = [self._places]
        for sums, part in zip(self._parts, demand.parts, strict=True):
            lines = sign * part.lines_left
            sums.left += lines
            sums.unleased += sign * part.lines_unleased
            sums.prompt_tokens += lines * part.prompt_tokens
            sums.max_tokens += lines * (part.max_tokens or 0)
            sums.unlimited += lines * (part.max_tokens is None)
            if part.lines_unleased > 0:
                lists.append(sums.to_lease)
        for places in lists:
            if sign > 0:
                insort(places, (demand.deadline, demand.id))
            else:
                del places[bisect_left(places, (demand.deadline, demand.id))]

    def _sum_up(self) -> None:
        whole, replace = self.state.demand, msgspec.structs.replace
        parts = tuple(
            replace(
                part,
                lines_left=sums.left,
                lines_unleased=sums.unleased,
                prompt_tokens=sums.prompt_tokens / max(1, sums.left),
                max_tokens=None if sums.unlimited else sums.max_tokens / max(1, sums.left),
            )
            for part, sums in zip(whole.parts, self._parts, strict=True)
        )
        self.state.demand = replace(whole, deadline=self._places[0][0], parts=parts)
