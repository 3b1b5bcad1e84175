"""Makes jobs. A job exists once its manifest is in the blob store."""

import asyncio
import hashlib
import math
from collections.abc import AsyncIterable, Mapping
from dataclasses import dataclass, field

import msgspec

from crossdock_backends.routes import PATHS
from crossdock_router import limits
from crossdock_router.background import Alarm
from crossdock_router.calls.hints import Hints
from crossdock_router.errors import RouterError, StoreUnavailable, invalid
from crossdock_router.jobs.bounds import headers_to_keep
from crossdock_router.jobs.intake.checker import Checker
from crossdock_router.jobs.storage.files import File, Files
from crossdock_router.jobs.storage.queue import Queue
from crossdock_router.jobs.storage.quotas import Quotas
from crossdock_router.jobs.storage.records import IdempotencyRecord, Job, Plan, Reading, Submission
from crossdock_router.jobs.storage.spool import Spool
from crossdock_router.jobs.upkeep.recovery import Recovery
from crossdock_router.policy.live import LivePolicy
from crossdock_router.store import clock, keys
from crossdock_router.store.blobs import Blobs
from crossdock_router.store.pairing import Pairing


@dataclass(frozen=True)
class JobSpec:
    """The options of a submit, from either edge."""

    tenant: str
    hints: Hints
    reading: Reading = field(default_factory=Reading)
    filename: str = ""
    idempotency_key: str = ""
    dry_run: bool = False
    kind: str = "batch"
    previous_response: str | None = None
    retry_of: str | None = None
    output_seconds: int | None = None
    table_bytes: int = 0
    headers: Mapping[str, str] = field(default_factory=dict)
    max_usd: float | None = None
    reuse: str = ""
    """As the caller named it. `source` is that job, once it has been found."""
    source: Job | None = None


def check_max_usd(usd: float) -> float:
    if not (math.isfinite(usd) and usd > 0):
        raise invalid("max_usd must be a number above zero.", "max_usd")
    return usd


