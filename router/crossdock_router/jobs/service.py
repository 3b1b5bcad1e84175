"""What callers can do with a job that exists. Both edges use it, so a job is the same in each."""

import asyncio
import re
from collections.abc import AsyncIterator, Container
from dataclasses import dataclass, replace

import msgspec

from crossdock_backends.routes import PATHS
from crossdock_router.background import Alarm
from crossdock_router.calls.hints import Hints
from crossdock_router.errors import RouterError, invalid
from crossdock_router.jobs.intake.submitter import JobSpec, Submitter, check_max_usd
from crossdock_router.jobs.storage.archive import Archive
from crossdock_router.jobs.storage.files import page_of_ids
from crossdock_router.jobs.storage.queue import Queue
from crossdock_router.jobs.storage.records import Control, Job, Reading, escape_separators
from crossdock_router.jobs.storage.results import Results
from crossdock_router.jobs.upkeep.closer import Closer
from crossdock_router.jobs.upkeep.recovery import Recovery
from crossdock_router.policy.tenants import Caller
from crossdock_router.store import clock, keys
from crossdock_router.store.blobs import Blobs
from crossdock_router.store.pairing import Pairing
from crossdock_router.store.redis import Redis

_WATCH_SECONDS = 0.2
_NOUNS = {"batch": ("batch_", "job"), "response": ("resp_", "stored response")}


def _no_such(public_id: str, kind: str) -> RouterError:
    return RouterError("not_found", f"There is no {_NOUNS[kind][1]} {public_id[:80]!r}.")


def _our_id(public_id: str, kind: str = "batch") -> str:
    job_id = public_id.strip().removeprefix(_NOUNS[kind][0])
    if not keys.is_id(job_id):
        raise _no_such(public_id, kind)
    return job_id


