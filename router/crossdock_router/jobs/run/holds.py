"""Tracks the jobs that a failing store holds back on this replica."""

import time
from collections import Counter
from collections.abc import Collection, Iterable

from crossdock_router.jobs.run.lease import Lease

_BACKOFF_SECONDS = 1.0


class Holds:
    """The jobs that may lease no more lines for now, and the reason for each."""

    def __init__(self, max_unrecorded_bytes: int) -> None:
        self._max_unrecorded_bytes = max_unrecorded_bytes
        self.held: dict[str, str] = {}
        """The reason by job id."""
        self.store_is_full = False
        """Whether so many results wait to be written that no job may lease more lines."""
        self._failures: dict[str, tuple[float, str]] = {}

    def cause(self, job_id: str) -> str | None:
        """Returns why a job waits. A failure is shown until a retry succeeds."""
        own = self.held.get(job_id) or self._failures.get(job_id, (0, None))[1]
        return own or (
            "the results of other jobs cannot be written" if self.store_is_full else None
        )

    def troubled(self) -> set[str]:
        """Returns the jobs that wait because of their own reads or writes."""
        return self.held.keys() | self._failures.keys()

    def failed(self, job_id: str, cause: str) -> None:
        self._failures[job_id] = time.monotonic() + _BACKOFF_SECONDS, cause

    def clear(self, job_id: str) -> None:
        self._failures.pop(job_id, None)

    def review(self, jobs: Collection[str], leases: Iterable[Lease]) -> set[str]:
        """Returns the jobs whose hold has just begun or ended."""
        now = time.monotonic()
        self._failures = {i: failure for i, failure in self._failures.items() if i in jobs}
        held = {i: cause for i, (until, cause) in self._failures.items() if until > now}
        unrecorded: Counter[str] = Counter()
        for lease in leases:
            if stall := lease.stall:
                held[lease.job_id] = stall
                unrecorded[lease.job_id] += lease.bytes_held
        # The largest job is left out of the sum, so that one job alone cannot stop the others.
        others = unrecorded.total() - max(unrecorded.values(), default=0)
        self.store_is_full = others > self._max_unrecorded_bytes
        changed, self.held = held.keys() ^ self.held.keys(), held
        return changed
