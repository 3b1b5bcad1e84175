"""Ends jobs. The first end record written to the blob store is the job's only final status."""

import time

from crossdock_router.jobs.files import File, Files
from crossdock_router.jobs.queue import Queue
from crossdock_router.jobs.records import End, Job, Problem, Stop
from crossdock_router.jobs.results import error_file_bytes
from crossdock_router.jobs.segments import Segments
from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs
from crossdock_router.store.redis import Redis
from crossdock_router.store.turns import take_turn


class Closer:
    def __init__(
        self, redis: Redis, blobs: Blobs, queue: Queue, segments: Segments, files: Files
    ) -> None:
        self._redis = redis
        self._blobs = blobs
        self._queue = queue
        self._segments = segments
        self._files = files

    @staticmethod
    def is_due(job: Job) -> bool:
        if job.stop:
            return not job.leased  # holders first record what they have
        return not job.lines_left or time.time() > job.deadline_at

    async def stop(self, job_id: str, status: str) -> None:
        stop = await self._blobs.settle(
            keys.job_blob(job_id, "stop.json"), Stop(time.time(), status)
        )
        await self._queue.set(job_id, stop=stop)

    async def close(self, job: Job) -> bool:
        """Takes a due job one step toward its end. False if another replica is at it."""
        async with take_turn(self._redis, f"close:{job.id}") as ours:
            if not ours:
                return False
            latest = await self._queue.get(job.id)
            if latest is None or latest.end or not self.is_due(latest):
                return True
            if latest.stop is None and latest.lines_left:
                await self.stop(job.id, "expired")
                return True
            if latest.lines_left:
                await self._segments.commit_all(job.id)
            await self._queue.seal(job.id)
            progress = await self._queue.progress(job.id)
            sealed = await self._queue.get(job.id)
            if sealed and not sealed.end and (sealed.stop or not sealed.lines_left):
                await self._end(sealed, self._end_record(sealed, progress))
            return True

    async def fail(self, job: Job, problems: list[Problem]) -> None:
        await self._end(job, End(at=time.time(), status="failed", problems=problems))

    async def publish(self, job: Job, end: End) -> None:
        """Makes a settled end known: first its files, then its status."""
        for file_id, successes in ((end.output_file_id, True), (end.error_file_id, False)):
            if file_id is not None:
                file = File(
                    id=file_id,
                    tenant=job.submission.tenant,
                    created_at=end.at,
                    filename=f"{job.public_id}_{'output' if successes else 'error'}.jsonl",
                    purpose="batch_output",
                    size=end.totals["completed_bytes"] if successes else error_file_bytes(job, end),
                    job=job.id,
                    successes=successes,
                )
                await self._files.add(file)
        await self._queue.end(job.id, len(job.plan.parts) if job.plan else 0, end)

    async def _end(self, job: Job, end: End) -> None:
        await self.publish(job, await self._blobs.settle(keys.job_blob(job.id, "end.json"), end))

    @staticmethod
    def _end_record(job: Job, progress: bytes) -> End:
        status = job.stop.status if job.stop else "completed"
        has_files = job.submission.kind == "batch"
        return End(
            at=time.time(),
            status="completed" if status == "expired" and not job.lines_left else status,
            totals=job.totals,
            progress=progress,
            output_file_id=keys.new_id() if has_files and job.completed else None,
            error_file_id=keys.new_id() if has_files and job.completed < job.total else None,
        )
