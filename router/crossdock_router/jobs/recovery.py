"""Rebuilds Redis from the blob store, after a restart, a failover or the loss of all its data."""

import re
from typing import Any

import structlog

from crossdock_router.jobs.closer import Closer
from crossdock_router.jobs.files import Files
from crossdock_router.jobs.queue import Queue
from crossdock_router.jobs.records import RECORDS, Job, Submission
from crossdock_router.jobs.segments import Segments
from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs
from crossdock_router.store.pairing import Pairing
from crossdock_router.store.redis import Redis
from crossdock_router.store.turns import take_turn

log = structlog.get_logger()

CHECK_SECONDS = 1.0


async def stored_ids(blobs: Blobs, folder: str) -> list[str]:
    names = (name.removesuffix(".json") for name in await blobs.names(folder))
    return sorted(filter(keys.is_id, names), reverse=True)


class Recovery:
    def __init__(
        self,
        redis: Redis,
        blobs: Blobs,
        pairing: Pairing,
        queue: Queue,
        segments: Segments,
        files: Files,
        closer: Closer,
    ) -> None:
        self._redis = redis
        self._blobs = blobs
        self._pairing = pairing
        self._queue = queue
        self._segments = segments
        self._files = files
        self._closer = closer

    async def check(self) -> None:
        """Recovers once for each Redis process, since a new one may have missed writes."""
        info, recovered_on = await self._redis.commands(
            [("INFO", "replication"), ("GET", keys.RECOVERED_ON)]
        )
        found = re.search(rb"master_replid:(\w+)", info)
        process = found[1] if found else b"unknown"
        if recovered_on == process:
            return
        await self._pairing.check()
        async with take_turn(self._redis, "recover") as ours:
            if ours:
                # If Redis is emptied again meanwhile, this goes too, and the work is redone.
                await self._redis.command("SET", keys.RECOVERED_ON, "under way")
                await self.recover()
                await self._redis.command("SET", keys.RECOVERED_ON, process, "XX")

    async def recover(self) -> None:
        ids = await stored_ids(self._blobs, keys.JOB_MANIFESTS)
        known = await self._queue.get_many(ids)
        unsettled = [i for i, job in zip(ids, known, strict=True) if job is None or not job.end]
        for job_id in unsettled:
            await self.restore(job_id)
        listed = await self._redis.command("ZRANGE", keys.index("files", None), 0, -1)
        indexed = {file_id.decode() for file_id in listed}
        for file_id in set(await stored_ids(self._blobs, keys.FILE_MANIFESTS)) - indexed:
            if file := await self._files.find(file_id):
                await self._files.index(file)
        if unsettled:
            log.info("jobs_recovered", jobs=len(unsettled))

    async def restore(self, job_id: str) -> Job | None:
        submission = await self._blobs.get_record(keys.job_manifest(job_id), Submission)
        if submission is None:
            return None
        records: dict[str, Any] = {
            name: await self._blobs.get_record(keys.job_blob(job_id, f"{name}.json"), kind)
            for name, kind in RECORDS.items()
        }
        end = records.pop("end")
        # Sealed from the start, a job that has ended cannot be leased or gain a result.
        seal = True if end else None
        await self._queue.add(submission, **records, sealed=seal)
        await self._queue.set(job_id, **records, sealed=seal)
        if end:
            await self._closer.publish(Job(submission, **records), end)
        else:
            await self._segments.commit_all(job_id)
        return await self._queue.get(job_id)
