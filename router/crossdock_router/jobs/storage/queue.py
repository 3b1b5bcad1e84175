"""Jobs in Redis: their records, cursors and leases. The blob store can rebuild all of it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from crossdock_router.jobs.storage import scripts
from crossdock_router.jobs.storage.holdings import RECORD_BYTES, weigh
from crossdock_router.jobs.storage.records import (
    RECORDS,
    End,
    Job,
    SegmentHeader,
    Submission,
)
from crossdock_router.store import keys
from crossdock_router.store.redis import Redis, pairs

LEASE_SECONDS = 12.0
_decode_attempts = msgspec.json.Decoder(dict[int, int]).decode


class Changes(NamedTuple):
    at: float  # by Redis's clock
    epoch: bytes  # differs after Redis has lost data
    open_jobs: int
    marks: dict[str, bytes]  # of the open jobs that changed
    gone: list[str]


class Grant(NamedTuple):
    """A range of a job's lines, as a lease gives it."""

    job_id: str
    part: int
    range_number: int
    token: str
    segments: int
    attempts: dict[int, int]  # failures so far, by line number


def _keys(job_id: str, *more: str) -> list[str]:
    own = keys.job(job_id), keys.job_progress(job_id), keys.job_leases(job_id)
    return [*own, keys.ACTIVE_JOBS, *more]


def _indexes(submission: Submission) -> list[str]:
    listed = submission.kind == "batch"
    return [keys.index("jobs", None), keys.index("jobs", submission.tenant)] if listed else []


def _holdings(job: Job) -> list[str]:
    tenant = job.submission.tenant
    return [keys.stored_bytes(tenant), keys.open_jobs(tenant), keys.FILE_USERS]


def _use_of_file(job: Job) -> str:
    return f"{job.submission.input_file_id}:{job.id}"


def _closing(job: Job, size: int) -> list[tuple[Any, ...]]:
    """Takes the job out of all that lists open ones."""
    return [
        weigh(job.submission.tenant, job.id, size),
        ("SREM", keys.open_jobs(job.submission.tenant), job.id),
        ("ZREM", keys.FILE_USERS, _use_of_file(job)),
        ("ZREM", keys.ACTIVE_JOBS, job.id),
        ("EVAL", scripts.LUA_GONE, 1, keys.JUST_GONE, job.id),
        ("UNLINK", *_scratch(job)),
    ]


def _scratch(job: Job) -> list[str]:
    """The keys that only a running job has."""
    dues = [keys.job_due(job.id, part) for part in range(len(job.plan.parts) if job.plan else 0)]
    return [keys.job_progress(job.id), keys.job_leases(job.id), *dues]


def _fields(**records: object) -> list[Any]:
    return [
        word
        for name, record in records.items()
        if record is not None
        for word in (name, msgspec.json.encode(record))
    ]


def _records(job: Job) -> list[Any]:
    return _fields(submission=job.submission, plan=job.plan, control=job.control, stop=job.stop)


def _job(flat: list[bytes], ranges: list[list[int]]) -> Job | None:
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
        msgspec.json.decode(fields["submission"], type=Submission),
        totals=records["end"].totals if "end" in records else totals,
        ranges=[(free, held) for free, held in ranges],
        **records,
    )


