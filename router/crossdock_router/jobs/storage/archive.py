"""A job's records in the blob store. Each is written once, and the first writer's stands."""

import asyncio
import dataclasses

import msgspec

from crossdock_router.jobs.storage.records import Control, End, Job, Plan, Stop, Submission
from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs


async def stored_ids(blobs: Blobs, folder: str) -> list[str]:
    names = (name.removesuffix(".json") for name in await blobs.names(folder))
    return sorted(filter(keys.is_id, names), reverse=True)


class Archive:
    """The reader and writer of jobs' records in the blob store."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    async def read(self, job_id: str, known: Job | None = None) -> Job | None:
        """Returns the job without its progress, which lies in its segments."""
        # The end is written last and the manifest is removed first. So in this order, a job that
        # ends or is removed meanwhile never shows with records missing.
        end = await self.end(job_id)
        plan, control, stop = await asyncio.gather(
            self._blobs.get_record(keys.job_plan(job_id), Plan),
            self._latest_control(job_id, known.control if known else None),
            self.stop(job_id),
        )
        submission = await self._blobs.get_record(keys.job_manifest(job_id), Submission)
        if submission is None:
            return None
        return Job(submission, plan if plan and plan.parts else None, control, stop, end)

    async def read_stop(self, known: Job) -> Job | None:
        """A cheaper `read` for a job with no line left, whose status only a cancel can change."""
        stop = await self.stop(known.id)
        exists = await self._blobs.get(keys.job_manifest(known.id)) is not None
        return dataclasses.replace(known, stop=stop) if exists else None

    async def end(self, job_id: str) -> End | None:
        return await self._blobs.get_record(keys.job_end(job_id), End)

    async def stop(self, job_id: str) -> Stop | None:
        return await self._blobs.get_record(keys.job_stop(job_id), Stop)

    async def add_control(self, job_id: str, control: Control) -> bool:
        """Returns False if another change took this revision first."""
        path = keys.job_control(job_id, control.revision)
        return await self._blobs.settle(path, control) == control

    async def seal(self, job_id: str) -> None:
        """Records that the segments are being counted for the last time."""
        await self._blobs.create(keys.job_seal(job_id), msgspec.json.encode({}))

    async def is_sealed(self, job_id: str) -> bool:
        return await self._blobs.get(keys.job_seal(job_id)) is not None

    async def _latest_control(self, job_id: str, latest: Control | None) -> Control | None:
        while later := await self._blobs.get_record(
            keys.job_control(job_id, latest.revision + 1 if latest else 1), Control
        ):
            latest = later
        return latest
