"""Which jobs a failing store holds back on this replica, and why."""

import time
from collections import Counter
from collections.abc import Collection, Iterable

from crossdock_router import limits
from crossdock_router.jobs.run.lease import SLOW_SECONDS, Lease

MOST_UNRECORDED_BYTES = 64 * limits.MIB
_REREAD_SECONDS = 1.0


class Holds:
    def __init__(self) -> None:
        self.held: dict[str, str] = {}
        """The jobs that may start no line, each with the cause."""
        self.store_is_full = False
        """Then no job may lease more."""
        self.reading_since: dict[str, float] = {}
        self._failures: dict[str, tuple[float, str]] = {}

    def cause(self, job_id: str) -> str | None:
        """A failure is shown until a try succeeds, not only while it holds the job."""
        own = self.held.get(job_id) or self._failures.get(job_id, (0, None))[1]
        return own or (
            "the results of other jobs cannot be written" if self.store_is_full else None
        )

    def troubled(self) -> set[str]:
        """The jobs that have a cause of their own."""
        return self.held.keys() | self._failures.keys()

    def failed(self, job_id: str, cause: str) -> None:
        self._failures[job_id] = time.monotonic() + _REREAD_SECONDS, cause

    def clear(self, job_id: str) -> None:
        self._failures.pop(job_id, None)

    def review(self, jobs: Collection[str], leases: Iterable[Lease]) -> set[str]:
        """Returns the jobs that have just been held or let go."""
        now = time.monotonic()
        self._failures = {i: failure for i, failure in self._failures.items() if i in jobs}
        held = {i: cause for i, (until, cause) in self._failures.items() if until > now}
        for job_id, since in self.reading_since.items():
            if now - since > SLOW_SECONDS:
                held[job_id] = "its input cannot be read. The blob store does not answer."
        unrecorded: Counter[str] = Counter()
        for lease in leases:
            if stall := lease.stall:
                held[lease.job_id] = f"its results cannot be written. {stall}"
                unrecorded[lease.job_id] += lease.bytes_held
        # A full store would let every job add its share. The largest is left out of the sum, so
        # that no one job can stop the others.
        others = unrecorded.total() - max(unrecorded.values(), default=0)
        self.store_is_full = others > MOST_UNRECORDED_BYTES
        changed, self.held = held.keys() ^ self.held.keys(), held
        return changed
