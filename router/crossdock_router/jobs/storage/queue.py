"""Jobs in Redis: their records, cursors and leases. The blob store can rebuild all of it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from crossdock_router.jobs.storage.holdings import LUA_WEIGH, RECORD_BYTES, weigh
from crossdock_router.jobs.storage.records import (
    RANGE_COMPLETE,
    RECORDS,
    End,
    Job,
    SegmentHeader,
    Submission,
)
from crossdock_router.store import keys
from crossdock_router.store.redis import LUA_NOW, Redis, Script, pairs

LEASE_SECONDS = 12.0
_decode_attempts = msgspec.json.Decoder(dict[int, int]).decode

# Every script about one job takes the keys of `_keys`, and the job's id as its first argument.
_JOB = (
    LUA_NOW
    + f"""
local job, progress, leases, active, id = KEYS[1], KEYS[2], KEYS[3], KEYS[4], ARGV[1]
local COMPLETE = {RANGE_COMPLETE}
local function has(field) return redis.call('HEXISTS', job, field) == 1 end
local function changed() redis.call('ZADD', active, 'XX', string.format('%.6f', now), id) end
local function state(n) return string.byte(redis.call('GETRANGE', progress, n, n)) or 0 end
"""
)
_ADD = Script(
    _JOB
    + LUA_WEIGH
    + """
if has('submission') then return end
for i = 5, #ARGV, 2 do redis.call('HSET', job, ARGV[i], ARGV[i + 1]) end
if ARGV[2] ~= '' then redis.call('SET', progress, ARGV[2]) end
redis.call('ZADD', active, string.format('%.6f', now), id)
weigh(KEYS[5], id, ARGV[3])
redis.call('SADD', KEYS[6], id)
redis.call('ZADD', KEYS[7], 0, ARGV[4])
for i = 8, #KEYS do redis.call('ZADD', KEYS[i], 0, id) end
"""
)
# For a job that Redis already has, and that may end or go at any moment.
_COUNT = Script(
    _JOB
    + LUA_WEIGH
    + """
if not has('submission') then return end
if tonumber(ARGV[2]) > tonumber(redis.call('HGET', KEYS[5], id) or 0) then
    weigh(KEYS[5], id, ARGV[2])
end
if has('end') then return end
redis.call('SADD', KEYS[6], id)
redis.call('ZADD', KEYS[7], 0, ARGV[3])
"""
)
_SET = Script(
    _JOB
    + """
if not has('submission') or has('end') then return end
local function revision(record) return record and cjson.decode(record).revision or 0 end
for i = 2, #ARGV, 2 do
    local name, record = ARGV[i], ARGV[i + 1]
    if name ~= 'control' or revision(record) > revision(redis.call('HGET', job, name)) then
        redis.call('HSET', job, name, record)
    end
end
changed()
"""
)
_LUA_READ = (
    LUA_NOW
    + """
local jobs = {}
for i, job in ipairs(KEYS) do
    local counts, plan = {}, redis.call('HGET', job, 'plan')
    if plan and redis.call('HEXISTS', job, 'end') == 0 then
        for number, part in ipairs(cjson.decode(plan).parts) do
            local due = job .. ':due:' .. (number - 1)
            local lapsed = redis.call('ZCOUNT', due, '-inf', now)
            local cursor = tonumber(redis.call('HGET', job, 'cursor:' .. (number - 1)) or 0)
            counts[number] = {part.ranges - cursor + lapsed, redis.call('ZCARD', due) - lapsed}
        end
    end
    jobs[i] = {redis.call('HGETALL', job), counts}
end
"""
)
_READ = Script(_LUA_READ + "return jobs")
_SNAPSHOT = Script(_LUA_READ + "return {jobs, redis.call('GET', KEYS[1] .. ':progress') or ''}")
# If the reply is lost, a second run takes other ranges, and the first leases simply expire.
_LEASE = Script(
    "local function lease(KEYS, ARGV)\n"
    + _JOB
    + """
local due, cursor, token = KEYS[5], 'cursor:' .. ARGV[2], ARGV[3]
local first, count, wanted, life = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6]), ARGV[7]
if not has('plan') or has('stop') or has('end') then return {} end
local ranges = redis.call('ZRANGEBYSCORE', due, '-inf', now, 'LIMIT', 0, wanted)
local position = tonumber(redis.call('HGET', job, cursor) or 0)
while #ranges < wanted and position < count do
    if state(first + position) < COMPLETE then table.insert(ranges, first + position) end
    position = position + 1
end
redis.call('HSET', job, cursor, position)
local granted = {}
for i, range in ipairs(ranges) do
    redis.call('ZADD', due, now + life, range)
    redis.call('HSET', leases, range, token)
    granted[i] = {tonumber(range), state(range), redis.call('HGET', leases, 'attempts:' .. range)}
