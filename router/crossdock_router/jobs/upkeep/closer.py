"""Ends jobs. The first end record written to the blob store is the job's only final status."""

import dataclasses
from dataclasses import dataclass

from crossdock_router.jobs.storage.archive import Archive
from crossdock_router.jobs.storage.bad_ends import note_if_bad
from crossdock_router.jobs.storage.files import Files
from crossdock_router.jobs.storage.queue import Queue
from crossdock_router.jobs.storage.records import End, Job, Plan, Stop
from crossdock_router.jobs.storage.results import result_files
from crossdock_router.jobs.storage.segments import Segments
from crossdock_router.jobs.upkeep.webhooks import Webhooks
from crossdock_router.store import clock, keys
from crossdock_router.store.blobs import Blobs
from crossdock_router.store.locks import try_lock
from crossdock_router.store.redis import Redis


@dataclass(eq=False)
class Closer:
    """The steps that take a finished, cancelled or expired job to its final status."""

    _redis: Redis
    _blobs: Blobs
    _archive: Archive
    _queue: Queue
    _segments: Segments
    _files: Files
    _webhooks: Webhooks

    @staticmethod
    def is_due(job: Job) -> bool:
        if job.stop:
            return not job.leased  # Lease holders first record their results.
        return job.plan is not None and (not job.lines_left or clock.now() > job.deadline_at)

    async def stop(self, job: Job, status: str) -> None:
        stop = await self._blobs.settle(keys.job_stop(job.id), Stop(clock.now(), status))
        await self._queue.update(dataclasses.replace(job, stop=stop))

    async def close(self, job: Job) -> bool:
        """Takes a due job one step toward its end. Returns whether it took one."""
        if job.final_progress and not job.lines_left:
            # This replica finished the job and has its totals, so it needs no lock and no read.
            if stored := await self._archive.read_stop(job):
                await self._end(stored, self._end_record(stored, job.final_progress))
            return stored is not None
        async with try_lock(self._redis, f"close:{job.id}") as ours:
            if not ours:
                return False
            counted, progress = await self._queue.get_with_progress(job.id)
            if counted is None or counted.end:
                return True
            # An end is final, and Redis may have lost a cancel or a later deadline.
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
                await self._queue.update(job)
                return False
            elif job.plan is None:
                await self.settle_plan(job, Plan.without_lines([]))
            elif not job.lines_left:
                await self._end(job, self._end_record(job, progress))
            elif job.stop is None:
                await self.stop(job, "expired")
            else:
                # Readers hold back from here on, so every result that one has seen is counted.
                await self._archive.seal(job.id)
                progress, totals = await self._segments.tally(job.id, progress, job.totals)
                job = dataclasses.replace(job, totals=totals)
                await self._end(job, self._end_record(job, progress))
            return True

    async def settle_plan(self, job: Job, plan: Plan) -> None:
        """Stores the job's plan, unless it has one. A plan without lines ends the job."""
        plan = await self._blobs.settle(keys.job_plan(job.id), plan)
        if plan.parts:
            await self._queue.update(dataclasses.replace(job, plan=plan))
        elif plan.problems:
            await self._end(job, End(at=clock.now(), status="failed", problems=plan.problems))
        elif stop := await self._archive.stop(job.id):
            await self._end(job, End(at=clock.now(), status=stop.status))

    async def publish(self, job: Job, end: End) -> None:
        """Lists an ended job's result files, and then gives Redis its final status."""
        for file in result_files(job, end):
            await self._files.add(file)
        await note_if_bad(self._redis, job, end)
        await self._queue.end(job, end)

    async def _end(self, job: Job, end: End) -> None:
        if job.lines_left or job.total > 1:  # the holder of a lone line has removed its own
            await self._blobs.delete_folder(keys.job_partials(job.id))
        await self._webhooks.expect(job)
        await self.publish(job, await self._blobs.settle(keys.job_end(job.id), end))

    @staticmethod
    def _end_record(job: Job, progress: bytes) -> End:
        status = job.stop.status if job.stop else "completed"
        has_files = job.submission.kind == "batch"
        return End(
            at=clock.now(),
            status="completed" if status == "expired" and not job.lines_left else status,
            totals=job.totals,
            progress=progress,
            output_file_id=keys.new_id() if has_files and job.completed else None,
            error_file_id=keys.new_id() if has_files and job.completed < job.total else None,
        )
