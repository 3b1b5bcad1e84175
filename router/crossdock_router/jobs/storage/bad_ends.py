"""The batches that have lately expired or mostly failed, which operators are told of."""

from typing import NamedTuple

import msgspec

from crossdock_router.jobs.storage.records import End, Job
from crossdock_router.store import clock, keys
from crossdock_router.store.redis import Redis

KEEP_SECONDS = 3600
_MAX_KEPT = 1000


class BadEnd(NamedTuple):
    """One such batch."""

    job: str
    tenant: str
    has_expired: bool
    completed: int
    failed: int
    total: int


_decode = msgspec.json.Decoder(BadEnd).decode


async def note_if_bad(redis: Redis, job: Job, end: End) -> None:
    """Can be repeated. The counts come from `end`, since `job` may be behind it."""
    completed, failed = end.totals.get("completed", 0), end.totals.get("failed", 0)
    has_expired = end.status == "expired"
    is_bad = has_expired or (end.status == "completed" and failed > completed)
    if is_bad and job.submission.kind == "batch" and end.at > clock.now() - KEEP_SECONDS:
        bad = BadEnd(
            job.public_id, job.submission.tenant, has_expired, completed, failed, job.total
        )
        await redis.commands(
            [
                ("ZADD", keys.BAD_ENDS, end.at, msgspec.json.encode(bad)),
                ("ZREMRANGEBYRANK", keys.BAD_ENDS, 0, -_MAX_KEPT - 1),
                ("EXPIRE", keys.BAD_ENDS, KEEP_SECONDS),
            ]
        )


async def recent_bad_ends(redis: Redis) -> list[BadEnd]:
    """Returns the newest first."""
    since = clock.now() - KEEP_SECONDS
    return list(map(_decode, await redis.command("ZREVRANGEBYSCORE", keys.BAD_ENDS, "+inf", since)))
