"""Tickets of the callers who wait in the batch lane. They bound that queue across replicas."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from crossdock_policies.policy.schema import Policy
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
local refused, held = {}, nil

local function tenant_of(ticket) return string.sub(ticket, 34) end

local function load(tenant, more)
    return (#(held[tenant] or {}) + more) / (sync.weights[tenant] or 1)
end

local function note(ticket)
    local tenant = tenant_of(ticket)
    held[tenant] = held[tenant] or {}
    table.insert(held[tenant], ticket)
end

-- Takes the newest ticket of a tenant who holds more of the queue than this one would.
local function make_room(tenant)
    if not held then
        held = {}
        local all = redis.call('ZRANGE', KEYS[1], 0, -1)
        table.sort(all)
        for _, ticket in ipairs(all) do note(ticket) end
    end
    local hog = tenant
    for other in pairs(held) do
        if load(other, 0) > load(hog, 0) then hog = other end
    end
    if hog == tenant or load(hog, -1) < load(tenant, 1) then return false end
    redis.call('ZREM', KEYS[1], table.remove(held[hog]))
    return true
end

-- A ticket that was taken away learns of it here, when it finds no room to come back.
for _, ticket in ipairs(sync.held) do
    local known = redis.call('ZSCORE', KEYS[1], ticket)
    if known or redis.call('ZCARD', KEYS[1]) < sync.limit or make_room(tenant_of(ticket)) then
        redis.call('ZADD', KEYS[1], now + sync.life, ticket)
        if held and not known then note(ticket) end
    else
        table.insert(refused, ticket)
    end
end
return refused
"""
)


class Tickets:
    def __init__(self, redis: Redis, policy: Callable[[], Policy]) -> None:
        self._redis = redis
        self._policy = policy
        self._held: dict[str, Reservation] = {}
        self._new: dict[str, None] = {}
        self._gone: list[str] = []
        self.alarm = Alarm()

    @contextmanager
    def held_by(self, reservation: Reservation) -> Iterator[None]:
        """Holds a ticket while a batch-lane caller waits. Other work needs none."""
        if (
            reservation.claim.lane != "batch"
            or reservation.claim.job is not None
            or reservation.error is not None
        ):
            yield
            return
        ticket = f"{keys.new_id()} {reservation.claim.tenant}"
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
        policy = self._policy()
        limit = policy.lanes.batch.max_queue
        weights = {name: tenant.weight for name, tenant in policy.tenants.items()}
        sync: dict[str, object] = {
            "held": [*renewals, *self._new],
            "gone": self._gone,
            "weights": weights,
        }
        sync |= {"life": _LIFE_SECONDS, "limit": limit}
        self._new, self._gone = {}, []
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
