"""This replica's copy of the jobs that have not ended. It reads only what has changed."""

import time
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping, Sized
from typing import TypeVar

from crossdock_router.jobs.storage.queue import Queue
from crossdock_router.jobs.storage.records import Job
from crossdock_router.store import clock
from crossdock_router.store.pairing import Pairing

_EXPIRY_CHECK_SECONDS = 0.4
_Item = TypeVar("_Item", str, tuple[float, str])


class OpenJobs(dict[str, Job]):
    """The open jobs by id. Change it only with `put` and `drop`."""

    def __init__(self, queue: Queue, pairing: Pairing) -> None:
        super().__init__()
        self._queue, self._pairing = queue, pairing
        self.lines_left = 0
        self._open_ids: set[str] = set()
        self._since, self._epoch = 0.0, b""
        self._unread: set[str] = set()
        self._leased: set[str] = set()
        self._leases_read_at = 0.0
        self._deadlines: list[tuple[float, str]] = []
        self._batches: list[str] = []

    async def news(self, own_leases: Mapping[str, Sized]) -> dict[str, Job | None]:
        """Returns the jobs that have changed. None stands for a job that is no longer open."""
        changes = await self._queue.changes(self._since)
        self._open_ids.difference_update(changes.closed)
        self._unread.update(changes.closed)
        self._note(changes.changed_at)
        lost = changes.epoch != self._epoch or changes.at < self._since
        if lost or changes.open_jobs != len(self._open_ids):
            changes = await self._queue.changes(0)
            self._unread.update(self.keys() - changes.changed_at.keys())
            self._note(changes.changed_at)
            self._open_ids = set(changes.changed_at)
        self._since, self._epoch = changes.at, changes.epoch
        if time.monotonic() - self._leases_read_at > _EXPIRY_CHECK_SECONDS:
            self._leases_read_at = time.monotonic()
            # A lease expires without changing its job. Our own leases are renewed until it stops.
            self._unread.update(
                i
                for i in self._leased
                if self[i].stop or self[i].leased > len(own_leases.get(i, ()))
            )
        news: dict[str, Job | None] = dict.fromkeys(self._unread)
        if wanted := sorted(job_id for job_id in self._unread if job_id in self._open_ids):
            await self._pairing.check()
            for job_id, job in zip(wanted, await self._queue.get_many(wanted), strict=True):
                news[job_id] = None if job is None or job.end else job
        self._unread.clear()
        return news

    def put(self, job: Job) -> None:
        known, self[job.id] = self.get(job.id), job
        self.lines_left += job.lines_left - (known.lines_left if known else 0)
        (self._leased.add if job.leased else self._leased.discard)(job.id)
        if known is None and job.submission.kind == "batch":
            insort(self._batches, job.id)
        if known is None or known.deadline_at != job.deadline_at:
            if known:
                _remove(self._deadlines, (known.deadline_at, job.id))
            insort(self._deadlines, (job.deadline_at, job.id))

    def drop(self, job_id: str) -> None:
        if job := self.pop(job_id, None):
            self.lines_left -= job.lines_left
            self._leased.discard(job_id)
            _remove(self._deadlines, (job.deadline_at, job_id))
            _remove(self._batches, job_id)

    def newly_overdue(self) -> list[Job]:
        count = bisect_left(self._deadlines, (clock.now(), ""))
        overdue = [self[job_id] for _, job_id in self._deadlines[:count]]
        del self._deadlines[:count]
        return overdue

    def newest_batches(self) -> Iterator[Job]:
        return (self[job_id] for job_id in reversed(self._batches))

    def _note(self, changed_at: dict[str, float]) -> None:
        self._unread.update(
            i for i, at in changed_at.items() if i not in self or self[i].changed_at != at
        )
        self._open_ids.update(changed_at)


def _remove(ordered: list[_Item], item: _Item) -> None:
    position = bisect_left(ordered, item)
    if ordered[position : position + 1] == [item]:
        del ordered[position]
