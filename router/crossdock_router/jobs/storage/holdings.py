"""What each tenant holds, counted in Redis: its open jobs and its stored bytes.

The changes are commands, which go in one transaction with the record that they count.
"""

from typing import Any, NamedTuple

from crossdock_router.store import keys
from crossdock_router.store.redis import Redis

RECORD_BYTES = 4096
"""What a job or a file counts for besides its content, so that empty ones are bounded too."""

LUA_WEIGH = """
local function weigh(sizes, name, bytes)
    local change = bytes - (redis.call('HGET', sizes, name) or 0)
    redis.call('HINCRBY', sizes, 'total', string.format('%d', change))
    if bytes == '0' then redis.call('HDEL', sizes, name)
    else redis.call('HSET', sizes, name, bytes) end
end
"""


class Holdings(NamedTuple):
    open_jobs: int = 0
    stored_bytes: int = 0


def weigh(tenant: str, name: str, size: int) -> tuple[Any, ...]:
    """Sets what one job or file counts for, so it is safe to repeat."""
    script = LUA_WEIGH + "weigh(KEYS[1], ARGV[1], ARGV[2])"
    return "EVAL", script, 1, keys.stored_bytes(tenant), name, size


async def read_holdings(redis: Redis, tenant: str, last: Holdings) -> Holdings:
    """While Redis is being rebuilt its counts are too low, and the last ones stand."""
    whole, jobs, size = await redis.commands(
        [
            ("EXISTS", keys.HOLDINGS_COUNTED),
            ("SCARD", keys.open_jobs(tenant)),
            ("HGET", keys.stored_bytes(tenant), "total"),
        ]
    )
    found = Holdings(jobs, int(size or 0))
    return found if whole else Holdings(*map(max, found, last))