end
changed()
return granted
end
local answers = {}
for i = 1, #KEYS / 5 do
    answers[i] = lease({unpack(KEYS, 5 * i - 4, 5 * i)}, {unpack(ARGV, 7 * i - 6, 7 * i)})
end
return answers
"""
)
_HOLD = Script(
    _JOB
    + """
local due, range, token, life, attempts = KEYS[5], ARGV[2], ARGV[3], tonumber(ARGV[4]), ARGV[5]
if redis.call('HGET', leases, range) ~= token then return 0 end
redis.call('ZADD', due, life > 0 and now + life or 0, range)
if attempts ~= '{}' then redis.call('HSET', leases, 'attempts:' .. range, attempts) end
if life == 0 then redis.call('HDEL', leases, range) changed() end
return 1
"""
)
_COMMIT = Script(
    _JOB
    + """
local due, range, sequence, last = KEYS[5], ARGV[2], tonumber(ARGV[3]), ARGV[4] == '1'
if not has('submission') or has('end') then return -1 end
local count = state(range) % COMPLETE
if count ~= sequence then return count end
redis.call('SETRANGE', progress, range, string.char(count + 1 + (last and COMPLETE or 0)))
for i = 5, #ARGV, 2 do redis.call('HINCRBY', job, 'total:' .. ARGV[i], ARGV[i + 1]) end
if last then
    redis.call('ZREM', due, range)
    redis.call('HDEL', leases, range, 'attempts:' .. range)
end
changed()
return count + 1
"""
)
_CHANGES = Script(
    LUA_NOW
    + """
return {
    string.format('%.6f', now),
    redis.call('GET', KEYS[3]) or '',
    redis.call('ZCARD', KEYS[1]),
    redis.call('ZRANGEBYSCORE', KEYS[1], ARGV[1], '+inf', 'WITHSCORES'),
    redis.call('ZRANGEBYSCORE', KEYS[2], ARGV[1], '+inf'),
}
"""
)
# A replica that is away for longer than this list lasts finds the count wrong, and reads all.
_LUA_GONE = (
    LUA_NOW
    + """
redis.call('ZADD', KEYS[1], string.format('%.6f', now), ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - 60)
redis.call('EXPIRE', KEYS[1], 60)
"""
)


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
        ("EVAL", _LUA_GONE, 1, keys.JUST_GONE, job.id),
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
            _ADD,
            _keys(job.id, *_holdings(job), *_indexes(job.submission)),
            *(job.id, progress, RECORD_BYTES + job.stored_bytes, _use_of_file(job)),
            *_records(job),
            *sums,
        )

    async def count(self, job: Job) -> None:
        """Brings its tenant's holdings up to date with the job."""
        size = RECORD_BYTES + job.stored_bytes
        await self._redis.run(
            _COUNT, _keys(job.id, *_holdings(job)), job.id, size, _use_of_file(job)
        )

    async def uses_file(self, file_id: str) -> bool:
        """Whether an open job was made from it."""
        bounds = f"[{file_id}:", f"({file_id};"
        return bool(await self._redis.command("ZLEXCOUNT", keys.FILE_USERS, *bounds))

    async def set(self, job_id: str, **records: object) -> None:
        if fields := _fields(**records):
            await self._redis.run(_SET, _keys(job_id), job_id, *fields)

    async def get(self, job_id: str) -> Job | None:
        return (await self.get_many([job_id]))[0]

    async def get_many(self, job_ids: Sequence[str]) -> list[Job | None]:
        jobs = []
        for start in range(0, len(job_ids), 100):
            wanted = [keys.job(job_id) for job_id in job_ids[start : start + 100]]
            jobs += [_job(*reply) for reply in await self._redis.run(_READ, wanted)]
        return jobs

    async def get_with_progress(self, job_id: str) -> tuple[Job | None, bytes]:
        """The totals and the progress are of one moment, so they count the same segments."""
        ((flat, ranges),), progress = await self._redis.run(_SNAPSHOT, [keys.job(job_id)])
        return _job(flat, ranges), progress

    async def active(self) -> list[str]:
        """The jobs that have not ended."""
        return [i.decode() for i in await self._redis.command("ZRANGE", keys.ACTIVE_JOBS, 0, -1)]

    async def changes(self, since: float) -> Changes:
        script_keys = [keys.ACTIVE_JOBS, keys.JUST_GONE, keys.RECOVERED_ON]
        at, epoch, count, marks, gone = await self._redis.run(_CHANGES, script_keys, since)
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
        answers = await self._redis.run(_LEASE, script_keys, *words)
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
            _COMMIT,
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
            _HOLD,
            _keys(job_id, keys.job_due(job_id, part)),
            *(job_id, grant.range_number, grant.token, life, msgspec.json.encode(grant.attempts)),
        )
        return bool(held)