@dataclass(eq=False)
class Submitter:
    """The path of a submit: admit, spool, check, store and enqueue."""

    _live: LivePolicy
    _pairing: Pairing
    _blobs: Blobs
    _queue: Queue
    _files: Files
    _spool: Spool
    _quotas: Quotas
    _checker: Checker
    _recovery: Recovery
    _news: Alarm

    async def submit(self, spec: JobSpec, chunks: AsyncIterable[bytes]) -> Job:
        """Checks the whole file first, so a refused job leaves nothing behind."""
        if not spec.dry_run:
            await self._pairing.check()  # fail before the upload, not after it
        is_new = not (spec.dry_run or await self._is_repeat(spec))
        async with (
            self._quotas.admit(spec.tenant, opens_job=is_new, stores=is_new),
            self._spool.hold(chunks, spec.tenant, is_new) as upload,
        ):
            if earlier := await self._earlier(spec, upload.sha256):
                return earlier
            if spec.table_bytes:
                upload = await asyncio.to_thread(upload.without_table, spec.table_bytes)
            draft = self._submission(spec, keys.new_id())
            plan = await self._checker.check(draft, upload)
            if spec.dry_run:
                return Job(draft, plan)
            job_id = await self._reserve_id(spec, upload.sha256, draft.id)
            submission = msgspec.structs.replace(
                draft, id=job_id, input_file_id=job_id, endpoint=PATHS[plan.parts[0].route]
            )
            if spec.kind == "batch":
                file = File(
                    id=job_id,
                    tenant=spec.tenant,
                    created_at=draft.created_at,
                    filename=draft.filename or "input.jsonl",
                    purpose="batch",
                    size=upload.size,
                )
                await self._files.store(file, upload)
            return await self._add(submission, await self._checker.store(job_id, upload, plan))

    async def submit_stored(self, spec: JobSpec, file: File, endpoint: str) -> Job:
        """Submits an uploaded file. The job starts as `validating`, and any replica checks it."""
        if file.job is not None:
            raise invalid("That file holds a job's results, not requests.", "input_file_id")
        await self._pairing.check()
        if earlier := await self._earlier(spec, file.id):
            return earlier
        async with self._quotas.admit(spec.tenant, opens_job=True):
            draft = self._submission(spec, keys.new_id())
            job_id = await self._reserve_id(spec, file.id, draft.id)
            submission = msgspec.structs.replace(
                draft, id=job_id, input_file_id=file.id, endpoint=endpoint
            )
            return await self._add(submission, None)

    def _submission(self, spec: JobSpec, job_id: str) -> Submission:
        key, live, source = spec.idempotency_key, self._live.current, spec.source
        # An eval's answers come from one pool, so the new lines go where the reused ones ran.
        pool = source.plan.pool if source and source.plan and source.plan.eval else None
        return Submission(
            id=job_id,
            kind=spec.kind,
            previous_response=spec.previous_response,
            tenant=spec.tenant,
            created_at=clock.now(),
            window=spec.hints.deadline or live.policy.lanes.batch.deadline,
            input_file_id=job_id,
            filename=spec.filename[: limits.NAME_CHARS],
            reading=spec.reading,
            labels=spec.hints.labels,
            eval=spec.hints.eval,
            pool=spec.hints.pool or pool,
            reuse_of=source.id if source else None,
            max_usd=None if spec.max_usd is None else check_max_usd(spec.max_usd),
            resume=spec.hints.resume,
            revision=spec.hints.revision,
            retry_of=spec.retry_of,
            idempotency_blob=keys.idempotency_blob(spec.tenant, key) if key else None,
            output_seconds=spec.output_seconds,
            headers=headers_to_keep(live, spec.headers),
        )

    async def _add(self, submission: Submission, plan: Plan | None) -> Job:
        job = Job(await self._blobs.settle(keys.job_manifest(submission.id), submission), plan)
        try:
            await self._queue.add(job)
        except StoreUnavailable:  # the job exists now, and an error would invite a second copy
            self._recovery.unqueued.add(job.id)
        self._news.ring()
        return job

    async def _is_repeat(self, spec: JobSpec) -> bool:
        """Returns whether the idempotency key has made a job. Limits do not apply to a repeat."""
        record = await self._record_of_key(spec)
        return record is not None and await self._recovery.find(record.job) is not None

    async def _record_of_key(self, spec: JobSpec) -> IdempotencyRecord | None:
        if not spec.idempotency_key or spec.dry_run:
            return None
        path = keys.idempotency_blob(spec.tenant, spec.idempotency_key)
        return await self._blobs.get_record(path, IdempotencyRecord)

    async def _earlier(self, spec: JobSpec, content: str) -> Job | None:
        record = await self._record_of_key(spec)
        job = await self._recovery.find(_same_job(record, spec, content)) if record else None
        # Stored fingerprints do not cover this option, so the job itself is compared.
        if job and job.submission.resume != spec.hints.resume:
            raise _other_job(job.id)
        return job

    async def _reserve_id(self, spec: JobSpec, content: str, job_id: str) -> str:
        """Returns the job's id. Submits with the same idempotency key get the same id."""
        if not spec.idempotency_key:
            return job_id
        path = keys.idempotency_blob(spec.tenant, spec.idempotency_key)
        record = IdempotencyRecord(keys.FORMAT, job_id, _fingerprint(spec, content))
        return _same_job(await self._blobs.settle(path, record), spec, content)


def _fingerprint(spec: JobSpec, content: str) -> str:
    hints = spec.hints
    asked = [content, spec.reading, hints.labels, hints.eval, hints.pool]
    if spec.output_seconds:  # only if set, so that stored fingerprints still match
        asked.append(spec.output_seconds)
    if spec.reuse or spec.max_usd or hints.revision:
        asked += [spec.reuse, spec.max_usd, hints.revision]
    return hashlib.sha256(msgspec.json.encode(asked, order="sorted")).hexdigest()


def _same_job(record: IdempotencyRecord, spec: JobSpec, content: str) -> str:
    if record.fingerprint != _fingerprint(spec, content):
        raise _other_job(record.job)
    return record.job


def _other_job(job_id: str) -> RouterError:
    message = f"This idempotency key made batch_{job_id} from another file or other options."
    return RouterError("conflict", message)
