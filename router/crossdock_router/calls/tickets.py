"""Tickets of the callers who wait in the batch lane. They bound that queue across replicas."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from crossdock_router.background import Alarm
from crossdock_router.errors import RouterError, StoreUnavailable
from crossdock_router.fleet.slots import Reservation
from crossdock_router.store import keys
from crossdock_router.store.redis import LUA_NOW, Redis, Script

RENEW_SECONDS = 1.0
_LIFE_SECONDS = 10

_SYNC = Script(
    LUA_NOW
    + """
local sync = cjson.decode(ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
for _, ticket in ipairs(sync.gone) do redis.call('ZREM', KEYS[1], ticket) end
for _, ticket in ipairs(sync.renew) do redis.call('ZADD', KEYS[1], now + sync.life, ticket) end
local refused = {}
for _, ticket in ipairs(sync.new) do
    if redis.call('ZSCORE', KEYS[1], ticket) or redis.call('ZCARD', KEYS[1]) < sync.limit then
        redis.call('ZADD', KEYS[1], now + sync.life, ticket)
    else
        table.insert(refused, ticket)
    end
end
return refused
"""
)


class Tickets:
    def __init__(self, redis: Redis, limit: Callable[[], int]) -> None:
        self._redis = redis
        self._limit = limit
        self._held: dict[str, Reservation] = {}
        self._new: dict[str, None] = {}
        self._gone: list[str] = []
        self.alarm = Alarm()

    @contextmanager
    def held_by(self, reservation: Reservation) -> Iterator[None]:
        """Holds a ticket while a batch-lane caller waits. Other work needs none."""
        if (
            reservation.work.lane != "batch"
            or reservation.work.job is not None
            or reservation.error is not None
        ):
            yield
            return
        ticket = keys.new_id()
        self._held[ticket], self._new[ticket] = reservation, None
        self.alarm.ring()
        try:
            yield
        finally:
            del self._held[ticket]
            if ticket in self._new:
                del self._new[ticket]
            else:
                self._gone.append(ticket)
                self.alarm.ring()

    async def sync(self) -> None:
        """Takes out new tickets and returns old ones."""
        if self._new or self._gone:
            await self._send([])

    async def renew(self) -> None:
        if renewals := [ticket for ticket in self._held if ticket not in self._new]:
            await self._send(renewals)

    async def _send(self, renewals: list[str]) -> None:
        new, gone, limit = list(self._new), self._gone, self._limit()
        self._new, self._gone = {}, []
        sync = {"new": new, "gone": gone, "renew": renewals, "life": _LIFE_SECONDS, "limit": limit}
        try:
            refused = await self._redis.run(_SYNC, [keys.TICKETS], msgspec.json.encode(sync))
        except StoreUnavailable as error:
            for reservation in self._held.values():
                reservation.refuse(
                    StoreUnavailable(f"The call cannot wait in the batch lane. {error}")
                )
            return
        for ticket in refused:
            if holder := self._held.get(ticket.decode()):
                message = f"The batch lane's queue is full: {limit} calls are waiting."
                holder.refuse(RouterError("overloaded", message, retry_after=5))
