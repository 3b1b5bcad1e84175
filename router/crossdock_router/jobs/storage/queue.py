"""Jobs in Redis: their records, cursors and leases. The blob store can rebuild all of it."""

import asyncio
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from crossdock_router.jobs.storage import scripts
from crossdock_router.jobs.storage.holdings import RECORD_BYTES
from crossdock_router.jobs.storage.records import RECORDS, End, Job, SegmentHeader
from crossdock_router.store import keys
from crossdock_router.store.redis import Redis, Script, pairs

_READS_AT_ONCE = 128
_decode_attempts = msgspec.json.Decoder(dict[int, int]).decode


class Changes(NamedTuple):
    """What has happened to the open jobs since a given time. Times are by Redis's clock."""

    at: float
    epoch: bytes
    """Differs from the last value if Redis has lost data."""
    open_jobs: int
    changed_at: dict[str, float]
    """By job id."""
    closed: list[str]


class Grant(NamedTuple):
    """A lease on one range of a job's lines."""

    job_id: str
    part: int
    range_number: int
    token: str
    segments: int
    """The number of result segments that the range already has."""
    attempts: dict[int, int]
    """The failed attempts so far, by line number."""
    is_first: bool
    """Whether this is the range's first lease, so that it has no partial answers."""


def _fields(**records: object) -> dict[str, str]:
    return {name: msgspec.json.encode(r).decode() for name, r in records.items() if r is not None}


def _job(state: list[Any], final_progress: bytes | None = None) -> Job | None:
    flat, ranges, changed_at = state
    fields = pairs(flat)
    if "submission" not in fields:
        return None
    records: dict[str, Any] = {
        name: msgspec.json.decode(fields[name], type=kind)
        for name, kind in RECORDS.items()
        if name in fields
    }
    totals = {name[6:]: int(value) for name, value in fields.items() if name.startswith("total:")}
    return Job(
        totals=records["end"].totals if "end" in records else totals,
        ranges=[(free, leased) for free, leased in ranges],
        changed_at=float(changed_at or 0),
        final_progress=final_progress,
        **records,
    )