class Queue:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    async def add(
        self, job: Job, progress: bytes = b"", totals: Mapping[str, int] | None = None
    ) -> None:
        """Adds a job that has not ended, unless Redis has it."""
        sums = _fields(**{f"total:{name}": value for name, value in (totals or {}).items()})
        await self._redis.run(
            scripts.ADD,
            _keys(job.id, *_holdings(job), *_indexes(job.submission)),
            *(job.id, progress, RECORD_BYTES + job.stored_bytes, _use_of_file(job)),
            *_records(job),
            *sums,
        )

    async def count(self, job: Job) -> None:
        """Brings its tenant's holdings up to date with the job."""
        size = RECORD_BYTES + job.stored_bytes
        await self._redis.run(
            scripts.COUNT, _keys(job.id, *_holdings(job)), job.id, size, _use_of_file(job)
        )

    async def uses_file(self, file_id: str) -> bool:
        """Whether an open job was made from it."""
        bounds = f"[{file_id}:", f"({file_id};"
        return bool(await self._redis.command("ZLEXCOUNT", keys.FILE_USERS, *bounds))

    async def set(self, job_id: str, **records: object) -> None:
        if fields := _fields(**records):
            await self._redis.run(scripts.SET, _keys(job_id), job_id, *fields)

    async def get(self, job_id: str) -> Job | None:
        return (await self.get_many([job_id]))[0]

    async def get_many(self, job_ids: Sequence[str]) -> list[Job | None]:
        jobs = []
        for start in range(0, len(job_ids), 100):
            wanted = [keys.job(job_id) for job_id in job_ids[start : start + 100]]
            jobs += [_job(*reply) for reply in await self._redis.run(scripts.READ, wanted)]
        return jobs

    async def get_with_progress(self, job_id: str) -> tuple[Job | None, bytes]:
        """The totals and the progress are of one moment, so they count the same segments."""
        ((flat, ranges),), progress = await self._redis.run(scripts.SNAPSHOT, [keys.job(job_id)])
        return _job(flat, ranges), progress

    async def active(self) -> list[str]:
        """The jobs that have not ended."""
        return [i.decode() for i in await self._redis.command("ZRANGE", keys.ACTIVE_JOBS, 0, -1)]

    async def changes(self, since: float) -> Changes:
        script_keys = [keys.ACTIVE_JOBS, keys.JUST_GONE, keys.RECOVERED_ON]
        at, epoch, count, marks, gone = await self._redis.run(scripts.CHANGES, script_keys, since)
        return Changes(float(at), epoch, count, pairs(marks), [job_id.decode() for job_id in gone])

    async def ended_before(self, time: float) -> list[str]:
        found = await self._redis.command("ZRANGEBYSCORE", keys.ENDED_JOBS, "-inf", time)
        return [job_id.decode() for job_id in found]

    async def lease(self, asks: Sequence[tuple[Job, int, int]]) -> list[list[Grant]]:
        """Each ask is a job, the number of a part, and how many of its ranges."""
        token = keys.new_id()
        script_keys: list[str] = []
        words: list[object] = []
        for job, number, ranges in asks:
            assert job.plan is not None
            part = job.plan.parts[number]
            script_keys += _keys(job.id, keys.job_due(job.id, number))
            words += job.id, number, token, part.first_range, part.ranges, ranges, LEASE_SECONDS
        answers = await self._redis.run(scripts.LEASE, script_keys, *words)
        return [
            [
                Grant(job.id, number, found, token, segments, _decode_attempts(tries or b"{}"))
                for found, segments, tries in granted
            ]
            for (job, number, _), granted in zip(asks, answers, strict=True)
        ]

    async def renew(self, grant: Grant) -> bool:
        """False if the lease has passed to another holder."""
        return await self._hold(grant, LEASE_SECONDS)

    async def release(self, grant: Grant) -> None:
        await self._hold(grant, 0)

    async def commit(
        self, job_id: str, range_number: int, sequence: int, header: SegmentHeader
    ) -> int | None:
        """Counts a segment if it is the range's next. Returns how many are counted.

        None means that the job takes no more results.
        """
        count = await self._redis.run(
            scripts.COMMIT,
            _keys(job_id, keys.job_due(job_id, header.part)),
            *(job_id, range_number, sequence, int(header.last)),
            *(word for pair in header.totals.items() for word in pair),
        )
        return None if count < 0 else int(count)

    async def progress(self, job_id: str) -> bytes:
        return bytes(await self._redis.command("GET", keys.job_progress(job_id)) or b"")

    async def end(self, job: Job, end: End) -> None:
        """Also adds the job, if Redis lacks it."""
        record = _fields(end=msgspec.structs.replace(end, progress=b""))
        commands = [
            ("HSET", keys.job(job.id), *_records(job), *record),
            *(("ZADD", index, 0, job.id) for index in _indexes(job.submission)),
            ("ZADD", keys.ENDED_JOBS, end.at, job.id),
            *_closing(job, RECORD_BYTES + dataclasses.replace(job, end=end).stored_bytes),
        ]
        await self._redis.commands(commands, atomic=True)

    async def forget(self, job: Job) -> None:
        lists = [keys.ENDED_JOBS, *_indexes(job.submission)]
        removals = [("ZREM", key, job.id) for key in lists]
        unlink = ("UNLINK", keys.job(job.id))
        await self._redis.commands([*removals, unlink, *_closing(job, 0)], atomic=True)

    async def _hold(self, grant: Grant, life: float) -> bool:
        job_id, part = grant.job_id, grant.part
        held = await self._redis.run(
            scripts.HOLD,
            _keys(job_id, keys.job_due(job_id, part)),
            *(job_id, grant.range_number, grant.token, life, msgspec.json.encode(grant.attempts)),
        )
        return bool(held)