@dataclass(eq=False)
class Jobs:
    """The operations on existing jobs: get, list, watch, cancel, pause and retry."""

    _redis: Redis
    _blobs: Blobs
    _pairing: Pairing
    _archive: Archive
    _queue: Queue
    _results: Results
    _submitter: Submitter
    _closer: Closer
    _recovery: Recovery
    _news: Alarm

    def __post_init__(self) -> None:
        self.closing = False

    async def get(self, caller: Caller, public_id: str, kind: str = "batch") -> Job:
        job_id = (
            await self._whole_id(caller, public_id) if kind == "batch" else _our_id(public_id, kind)
        )
        job = await self._recovery.find(job_id)
        if job is None or job.submission.kind != kind or not caller.owns(job.submission.tenant):
            raise _no_such(public_id, kind)
        return job

    async def table(self, job: Job) -> AsyncIterator[bytes]:
        async for chunk in self._blobs.read(
            keys.job_blob(job.id, "table"), job.plan.table_bytes if job.plan else 0
        ):
            yield chunk

    async def _whole_id(self, caller: Caller, public_id: str) -> str:
        prefix = public_id.strip().removeprefix("batch_")
        if not re.fullmatch("[0-9a-f]{1,31}", prefix):
            return _our_id(public_id)
        ids = await page_of_ids(self._redis, "jobs", caller, prefix, 3, newest_first=False)
        found = [each for each in ids if each.startswith(prefix)]
        if len(found) > 1:
            some = ", ".join(f"batch_{each}" for each in found)
            raise invalid(f"Several jobs' ids start with {public_id!r}, such as {some}.", "id")
        return found[0] if found else _our_id(public_id)

    async def page(self, caller: Caller, after: str, limit: int) -> tuple[list[Job], bool]:
        """Returns a page of jobs, newest first, and whether there are more."""
        cursor = _our_id(after) if after else None
        ids = await page_of_ids(self._redis, "jobs", caller, cursor, limit + 1)
        return list(filter(None, await self._queue.get_many(ids[:limit]))), len(ids) > limit

    async def others(
        self, caller: Caller, known: Container[str], start: int, stop: int
    ) -> list[Job]:
        """Returns a slice of the jobs that are not `known`, newest first."""
        ids: list[str] = []
        cursor = None
        while len(ids) < stop and (
            page := await page_of_ids(self._redis, "jobs", caller, cursor, 500)
        ):
            ids += (job_id for job_id in page if job_id not in known)
            cursor = page[-1]
        return list(filter(None, await self._queue.get_many(ids[start:stop])))

    async def watch(self, caller: Caller, public_id: str) -> AsyncIterator[Job]:
        while not (job := await self.get(caller, public_id)).end:
            public_id = job.public_id  # a later job may share its prefix
            yield job
            await asyncio.sleep(_WATCH_SECONDS)
            if self.closing:
                raise RouterError("unavailable", "This router is stopping. Watch the job again.")
        yield job

    async def cancel(self, caller: Caller, public_id: str, kind: str = "batch") -> Job:
        """A job that has already ended, or has no line left to run, is returned as it is."""
        job = await self.get(caller, public_id, kind)
        if job.status in ("validating", "in_progress"):
            await self._pairing.check()
            await self._closer.stop(job, "cancelled")
            await self._recovery.refresh(job.id)  # it may have ended without Redis knowing
            self._news.ring()
        return await self.get(caller, job.public_id, kind)

    async def with_source(self, spec: JobSpec) -> JobSpec:
        """Finds the job that a submit wants to reuse. Even an admin may reuse only its own."""
        if not spec.reuse:
            return spec
        owner = Caller(spec.tenant, False, False)
        if spec.reuse != "latest":
            return replace(spec, source=await self._get_ended(owner, spec.reuse))
        after, has_more = "", True
        while has_more:
            jobs, has_more = await self.page(owner, after, 100)
            for job in jobs:
                is_whole = job.end and job.completed and job.plan and not job.plan.sample
                is_like = job.submission.labels == spec.hints.labels and not job.submission.retry_of
                if is_whole and is_like:
                    return replace(spec, source=job)
            after, has_more = jobs[-1].id if jobs else "", has_more and bool(jobs)
        return spec

    async def pause(self, caller: Caller, public_id: str, paused: bool) -> Job:
        return await self._control(caller, public_id, paused=paused)

    async def update(
        self, caller: Caller, public_id: str, deadline: float | None, max_usd: float | None
    ) -> Job:
        changes: dict[str, float] = {}
        if deadline is not None:
            changes["deadline_at"] = clock.now() + deadline
        if max_usd is not None:
            changes["max_usd"] = check_max_usd(max_usd)
        if not changes:
            raise invalid("Give the new deadline or max_usd.", "deadline")
        return await self._control(caller, public_id, **changes)

    async def _control(self, caller: Caller, public_id: str, **changes: object) -> Job:
        known = await self.get(caller, public_id)
        await self._pairing.check()
        while True:
            job = await self._archive.read(known.id, known) or known
            if job.end or job.stop:
                raise RouterError("conflict", f"{job.public_id} is {job.status} and cannot change.")
            last = job.control or Control(0, job.deadline_at, False, job.max_usd)
            control = msgspec.structs.replace(last, revision=last.revision + 1, **changes)
            if await self._archive.add_control(job.id, control):
                break
        await self._queue.update(replace(job, control=control))
        self._news.ring()
        return await self.get(caller, job.public_id)

    async def retry(self, caller: Caller, public_id: str, deadline: float | None) -> Job:
        job = await self._get_ended(caller, public_id)
        if job.plan is None or not job.failed:
            raise RouterError("conflict", f"{job.public_id} has no failed line to retry.")
        first, asked = job.submission, job.submission.reading
        hints = Hints(
            pool=job.plan.pool,
            labels=first.labels,
            eval=job.plan.eval,
            deadline=deadline or first.window,
            resume=first.resume,
            revision=first.revision,
        )
        spec = JobSpec(
            first.tenant,
            hints,
            # The lines already have these fields, but a table of results needs the job's schema.
            Reading(
                body_json=asked.body_json,
                max_tokens=asked.max_tokens,
                temperature=asked.temperature,
            ),
            f"{job.public_id}_retry.jsonl",
            retry_of=job.id,
            output_seconds=first.output_seconds,
            headers=first.headers,
            max_usd=job.max_usd,
        )
        return await self._submitter.submit(spec, self._failed_lines(job))

    async def _get_ended(self, caller: Caller, public_id: str) -> Job:
        job = await self.get(caller, public_id)
        if job.end is None:
            raise RouterError("conflict", f"{job.public_id} is {job.status}; wait or cancel it.")
        return job

    async def _failed_lines(self, job: Job) -> AsyncIterator[bytes]:
        """Yields a job file of the lines that did not succeed, in their original order."""
        async for paired in self._results.with_lines(job):
            for part, line, result in paired:
                if not result.ok:
                    entry = {
                        "custom_id": line.custom_id,
                        "url": PATHS[part.route],
                        "body": line.body,
                    }
                    yield escape_separators(msgspec.json.encode({"method": "POST"} | entry)) + b"\n"
