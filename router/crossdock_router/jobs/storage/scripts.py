"""The Lua scripts that change and read a job in Redis in one step."""

from crossdock_router.jobs.storage.holdings import LUA_WEIGH
from crossdock_router.jobs.storage.records import RANGE_COMPLETE
from crossdock_router.store.redis import LUA_NOW, Script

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
ADD = Script(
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
COUNT = Script(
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
SET = Script(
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
READ = Script(_LUA_READ + "return jobs")
SNAPSHOT = Script(_LUA_READ + "return {jobs, redis.call('GET', KEYS[1] .. ':progress') or ''}")
# If the reply is lost, a second run takes other ranges, and the first leases simply expire.
LEASE = Script(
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
HOLD = Script(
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
COMMIT = Script(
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
CHANGES = Script(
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
LUA_GONE = (
    LUA_NOW
    + """
redis.call('ZADD', KEYS[1], string.format('%.6f', now), ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - 60)
redis.call('EXPIRE', KEYS[1], 60)
"""
)
