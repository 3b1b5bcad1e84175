"""The Lua behind the methods of `Queue`. Each script changes or reads one job atomically."""

from crossdock_router.jobs.storage.holdings import LUA_WEIGH
from crossdock_router.jobs.storage.records import RANGE_COMPLETE
from crossdock_router.store.redis import Script

_HELPERS = f"""{LUA_WEIGH}
local COMPLETE = {RANGE_COMPLETE}
local function has(field) return redis.call('HEXISTS', key.job, field) == 1 end
local function is_open() return has('submission') and not has('end') end
local function changed() redis.call('ZADD', key.active, string.format('%.6f', now), arg.id) end
local function progress_of(range)
    return string.byte(redis.call('GETRANGE', key.progress, range, range)) or 0
end
local function set_fields()
    for name, value in pairs(arg.fields) do redis.call('HSET', key.job, name, value) end
end
local function add_to_lists()
    for _, list in ipairs(key.lists) do redis.call('ZADD', list, 0, arg.id) end
end
local function count_as_open()
    if arg.bytes > tonumber(redis.call('HGET', key.stored_bytes, arg.id) or 0) then
        weigh(key.stored_bytes, arg.id, arg.bytes)
    end
    redis.call('SADD', key.open_jobs, arg.id)
    redis.call('ZADD', key.file_users, 0, arg.file_use)
end

-- The job's fields, the free and leased ranges of each part, and the time of its last change.
local function state()
    local ranges, plan = {{}}, redis.call('HGET', key.job, 'plan')
    for number, part in ipairs(plan and not has('end') and cjson.decode(plan).parts or {{}}) do
        local due = key.job .. ':due:' .. (number - 1)
        local expired = redis.call('ZCOUNT', due, '-inf', now)
        local cursor = tonumber(redis.call('HGET', key.job, 'cursor:' .. (number - 1)) or 0)
        ranges[number] = {{part.ranges - cursor + expired, redis.call('ZCARD', due) - expired}}
    end
    return {{redis.call('HGETALL', key.job), ranges, redis.call('ZSCORE', key.active, arg.id)}}
end
"""


def _job_script(body: str) -> Script:
    return Script(_HELPERS + body)


READ = _job_script("return {state(), arg.with_progress and redis.call('GET', key.progress) or ''}")

ADD = _job_script("""
if has('submission') then return end
set_fields()
if arg.progress ~= '' then redis.call('SET', key.progress, arg.progress) end
count_as_open()
add_to_lists()
changed()
""")

UPDATE = _job_script("""
if not is_open() then return end
local function revision(control) return control and cjson.decode(control).revision or 0 end
if revision(arg.fields.control) <= revision(redis.call('HGET', key.job, 'control')) then
    arg.fields.control = nil
end
set_fields()
count_as_open()
changed()
""")

# If the reply is lost, a second run takes other ranges, and the first leases simply expire.
LEASE = _job_script("""
if not has('plan') or has('stop') or has('end') then return {state(), {}} end
local ranges = redis.call('ZRANGEBYSCORE', key.due, '-inf', now, 'LIMIT', 0, arg.count)
local leased_before = has('rebuilt') and arg.count or #ranges
local position = tonumber(redis.call('HGET', key.job, 'cursor:' .. arg.part) or 0)
while #ranges < arg.count and position < arg.part_ranges do
    local range = arg.first_range + position
    if progress_of(range) < COMPLETE then table.insert(ranges, range) end
    position = position + 1
end
redis.call('HSET', key.job, 'cursor:' .. arg.part, position)
local grants = {}
for i, range in ipairs(ranges) do
    redis.call('ZADD', key.due, now + arg.seconds, range)
    redis.call('HSET', key.leases, range, arg.token)
    local attempts = redis.call('HGET', key.leases, 'attempts:' .. range) or '{}'
    grants[i] = {tonumber(range), progress_of(range), attempts, i > leased_before}
end
changed()
return {state(), grants}
""")

RENEW = _job_script("""
if redis.call('HGET', key.leases, arg.range) ~= arg.token then return false end
redis.call('ZADD', key.due, now + arg.seconds, arg.range)
redis.call('HSET', key.leases, 'attempts:' .. arg.range, arg.attempts)
return true
""")

RELEASE = _job_script("""
if redis.call('HGET', key.leases, arg.range) == arg.token then
    redis.call('ZADD', key.due, 0, arg.range)
    redis.call('HSET', key.leases, 'attempts:' .. arg.range, arg.attempts)
    redis.call('HDEL', key.leases, arg.range)
    changed()
end
return state()
""")

COMMIT = _job_script("""
if is_open() and progress_of(arg.range) % COMPLETE == arg.sequence then
    local progress = arg.sequence + 1 + (arg.last and COMPLETE or 0)
    redis.call('SETRANGE', key.progress, arg.range, string.char(progress))
    for name, value in pairs(arg.totals) do
        redis.call('HINCRBY', key.job, 'total:' .. name, string.format('%d', value))
    end
    if arg.last then
        redis.call('ZREM', key.due, arg.range)
        redis.call('HDEL', key.leases, arg.range, 'attempts:' .. arg.range)
    end
    changed()
end
local after, ranges_left = state(), 0
for _, part in ipairs(after[2]) do ranges_left = ranges_left + part[1] + part[2] end
local final_progress = ranges_left == 0 and redis.call('GET', key.progress)
return {after, progress_of(arg.range) % COMPLETE, final_progress}
""")

# Ends a job, or with no `ended_at`, removes it.
CLOSE = _job_script("""
if arg.ended_at then
    set_fields()
    add_to_lists()
    redis.call('ZADD', key.ended, arg.ended_at, arg.id)
else
    redis.call('UNLINK', key.job)
    for _, list in ipairs({key.ended, unpack(key.lists)}) do redis.call('ZREM', list, arg.id) end
end
weigh(key.stored_bytes, arg.id, arg.ended_at and arg.bytes or 0)
redis.call('SREM', key.open_jobs, arg.id)
redis.call('ZREM', key.file_users, arg.file_use)
redis.call('ZREM', key.active, arg.id)
redis.call('UNLINK', key.progress, key.leases, unpack(key.dues))
-- A replica that misses this list finds that its count of open jobs is wrong, and reads them all.
redis.call('ZADD', key.just_closed, string.format('%.6f', now), arg.id)
redis.call('ZREMRANGEBYSCORE', key.just_closed, '-inf', now - 60)
redis.call('EXPIRE', key.just_closed, 60)
""")

CHANGES = Script("""
return {
    string.format('%.6f', now),
    redis.call('GET', key.recovered_on) or '',
    redis.call('ZCARD', key.active),
    redis.call('ZRANGEBYSCORE', key.active, arg.since, '+inf', 'WITHSCORES'),
    redis.call('ZRANGEBYSCORE', key.just_closed, arg.since, '+inf'),
}
""")
