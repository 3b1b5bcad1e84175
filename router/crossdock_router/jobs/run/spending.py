"""Stops a job at its `max_usd` as soon as a line takes it there, on whichever replica.

A job's totals lag its lines by a second, in which short lines could spend much more. So each line
of such a job also adds its cost to a counter in Redis, which lapses once the totals have caught up.
"""

import time
from dataclasses import dataclass, field

from crossdock_router.jobs.storage.records import NANO, Job
from crossdock_router.store import keys
from crossdock_router.store.redis import Redis, Script

_LAPSE_SECONDS = 5

_SPEND = Script("""
local spent = math.max(tonumber(redis.call('GET', key.spent) or 0), arg.recorded) + arg.nano_usd
redis.call('SET', key.spent, string.format('%.0f', spent), 'EX', arg.seconds)
return spent >= arg.most and 1 or 0
""")


@dataclass(eq=False)
class Spending:
    """Knows which jobs have reached their limit, before their totals say so."""

    _redis: Redis
    _reached: dict[str, tuple[float | None, float]] = field(default_factory=dict)
    """By job, the limit that it has reached, and when this knowledge lapses."""

    async def add(self, job: Job, usd: float) -> bool:
        """Returns whether the job has now reached its limit."""
        assert job.max_usd is not None
        is_reached = await self._redis.run(
            _SPEND,
            {"spent": keys.job_spent(job.id)},
            recorded=job.totals.get("nano_usd", 0),
            nano_usd=round(usd * NANO),
            most=job.max_usd * NANO,
            seconds=_LAPSE_SECONDS,
        )
        if is_reached:
            self._reached[job.id] = job.max_usd, time.monotonic() + _LAPSE_SECONDS
        return bool(is_reached)

    def holds(self, job: Job) -> bool:
        return job.id in self._reached and self._reached[job.id][0] == job.max_usd

    def lapsed(self) -> list[str]:
        over = [job_id for job_id, (_, until) in self._reached.items() if until < time.monotonic()]
        for job_id in over:
            del self._reached[job_id]
        return over
