"""The heartbeat by which replicas share slots, scaling, drains and all that they see wrong."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import msgspec
import structlog

from crossdock_policies.deadlines.scaling import SharedScale
from crossdock_policies.fleet.runs import SharedRun
from crossdock_policies.fleet.shares import HANDOVER, handed_over, split_slots
from crossdock_router.fleet.drains import Drains
from crossdock_router.fleet.endpoint import Fault
from crossdock_router.fleet.endpoints import Endpoints
from crossdock_router.fleet.slots import Slots
from crossdock_router.fleet.stalls import Silence
from crossdock_router.store import clock, keys
from crossdock_router.store.pairing import Pairing, WrongStore
from crossdock_router.store.redis import Redis, Script, pairs

log = structlog.get_logger()

# Interactive calls get slots back in two beats: one to publish the demand, and one to read it.
BEAT_SECONDS = 0.4
_TTL_SECONDS = 5
_MAX_SHARED_RUNS = 2000
_MAX_SHARED_FAULTS = 100
LOST_SECONDS = 300
"""How long a replica that vanished is remembered."""
_RETURN_SECONDS = 2
"""After Redis was away, every heartbeat has expired, and the replicas need this long to return."""
_decode_change = msgspec.json.Decoder(tuple[int, bool]).decode
_decode_loss = msgspec.json.Decoder(tuple[float, str]).decode

_BEAT = Script("""
local own = string.format('%.3f %s', now + arg.ttl_seconds, arg.state)
redis.call('HSET', key.replicas, arg.replica, own)
redis.call('HDEL', key.lost, arg.replica)
local all, alive = redis.call('HGETALL', key.replicas), {}
for i = 1, #all, 2 do
    local expiry, state = string.match(all[i + 1], '^(%S+) (.*)$')
    if tonumber(expiry) < now then
        redis.call('HDEL', key.replicas, all[i])
        local name = cjson.decode(state).name or all[i]
        redis.call('HSET', key.lost, all[i], cjson.encode({now, name}))
    else
        table.insert(alive, all[i])
        table.insert(alive, state)
    end
end
local version = redis.call('HGET', key.policy, 'version') or '0'
for pool, change in pairs(arg.drains) do
    local known = redis.call('HGET', key.drains, pool)
    local lead = known and cjson.decode(change)[1] - cjson.decode(known)[1] or 1
    if lead > 0 or (lead == 0 and change ~= known and cjson.decode(change)[2]) then
        redis.call('HSET', key.drains, pool, change)
    end
end
local lost = redis.call('HGETALL', key.lost)
for i = 1, #lost, 2 do
    if cjson.decode(lost[i + 1])[1] < now - arg.lost_seconds then
        redis.call('HDEL', key.lost, lost[i])
    end
end
return {alive, redis.call('HGETALL', key.drains), version, lost}
""")


_LEAD = Script("""
local leader = redis.call('GET', key.leader)
if leader and leader ~= arg.replica then return 0 end
redis.call('SET', key.leader, arg.replica, 'EX', arg.ttl)
return 1
""")


class ReplicaState(msgspec.Struct):
    """A replica's heartbeat. It names an endpoint "POOL URL", and omits those with a count of 0."""

    demand: dict[str, tuple[int, int]] = {}
    running: dict[str, int] = {}
    waiting: dict[str, int] = {}
    runs: list[SharedRun] = []
    scales: dict[str, SharedScale] = {}
    shares: dict[str, int] | None = {}
    """The replica's slots on each endpoint. None if it is the only replica and may use them all."""
    format: int = keys.FORMAT
    """The storage format that the replica writes. A migration waits until all replicas agree."""
    name: str = ""
    """Its host and HTTP port, by which an operator can find it."""
    faults: dict[str, Fault] = {}
    silences: dict[str, Silence] = {}
    problems: list[bytes] = []
    """Its own problems, each a serialized `admin_pb2.Problem`."""
    in_service: list[str] = []
    """The endpoints of pools with `scale` to which it may give work. Others can be removed."""

    def held(self, endpoint: str, capacity: int) -> int:
        share = capacity if self.shares is None else self.shares.get(endpoint, 0)
        return max(share, self.running.get(endpoint, 0))


