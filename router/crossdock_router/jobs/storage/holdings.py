"""What each tenant holds, counted in Redis: its open jobs and its stored bytes."""

from typing import NamedTuple

from crossdock_router.store import keys
from crossdock_router.store.redis import Redis

RECORD_BYTES = 4096
"""The bytes that a job or file counts besides its content, so that empty ones are limited too."""

LUA_WEIGH = """
local function weigh(sizes, name, bytes)
    local change = bytes - (redis.call('HGET', sizes, name) or 0)
    redis.call('HINCRBY', sizes, 'total', string.format('%d', change))
    if bytes == 0 then redis.call('HDEL', sizes, name)
    else redis.call('HSET', sizes, name, string.format('%d', bytes)) end
end
"""


class Holdings(NamedTuple):
    """What one tenant holds against its limits."""

    open_jobs: int = 0
    stored_bytes: int = 0


async def read_holdings(redis: Redis, tenant: str, last: Holdings) -> Holdings:
    """Returns the holdings. While Redis is being rebuilt, they are never lower than `last`."""
    whole, jobs, size, responses = await redis.commands(
        [
            ("EXISTS", keys.HOLDINGS_COUNTED),
            ("SCARD", keys.open_jobs(tenant)),
            ("HGET", keys.stored_bytes(tenant), "total"),
            ("HGET", keys.RESPONSE_BYTES, keys.owner(tenant)),
        ]
    )
    found = Holdings(jobs, int(size or 0) + max(0, int(responses or 0)))
    return found if whole else Holdings(*map(max, found, last))
