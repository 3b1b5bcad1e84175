"""Removes old jobs and files, and whatever a killed router left behind."""

from dataclasses import dataclass

import structlog

from crossdock_router.jobs.storage.archive import stored_ids
from crossdock_router.jobs.storage.files import Files
from crossdock_router.jobs.storage.queue import Queue
from crossdock_router.jobs.storage.records import IdempotencyRecord, Job
from crossdock_router.jobs.storage.spool import Spool
from crossdock_router.store import clock, keys
from crossdock_router.store.blobs import Blobs
from crossdock_router.store.locks import try_lock
from crossdock_router.store.pairing import Pairing
from crossdock_router.store.redis import Redis

log = structlog.get_logger()

# Longer than any upload, so that nothing still being written looks abandoned.
_ORPHAN_SECONDS = 86400
_WALK_SECONDS = 6 * 3600  # between searches for orphans, which list the whole store


@dataclass(eq=False)
class Retention:
    """The periodic sweep that enforces `--retention`."""

    _seconds: float
    _redis: Redis
    _blobs: Blobs
    _pairing: Pairing
    _queue: Queue
    _files: Files
    _spool: Spool

    def __post_init__(self) -> None:
        self.every = min(600.0, max(1.0, self._seconds / 4))

    async def sweep(self, now: float | None = None) -> None:
        await self._spool.delete_abandoned((now or clock.at_the_earliest()) - _ORPHAN_SECONDS)
        await self._pairing.check()
        now = now or clock.at_the_earliest()
        async with try_lock(self._redis, "retention") as ours:
            if ours:
                old = await self._queue.get_many(
                    await self._queue.ended_before(now - self._seconds)
                )
                for job in filter(None, old):
                    if not job.end or job.end.at + (job.submission.output_seconds or 0) < now:
                        await self.delete_job(job)
                await self._delete_files(now)
                walked_at = float(await self._redis.command("GET", keys.WALKED_AT) or 0)
                if abs(now - walked_at) > _WALK_SECONDS:
                    await self._delete_orphans(now - _ORPHAN_SECONDS)
                    await self._delete_unused_keys(now - _ORPHAN_SECONDS - self._seconds)
                    await self._redis.command("SET", keys.WALKED_AT, now)

    async def delete_job(self, job: Job) -> None:
        # The manifest goes first and Redis last, so a half-deleted job is retried, not revived.
        await self._blobs.delete(keys.job_manifest(job.id))
        if job.submission.idempotency_blob:
            await self._blobs.delete(job.submission.idempotency_blob)
        for file_id in (job.end.output_file_id, job.end.error_file_id) if job.end else ():
            if file_id:
                await self._files.remove(file_id)
        await self._blobs.delete_folder(keys.job_blobs(job.id))
        await self._queue.forget(job)
        log.info("job_removed", job=job.public_id)

    async def _delete_files(self, now: float) -> None:
        if not await self._redis.command("EXISTS", keys.HOLDINGS_COUNTED):
            return  # Redis does not know yet which files are in use
        async for file in self._files.expired(now, self._seconds):
            if not await self._queue.uses_file(file.id):
                await self._files.delete(file)

    async def _delete_orphans(self, before: float) -> None:
        def abandoned(found: list[str], owners: list[str]) -> list[str]:
            strays = filter(keys.is_id, set(found) - set(owners))
            return [our_id for our_id in strays if keys.id_time(our_id) < before]

        folders = await self._blobs.folders(keys.JOB_BLOBS)
        for job_id in abandoned(folders, await stored_ids(self._blobs, keys.JOB_MANIFESTS)):
            if await self._queue.get(job_id) is None:
                await self._blobs.delete_folder(keys.job_blobs(job_id))
        contents = list(await self._blobs.names(keys.FILE_BLOBS))
        for file_id in abandoned(contents, await stored_ids(self._blobs, keys.FILE_MANIFESTS)):
            await self._blobs.delete(keys.file_blob(file_id))
        await self._blobs.delete_abandoned_writes(before)

    async def _delete_unused_keys(self, before: float) -> None:
        """Deletes the idempotency keys of failed submits. The others go with their jobs."""
        for name, written in (await self._blobs.names(keys.IDEMPOTENCY_BLOBS)).items():
            path = f"{keys.IDEMPOTENCY_BLOBS}/{name}"
            record = (
                await self._blobs.get_record(path, IdempotencyRecord) if written < before else None
            )
            if record and await self._blobs.get(keys.job_manifest(record.job)) is None:
                await self._blobs.delete(path)
