"""Holds each tenant's uploads and submits to its limits, and to its part of this replica."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from crossdock_router.errors import RouterError
from crossdock_router.jobs.storage.holdings import Holdings, read_holdings
from crossdock_router.limits import MIB, Limits
from crossdock_router.store.redis import Redis

_CPU_SHARE = 1 / 3
_MAX_GAP_SECONDS = 0.05
_LARGE_FILES_AT_ONCE = 2


@dataclass(eq=False)
class Quota:
    """One tenant's uploads and submits in progress on this replica."""

    max_stored_bytes: int
    held: Holdings = field(default_factory=Holdings)
    uploads: int = 0
    submits: int = 0
    arriving_bytes: int = 0
    large_files: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_LARGE_FILES_AT_ONCE)
    )
    """A large file takes a process for its check, and then a thread for its copy."""
    disk: asyncio.Lock = field(default_factory=asyncio.Lock)
    _gate: asyncio.Lock = field(default_factory=asyncio.Lock)
    _last_start: tuple[float, float] = (0.0, 0.0)

    def check_stored_bytes(self) -> None:
        if self.held.stored_bytes + self.arriving_bytes > self.max_stored_bytes:
            raise RouterError(
                "tenant_limit",
                f"A tenant may store {self.max_stored_bytes // MIB:,} MiB of files, "
                "jobs, results and responses. Delete some, or wait until old ones are removed.",
                retry_after=60,
            )

    async def pace(self) -> None:
        """Delays a burst of submits in proportion to its CPU time, so that calls stay fast."""
        async with self._gate:
            at, cpu = self._last_start
            while True:
                gap = min(_MAX_GAP_SECONDS, (time.process_time() - cpu) / _CPU_SHARE)
                if (rest := at + gap - time.monotonic()) < 0.001:
                    break
                await asyncio.sleep(rest)
            self._last_start = time.monotonic(), time.process_time()


class Quotas:
    """The admission check for uploads and submits, with each tenant's `Quota`."""

    def __init__(self, redis: Redis, limits: Limits) -> None:
        self._redis, self._limits = redis, limits
        self.of: dict[str, Quota] = defaultdict(lambda: Quota(limits.tenant_stored_bytes))

    @contextlib.asynccontextmanager
    async def admit(
        self, tenant: str, opens_job: bool = False, stores: bool = True
    ) -> AsyncIterator[None]:
        """Admits an upload or a submit. Enter this before reading its first byte."""
        quota = self.of[tenant]
        if quota.uploads >= self._limits.tenant_uploads:
            raise RouterError(
                "tenant_limit",
                f"A tenant may have {self._limits.tenant_uploads:,} uploads and submits in "
                "progress. Send fewer at once.",
            )
        # Read before Redis is, so that a submit that ends meanwhile is not missed by both.
        ahead = quota.submits
        quota.uploads += 1
        quota.submits += opens_job
        try:
            if stores:
                quota.held = await read_holdings(self._redis, tenant, quota.held)
                quota.check_stored_bytes()
            if opens_job and quota.held.open_jobs + ahead >= self._limits.tenant_open_jobs:
                raise RouterError(
                    "tenant_limit",
                    f"A tenant may have {self._limits.tenant_open_jobs:,} open jobs and background "
                    "responses. Wait until some have ended, or cancel some.",
                    retry_after=10,
                )
            await quota.pace()
            yield
        finally:
            quota.uploads -= 1
            quota.submits -= opens_job
