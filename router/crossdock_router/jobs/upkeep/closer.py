"""Ends jobs. The first end record written to the blob store is the job's only final status."""

import dataclasses
import time
from dataclasses import dataclass

from crossdock_router.jobs.storage.archive import Archive
from crossdock_router.jobs.storage.files import File, Files
from crossdock_router.jobs.storage.queue import Queue
from crossdock_router.jobs.storage.records import End, Job, Plan, Stop
from crossdock_router.jobs.storage.results import error_file_bytes, sizes_are_exact
from crossdock_router.jobs.storage.segments import Segments
from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs
from crossdock_router.store.locks import try_lock
from crossdock_router.store.redis import Redis


@dataclass(eq=False)
class Closer:
    _redis: Redis
    _blobs: Blobs
    _archive: Archive
    _queue: Queue
    _segments: Segments
    _files: Files

    @staticmethod
    def is_due(job: Job) -> bool:
        if job.stop:
            return not job.leased  # holders first record what they have
        return job.plan is not None and (not job.lines_left or time.time() > job.deadline_at)

    async def stop(self, job_id: str, status: str) -> None:
        stop = await self._blobs.settle(keys.job_stop(job_id), Stop(time.time(), status))
        await self._queue.set(job_id, stop=stop)

    async def close(self, job: Job) -> bool:
        """Takes a due job one step toward its end. False if it did not."""
        async with try_lock(self._redis, f"close:{job.id}") as ours:
            if not ours:
                return False
            counted, progress = await self._queue.get_with_progress(job.id)
            if counted is None or counted.end:
                return True
            # An end is for good, and Redis may have lost a cancel or a later deadline.
            if counted.plan and not counted.lines_left:
                stored = await self._archive.read_stop(counted)
            else:
                stored = await self._archive.read(job.id, counted)
            if stored is None:
                return False
            job = dataclasses.replace(stored, totals=counted.totals, ranges=counted.ranges)
            if job.end:
                await self.publish(job, job.end)
            elif not self.is_due(job):
                await self._queue.set(job.id, control=job.control, stop=job.stop)
                return False
            elif job.plan is None:
                await self.settle_plan(job, Plan.without_lines([]))
            elif not job.lines_left:
                await self._end(job, self._end_record(job, progress))
            elif job.stop is None:
                await self.stop(job.id, "expired")
            else:
                # Readers hold back from here on, so every result that one has seen is counted.
                await self._archive.seal(job.id)
                progress, totals = await self._segments.tally(job.id, progress, job.totals)
                job = dataclasses.replace(job, totals=totals)
                await self._end(job, self._end_record(job, progress))
            return True

    async def settle_plan(self, job: Job, plan: Plan) -> None:
        """The first verdict on a job's file stands. One without lines ends the job."""
        plan = await self._blobs.settle(keys.job_plan(job.id), plan)
        if plan.parts:
            await self._queue.set(job.id, plan=plan)
            await self._queue.count(dataclasses.replace(job, plan=plan))
        elif plan.problems:
            await self._end(job, End(at=time.time(), status="failed", problems=plan.problems))
        elif stop := await self._archive.stop(job.id):
            await self._end(job, End(at=time.time(), status=stop.status))

    async def publish(self, job: Job, end: End) -> None:
        """Makes a settled end known: first its files, then its status."""
        life = job.submission.output_seconds
        for file_id, successes in ((end.output_file_id, True), (end.error_file_id, False)):
            if file_id is not None:
                file = File(
                    id=file_id,
                    tenant=job.submission.tenant,
                    created_at=end.at,
                    filename=f"{job.public_id}_{'output' if successes else 'error'}.jsonl",
                    purpose="batch_output",
                    size=end.totals["completed_bytes"] if successes else error_file_bytes(job, end),
                    expires_at=end.at + life if life else None,
                    job=job.id,
                    successes=successes,
                    size_is_exact=sizes_are_exact(job, end),
                )
                await self._files.add(file)
        await self._queue.end(job, end)

    async def _end(self, job: Job, end: End) -> None:
        if job.lines_left or job.total > 1:  # the holder of a lone line has removed its own
            await self._blobs.delete_folder(keys.job_partials(job.id))
        await self.publish(job, await self._blobs.settle(keys.job_end(job.id), end))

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