class Queue:
    """The job queue. A method that leases or commits returns the job's new state.

    That state is None if Redis does not have the job.
    """

    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    async def add(self, job: Job, progress: bytes | None = None) -> None:
        """Adds an open job, unless Redis has it. A job that is being rebuilt has a `progress`."""
        totals = {f"total:{name}": value for name, value in job.totals.items()}
        fields = _fields(**totals, rebuilt=None if progress is None else 1)
        await self._write(scripts.ADD, job, fields, progress=progress or b"")

    async def update(self, job: Job) -> None:
        """Gives an open job the plan, stop and later control that `job` has."""
        await self._write(scripts.UPDATE, job, {})

    async def end(self, job: Job, end: End) -> None:
        """Marks the job as ended, and adds it first if Redis lacks it."""
        fields = _fields(end=msgspec.structs.replace(end, progress=b""))
        await self._write(scripts.CLOSE, dataclasses.replace(job, end=end), fields, ended_at=end.at)

    async def forget(self, job: Job) -> None:
        await self._write(scripts.CLOSE, job, {})

    async def get(self, job_id: str) -> Job | None:
        return _job((await self._run(scripts.READ, job_id))[0])

    async def get_many(self, job_ids: Sequence[str]) -> list[Job | None]:
        jobs = []
        for start in range(0, len(job_ids), _READS_AT_ONCE):
            jobs += await asyncio.gather(*map(self.get, job_ids[start : start + _READS_AT_ONCE]))
        return jobs

    async def get_with_progress(self, job_id: str) -> tuple[Job | None, bytes]:
        """Returns a job whose totals count exactly the segments in the returned progress."""
        state, progress = await self._run(scripts.READ, job_id, with_progress=True)
        return _job(state), progress

    async def progress(self, job_id: str) -> bytes:
        return bytes(await self._redis.command("GET", keys.job_progress(job_id)) or b"")

    async def active(self) -> list[str]:
        """Returns the ids of the open jobs."""
        return [i.decode() for i in await self._redis.command("ZRANGE", keys.ACTIVE_JOBS, 0, -1)]

    async def ended_before(self, time: float) -> list[str]:
        found = await self._redis.command("ZRANGEBYSCORE", keys.ENDED_JOBS, "-inf", time)
        return [job_id.decode() for job_id in found]

    async def uses_file(self, file_id: str) -> bool:
        """Returns whether an open job was made from the file."""
        bounds = f"[{file_id}:", f"({file_id};"
        return bool(await self._redis.command("ZLEXCOUNT", keys.FILE_USERS, *bounds))

    async def changes(self, since: float) -> Changes:
        script_keys = {
            "active": keys.ACTIVE_JOBS,
            "just_closed": keys.JUST_CLOSED,
            "recovered_on": keys.RECOVERED_ON,
        }
        at, epoch, count, changed, closed = await self._redis.run(
            scripts.CHANGES, script_keys, since=since
        )
        changed_at = {job_id: float(time) for job_id, time in pairs(changed).items()}
        return Changes(float(at), epoch, count, changed_at, [job_id.decode() for job_id in closed])

    async def lease(
        self, job: Job, *, part: int, count: int, seconds: float
    ) -> tuple[Job | None, list[Grant]]:
        """Leases up to `count` ranges of a part. Ranges whose lease has expired come first."""
        assert job.plan is not None
        token, planned = keys.new_id(), job.plan.parts[part]
        state, granted = await self._run(
            scripts.LEASE,
            job.id,
            part=part,
            first_range=planned.first_range,
            part_ranges=planned.ranges,
            count=count,
            token=token,
            seconds=seconds,
        )
        return _job(state), [
            Grant(job.id, part, number, token, segments, _decode_attempts(attempts), bool(is_first))
            for number, segments, attempts, is_first in granted
        ]

    async def renew(self, grant: Grant, *, seconds: float) -> bool:
        """Returns False if the lease has passed to another holder."""
        return bool(await self._as_holder(scripts.RENEW, grant, seconds=seconds))

    async def release(self, grant: Grant) -> Job | None:
        return _job(await self._as_holder(scripts.RELEASE, grant))

    async def commit(
        self, job_id: str, header: SegmentHeader, *, range_number: int, sequence: int
    ) -> tuple[Job | None, int]:
        """Counts a segment if it is the range's next. Also returns the range's segment count."""
        state, count, final_progress = await self._run(
            scripts.COMMIT,
            job_id,
            part=header.part,
            range=range_number,
            sequence=sequence,
            last=header.last,
            totals=header.totals,
        )
        return _job(state, final_progress), count

    async def _as_holder(self, script: Script, grant: Grant, **arguments: Any) -> Any:
        return await self._run(
            script,
            grant.job_id,
            part=grant.part,
            range=grant.range_number,
            token=grant.token,
            attempts=msgspec.json.encode(grant.attempts),
            **arguments,
        )

    async def _write(
        self, script: Script, job: Job, fields: dict[str, str], **arguments: Any
    ) -> None:
        """Runs a script that stores the job's records and counts it in its tenant's holdings."""
        submission, tenant = job.submission, job.submission.tenant
        parts = range(len(job.plan.parts) if job.plan else 0)
        more_keys: dict[str, str | list[str]] = {
            "lists": [keys.index("jobs", t) for t in (None, tenant) if submission.kind == "batch"],
            "dues": [keys.job_due(job.id, part) for part in parts],
            "stored_bytes": keys.stored_bytes(tenant),
            "open_jobs": keys.open_jobs(tenant),
            "file_users": keys.FILE_USERS,
            "ended": keys.ENDED_JOBS,
            "just_closed": keys.JUST_CLOSED,
        }
        records = _fields(submission=submission, plan=job.plan, control=job.control, stop=job.stop)
        await self._run(
            script,
            job.id,
            more_keys,
            fields=records | fields,
            bytes=RECORD_BYTES + job.stored_bytes,
            file_use=f"{submission.input_file_id}:{job.id}",
            **arguments,
        )

    async def _run(
        self,
        script: Script,
        job_id: str,
        more_keys: Mapping[str, str | list[str]] = {},
        **arguments: Any,
    ) -> Any:
        script_keys = {
            "job": keys.job(job_id),
            "progress": keys.job_progress(job_id),
            "leases": keys.job_leases(job_id),
            "due": keys.job_due(job_id, arguments.get("part", 0)),
            "active": keys.ACTIVE_JOBS,
            **more_keys,
        }
        return await self._redis.run(script, script_keys, id=job_id, **arguments)
