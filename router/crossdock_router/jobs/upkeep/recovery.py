"""Brings Redis in line with the blob store.

Redis falls behind when it restarts, fails over or is emptied, and when a router dies between
writing a blob and telling Redis. The first kind is noticed at once, the second by regular rounds.
A round looks at a bounded number of open jobs, so with many it takes several to see them all.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

import structlog

from crossdock_router.background import Background, for_each
from crossdock_router.errors import StoreUnavailable
from crossdock_router.jobs.storage.archive import Archive, stored_ids
from crossdock_router.jobs.storage.files import Files
from crossdock_router.jobs.storage.queue import Queue
from crossdock_router.jobs.storage.records import Job
from crossdock_router.jobs.storage.segments import Segments
from crossdock_router.jobs.upkeep.closer import Closer
from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs, Damaged, skipping_damaged
from crossdock_router.store.locks import try_lock
from crossdock_router.store.pairing import Pairing
from crossdock_router.store.redis import TIMEOUT_SECONDS, Redis, info_field

log = structlog.get_logger()

CHECK_SECONDS = 1.0
ROUND_SECONDS = 20
# With many jobs, listings of the store grow further apart, to take at most this share of the time.
_LISTING_DUTY = 0.001
_MAX_LISTING_INTERVAL = 3600
_JOBS_AT_ONCE = 8
_JOBS_PER_ROUND = 100


@dataclass(eq=False)
class Recovery:
    """The repair of what Redis lacks, from the blob store."""

    _redis: Redis
    _blobs: Blobs
    _pairing: Pairing
    _archive: Archive
    _queue: Queue
    _segments: Segments
    _files: Files
    _closer: Closer
    _background: Background

    def __post_init__(self) -> None:
        self._rebuilds: dict[str, asyncio.Task[None]] = {}
        self._unseen: list[str] = []
        self._listing_due = 0.0
        self.unqueued: set[str] = set()
        """Jobs that this replica has stored but could not add to Redis."""

    async def check(self) -> None:
        """Runs a round if one is due, or if this Redis process has not had one."""
        info, (recovered_on, is_recent, counted) = await self._redis.commands(
            [
                ("INFO", "replication"),
                ("MGET", keys.RECOVERED_ON, keys.RECOVERY_DONE, keys.HOLDINGS_COUNTED),
            ]
        )
        for job_id in list(self.unqueued):
            with contextlib.suppress(Damaged):
                await self._rebuild_once(job_id)
                await self._files.refresh(job_id)
            self.unqueued.discard(job_id)
        process = info_field(info, "master_replid").encode()
        is_new = recovered_on != process
        if is_recent and counted and not is_new:
            return
        await self._pairing.check()
        async with try_lock(self._redis, "recover") as ours:
            if not ours:
                return
            if is_new:
                await self._warn_of_eviction()
                # If Redis is emptied again meanwhile, this goes too, and the work is redone.
                await self._redis.command("SET", keys.RECOVERED_ON, "under way")
                await self._redis.command("DEL", keys.HOLDINGS_COUNTED)
            await self.run_round(recount=is_new)
            await self._redis.commands(
                [
                    ("SET", keys.RECOVERED_ON, process, "XX"),
                    ("SET", keys.HOLDINGS_COUNTED, 1),
                    ("SET", keys.RECOVERY_DONE, 1, "EX", ROUND_SECONDS),
                ]
            )

    async def has_finished(self) -> bool:
        """False while a Redis that has lost its data may still lack jobs."""
        return await self._redis.command("GET", keys.RECOVERED_ON) not in (None, b"under way")

    async def run_round(self, recount: bool) -> None:
        """Compares open jobs with their blobs. `recount` also looks for uncounted results."""
        if recount or not self._unseen:
            self._unseen = await self._queue.active()
        count = len(self._unseen) if recount else _JOBS_PER_ROUND
        turn, self._unseen = self._unseen[:count], self._unseen[count:]
        await self._each(turn, lambda job_id: self.refresh(job_id, recount))
        started = time.monotonic()
        if recount or started + ROUND_SECONDS > self._listing_due:
            await self._add_missing()
            interval = min((time.monotonic() - started) / _LISTING_DUTY, _MAX_LISTING_INTERVAL)
            self._listing_due = started + interval

    async def _add_missing(self) -> None:
        stored = await stored_ids(self._blobs, keys.JOB_MANIFESTS)
        known = await self._redis.members(keys.ACTIVE_JOBS, stored)
        known |= await self._redis.members(keys.ENDED_JOBS, stored)
        missing = [job_id for job_id in stored if job_id not in known]
        await self._each(missing, self._rebuild_once)
        await self._each(await self._files.out_of_step(), self._files.refresh)
        if missing:
            log.info("jobs_recovered", jobs=len(missing))

    async def find(self, job_id: str) -> Job | None:
        """Returns the job from Redis, rebuilt first if Redis lacks it."""
        if job := await self._queue.get(job_id):
            return job
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await self._rebuild_once(job_id)
        except TimeoutError:
            raise StoreUnavailable("The job is being read back from the blob store.") from None
        if job := await self._queue.get(job_id):
            return job
        if await self._blobs.get(keys.job_manifest(job_id)):
            raise StoreUnavailable("Redis has just lost the job. It will be read back.")
        return None

    async def refresh(self, job_id: str, recount: bool = False) -> None:
        """Gives Redis the records that it lacks of a job that it knows."""
        known = await self._queue.get(job_id)
        if known is None or known.end:
            return
        job = await self._archive.read(job_id, known)
        if job is None:
            await self._queue.forget(known)  # a snapshot of Redis from before its removal
        elif job.end:
            await self._closer.publish(job, job.end)
        else:
            if (job.plan, job.control, job.stop) != (known.plan, known.control, known.stop):
                await self._queue.update(job)
            if recount:
                await self._segments.commit_all(job_id)

    async def _rebuild_once(self, job_id: str) -> None:
        """Rebuilds a job in a task that concurrent callers share, and that outlives them."""
        if job_id not in self._rebuilds:
            task = self._rebuilds[job_id] = self._background.start(self._rebuild(job_id))
            task.add_done_callback(lambda _: self._rebuilds.pop(job_id))
        await asyncio.shield(self._rebuilds[job_id])

    async def _rebuild(self, job_id: str) -> None:
        job = await self._archive.read(job_id)
        if job and job.end:
            await self._closer.publish(job, job.end)
        elif job:
            # It enters Redis with its progress, so that no finished line is leased again.
            progress, totals = await self._segments.tally(job_id, b"", {})
            await self._queue.add(replace(job, totals=totals), progress)
            await self.refresh(job_id)  # it may have been cancelled or paused during the count

    @staticmethod
    async def _each(ids: Sequence[str], step: Callable[[str], Awaitable[None]]) -> None:
        await for_each(ids, skipping_damaged(step), _JOBS_AT_ONCE)

    async def _warn_of_eviction(self) -> None:
        info = await self._redis.command("INFO", "memory")
        limit, policy = (info_field(info, name) for name in ("maxmemory", "maxmemory_policy"))
        # The volatile-* policies evict only keys with an expiry, and those come back by themselves.
        if limit != "0" and policy.startswith("allkeys"):
            hint = "Set maxmemory-policy to noeviction, or to one of the volatile-* policies."
            log.error("redis_may_evict", maxmemory_policy=policy, hint=hint)