@dataclass(eq=False)
class Replicas:
    """This replica's view of the live replicas, with which it divides slots and queue space."""

    _replica: str
    _redis: Redis
    _pairing: Pairing
    _slots: Slots
    _endpoints: Endpoints
    drains: Drains
    _on_policy_version: Callable[[int], None]

    def __post_init__(self) -> None:
        self.others: dict[str, ReplicaState] = {}
        self.announced_version = 0
        self.name = ""
        self.own_problems: list[bytes] = []
        self._lost: list[tuple[float, str]] = []
        self._shares: dict[tuple[str, str], int] | None = None
        self._mine = ReplicaState()
        self._refused = self._left = self._joined = False
        self._last_beat = time.monotonic()
        self._back_since = 0.0

    @property
    def count(self) -> int:
        return 1 + len(self.others)

    def states(self) -> list[ReplicaState]:
        return [self._state({}), *self.others.values()]

    def lost(self) -> list[tuple[float, str]]:
        """Returns the replicas that have lately stopped without leaving, each with the time."""
        return sorted(each for each in self._lost if each[0] < clock.now() - _RETURN_SECONDS)

    async def heartbeat(self) -> None:
        """Publishes this replica's state. If Redis is down, the others' last states stand."""
        before = self._shares, self._joined
        await self._beat()
        if (self._shares, self._joined) != before:  # A replica may be waiting for a slot.
            await self._beat()

    @property
    def awaits_handover(self) -> bool:
        return HANDOVER in (self._shares or {}).values()

    async def _beat(self) -> None:
        if self._left:
            return
        try:
            await self._pairing.check()
            demand = self._slots.demand()
            self._mine = self._state({" ".join(key): n for key, n in demand.items() if any(n)})
            self._mine.runs = self._slots.admitted_runs()[-_MAX_SHARED_RUNS:] if self.others else []
            self._mine.scales = self._slots.shared_scales()
            self._mine.name, self._mine.problems = self.name, self.own_problems[:_MAX_SHARED_FAULTS]
            if self.others:
                self._mine.faults = dict(islice(self._endpoints.faults(), _MAX_SHARED_FAULTS))
                self._mine.silences = self._endpoints.silences()
            if self._shares is not None:
                self._mine.shares = {" ".join(key): n for key, n in self._shares.items() if n > 0}
            elif self._joined:
                self._mine.shares = None
            alive, drains, version, lost = await self._redis.run(
                _BEAT,
                {
                    "replicas": keys.REPLICAS,
                    "drains": keys.DRAINS,
                    "policy": keys.POLICY,
                    "lost": keys.LOST_REPLICAS,
                },
                replica=self._replica,
                state=msgspec.json.encode(self._mine),
                drains={p: msgspec.json.encode(c).decode() for p, c in self.drains.changes.items()},
                ttl_seconds=_TTL_SECONDS,
                lost_seconds=LOST_SECONDS,
            )
            self._lost = list(map(_decode_loss, pairs(lost).values()))
            self._meet(pairs(alive))
            self._joined = True
        except WrongStore as error:
            if not self._refused:
                log.error("replica_refused", cause=str(error))
            self._refused = True
            raise
        finally:
            self._share()
        self.drains.learn({p: _decode_change(change) for p, change in pairs(drains).items()})
        self.announced_version = int(version)
        self._on_policy_version(self.announced_version)

    async def try_to_lead(self) -> bool:
        """Whether this replica does the work that only one may do. It must ask again to go on."""
        # After an outage of Redis, the others' work is unknown until they have reported.
        if self._left or time.monotonic() - self._back_since < _RETURN_SECONDS:
            return False
        lease = {"leader": keys.lock("leader")}
        return bool(await self._redis.run(_LEAD, lease, replica=self._replica, ttl=_TTL_SECONDS))

    async def leave(self) -> None:
        self._left = True
        await self._redis.command("HDEL", keys.REPLICAS, self._replica)

    def _state(self, demand: dict[str, tuple[int, int]]) -> ReplicaState:
        view = self._slots.snapshot()
        return ReplicaState(
            demand,
            {f"{e.pool} {e.url}": n for e in view.endpoints if (n := e.interactive + e.batch)},
            {lane: queue.waiting_callers for lane, queue in view.lanes.items()},
            in_service=self._endpoints.scaled_in_service(),
        )

    def _meet(self, alive: dict[str, bytes]) -> None:
        now = time.monotonic()
        if now - self._last_beat > 3 * BEAT_SECONDS:
            self._back_since = now
        self._last_beat = now
        others = {
            replica: msgspec.json.decode(state, type=ReplicaState)
            for replica, state in alive.items()
            if replica != self._replica
        }
        silences: dict[str, list[Silence]] = {}
        for state in others.values():
            self._slots.adopt_runs(state.runs)
            for endpoint, silence in state.silences.items():
                silences.setdefault(endpoint, []).append(silence)
        self._endpoints.silent_elsewhere = silences
        # The first replica back after an outage is not alone; the others have yet to report.
        self.others = self.others | others if now - self._back_since < _RETURN_SECONDS else others
        self._slots.set_replica_count(self.count)
        self._slots.adopt_scales([state.scales for state in self.others.values()])

    def _share(self) -> None:
        shares = None
        if self.others:
            states = {**self.others, self._replica: self._mine}
            shares = {}
            for endpoint in self._endpoints.all():
                name = endpoint.name
                demands = {replica: s.demand.get(name, (0, 0)) for replica, s in states.items()}
                capacity = endpoint.config.max_concurrency
                held = {replica: s.held(name, capacity) for replica, s in states.items()}
                calls = sum(interactive for interactive, _ in demands.values())
                split = handed_over(split_slots(capacity, demands, name), held, calls)
                shares[endpoint.pool, endpoint.url] = split[self._replica]
        if shares != self._shares:
            self._shares = shares
            self._slots.set_shares(shares)
