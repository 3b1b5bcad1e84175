"""What an autoscaler is asked for, which endpoints are starting, and how long that takes."""

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from crossdock_policies import tuning
from crossdock_policies.deadlines.line_times import LineTimes
from crossdock_policies.deadlines.quotas import Bid, Turn, take_turns
from crossdock_policies.deadlines.spot_history import SpotHistory
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.policy.schema import Policy

_STARTS_KEPT = 5  # their median follows a new image within three starts, and ignores one odd node
_UNLIMITED = 10**6
_NEW_LEADER_SECONDS = 10.0  # another replica takes over the scaling within this time
_MAX_START_SECONDS = 3600.0  # a longer start waited for something else


class ScaleUp(NamedTuple):
    """A rise of a pool's desired replicas to `endpoints`, at the time `at`."""

    endpoints: int
    at: float
    timed: bool
    """False if it only replaces an endpoint that failed, which may be back in a moment."""


class Need(msgspec.Struct):
    """The number of endpoints that the plan needs in one pool."""

    endpoints: float = 0.0
    """The endpoints that jobs need to meet their deadlines."""
    could_fill: float = 0.0
    """The endpoints that the jobs' lines would fill if all ran at once."""
    grow_to: int = 0
    """The size to grow to, if the endpoints that are up or starting are too few."""
    work: float = 0.0
    """The endpoint-seconds of the lines that the pool is to run."""
    deadline: float = math.inf
    """The earliest deadline of those lines."""


class Shortage(NamedTuple):
    """The cluster can give a pool only so many endpoints for now."""

    endpoints: int
    cause: str


class SharedScale(msgspec.Struct):
    """One replica's view of a pool's scale. Replicas share it, so an autoscaler may ask any."""

    wanted: float = 0.0
    callers: float = 0.0
    read_at: float = 0.0
    asks: list[ScaleUp] = []
    starts: list[tuple[float, float]] = []
    lines: dict[str, LineTimes] = {}
    history: SpotHistory | None = None


class ScaleStatus(msgspec.Struct, frozen=True):
    """A pool's desired replicas, and the endpoints that are starting."""

    needed: float
    starting: int
    overdue: int
    """The endpoints that were requested so long ago that the plan no longer counts on them."""
    start_seconds: float | None
    start_measured: bool
    shortage: Shortage | None = None


class PoolScale:
    """The desired replicas of one pool, and its measured start-up time."""

    def __init__(self, pool: PoolState, autoscaler_seconds: float) -> None:
        self.pool, self._autoscaler_seconds = pool, autoscaler_seconds
        self._read_gap = math.inf
        self.needed = 0.0
        self.callers = 0.0
        """The endpoints that callers have lately filled on all replicas, or are about to fill."""
        self.forecast = 0.0
        self.chat_ahead: list[tuple[float, float]] = []
        """The end of each coming hour, and the endpoints that chat is likely to take in it."""
        self.read_at: float | None = None
        self.lines: dict[str, LineTimes] = {}
        """The times of job lines on this pool, by model."""
        self.ceiling = _UNLIMITED
        """The endpoints that its `scale` and its quota could ever allow."""
        self.turn = Turn(_UNLIMITED)
        self.history = SpotHistory()
        self._held: tuple[float, int] = (0.0, 0)
        """When a spot pool was last looked at, and the endpoints that it had or was starting."""
        self.shortage: Shortage | None = None
        self._is_unread = False
        """No autoscaler read the last rise, so the pool counts as fixed despite a `start_time`."""
        self._wanted = self._bid = 0.0
        """The endpoints that this replica wants, and the most that any replica wants."""
        self._up = pool.up
        self._asks: list[ScaleUp] = []
        """The rises that have not been met yet, oldest and smallest first."""
        self._starts: list[tuple[float, float]] = []
        """When each of the latest starts ended, and its seconds."""
        self._caller_peaks: deque[tuple[float, float]] = deque()
        self._others: Sequence[SharedScale] = ()

    def is_autoscaled(self, now: float) -> bool:
        """Whether an autoscaler seems to follow this pool's desired replicas."""
        settings = self.pool.settings
        # Another autoscaler would count a drained endpoint as one that works.
        if not settings.scale and any(e.draining == "operator" for e in self.pool.endpoints()):
            return False
        if self.read_at is not None and now - self.read_at < 5 * self._autoscaler_seconds:
            return True
        return bool(settings.scale or settings.start_time) and not self._is_unread

    @property
    def start_seconds(self) -> float | None:
        if (given := self.pool.settings.start_time) is not None or not self._starts:
            return given
        return statistics.median_high(seconds for _, seconds in self._starts)

    @property
    def reaction_seconds(self) -> float:
        """How long a new count may take to be acted on. The router's own scaler is quick."""
        if self.pool.settings.scale is None:
            return self._autoscaler_seconds
        return min(self._autoscaler_seconds, max(2 * self._read_gap, _NEW_LEADER_SECONDS))

    def chat_until(self, deadline: float, now: float) -> float:
        """Returns the endpoints that chat is likely to take, on average, before a deadline."""
        total, begin = 0.0, now
        for end, endpoints in self.chat_ahead:
            if (end := min(end, deadline)) > begin:
                total, begin = total + endpoints * (end - begin), end
        return total / (begin - now) if total else 0.0

    def note_read(self, at: float) -> None:
        if self.read_at is not None and at > self.read_at:
            self._read_gap = at - self.read_at
        self.read_at = max(at, self.read_at or at)

    @property
    def has_ceiling(self) -> bool:
        return self.ceiling < _UNLIMITED

    def overdue(self, now: float) -> bool:
        timeout = tuning.GIVE_UP_STARTS * (self.start_seconds or tuning.ASSUMED_START_SECONDS)
        return bool(self._asks) and now - self._asks[0].at > max(timeout, self._autoscaler_seconds)

    def obtainable(self, now: float) -> int:
        """Returns the most endpoints that the plan may count on. It may ask for more."""
        if self.overdue(now):
            return self.pool.up
        return min(self.ceiling, self.shortage.endpoints if self.shortage else _UNLIMITED)

    def starting(self) -> list[tuple[int, float]]:
        """Returns (endpoints, time of the request) for the endpoints that have not come up yet."""
        found, counted = [], self.pool.up
        for ask in self._asks:
            if ask.endpoints > counted:
                found.append((ask.endpoints - counted, ask.at))
                counted = ask.endpoints
        return found

    def status(self, now: float) -> ScaleStatus:
        coming = sum(count for count, _ in self.starting())
        late = min(coming, max(0, self.pool.up + coming - self.obtainable(now)))
        measured = self.pool.settings.start_time is None and bool(self._starts)
        return ScaleStatus(
            self.needed, coming - late, late, self.start_seconds, measured, self.shortage
        )

    def bid(self, need: Need, callers: float, now: float) -> Bid:
        """Works out the endpoints that the pool wants. `settle` then grants some of them."""
        if self._asks and now - self._asks[0].at > self._autoscaler_seconds:
            self._is_unread = (self.read_at or -math.inf) < self._asks[0].at
        pool = self.pool
        if not self.is_autoscaled(now):
            self._up, self._asks, self._wanted = pool.up, [], 0.0
            self._caller_peaks.clear()
            self._bid, self.callers = callers + need.endpoints, callers
        else:
            self._note_arrivals(now)
            seen = self._peak(callers, now) + sum(other.callers for other in self._others)
            self.callers = max(seen, self.forecast)
            # An endpoint that has started does the same work for the same money sooner, so it
            # stays for as long as lines fill it.
            kept = min(math.ceil(self._wanted), self.callers + need.could_fill)
            self._wanted = max(self.callers + need.endpoints, need.grow_to, kept)
            self._bid = max([self._wanted, *(other.wanted for other in self._others)])
        least = pool.settings.min_endpoints
        self._bid = max(least, min(self._bid, self.ceiling))
        if pool.settings.is_spot:
            self._learn_of_spot(now)
            if pool.settings.quota and self.shortage:  # Pending pods must not fill the quota.
                self._bid = min(self._bid, max(least, self.shortage.endpoints + 1))
        return Bid(
            pool.name,
            pool.up + sum(count for count, _ in self.starting()),
            min(self.ceiling, max(least, math.ceil(self.callers) if pool.serves_chat else 0)),
            math.ceil(self._bid),
            self.ceiling,
            need.work,
            # A caller waits for minutes at most, so it goes before any job.
            0.0 if self.callers else need.deadline - now,
            self.start_seconds or tuning.ASSUMED_START_SECONDS,
            pool.settings.is_spot,
        )

    def settle(self, turn: Turn, now: float) -> None:
        before = math.ceil(self.needed)
        self.turn, self.needed = turn, min(self._bid, turn.endpoints)
        if not before:
            self._held = now, 0  # Whether spot capacity can be had is yet to be seen.
        if not self.is_autoscaled(now):
            return
        size = math.ceil(self.needed)
        # A start that is under way is finished, unless it is in vain or others need the quota.
        most = size if self.overdue(now) else min(turn.endpoints, self.ceiling)
        coming = self.shortage.endpoints if self.shortage else most
        asks = [ask._replace(endpoints=min(ask.endpoints, most, coming)) for ask in self._asks]
        # A pod that is not scheduled has not begun to start, so its ask is always new.
        self._set_asks([*asks, ScaleUp(size, now, size > before and not self.shortage)])
        if self._asks:
            self.needed = max(self.needed, self._asks[-1].endpoints)

    def shared(self) -> SharedScale:
        callers = self._caller_peaks[0][1] if self._caller_peaks else 0.0
        history = self.history if self.pool.settings.is_spot else None
        return SharedScale(
            self._wanted,
            callers,
            self.read_at or 0.0,
            self._asks,
            self._starts,
            self.lines,
            history,
        )

    def adopt(self, others: Sequence[SharedScale], now: float) -> None:
        self._note_arrivals(now)
        self._others = others
        for other in others:
            if other.read_at:
                self.note_read(other.read_at)
            self._set_asks([*self._asks, *other.asks])
            self._starts = max(self._starts, other.starts, key=lambda starts: starts[-1:])
            for model, times in other.lines.items():
                self.lines.setdefault(model, times)
            if other.history and other.history.asked_seconds > self.history.asked_seconds:
                self.history = other.history

    def _learn_of_spot(self, now: float) -> None:
        (then, before), asked = self._held, math.ceil(self.needed)
        held = min(asked, self.obtainable(now))
        self._held = now, held
        if asked and 0 < now - then < _MAX_START_SECONDS:
            self.history.add(now - then, held / asked, max(0, min(before, asked) - held) / asked)

    def _note_arrivals(self, now: float) -> None:
        before, self._up = self._up, self.pool.up
        ask = next((ask for ask in self._asks if ask.endpoints >= self._up), None)
        if self._up > before and self._asks:
            ask = ask or self._asks[-1]
            if ask.timed and 0 < now - ask.at < _MAX_START_SECONDS:
                self._starts = [*self._starts, (now, now - ask.at)][-_STARTS_KEPT:]
        self._set_asks(self._asks)

    def _set_asks(self, asks: list[ScaleUp]) -> None:
        self._asks, most = [], self.pool.up
        for ask in sorted(asks, key=lambda ask: ask.at):
            if ask.endpoints > most:
                self._asks.append(ask)
                most = ask.endpoints

    def _peak(self, callers: float, now: float) -> float:
        """Returns the callers' peak within one start-up time, which regrowth would take."""
        peaks = self._caller_peaks
        while peaks and peaks[-1][1] <= callers:
            peaks.pop()
        peaks.append((now, callers))
        while now - peaks[0][0] > (self.start_seconds or tuning.ASSUMED_START_SECONDS):
            peaks.popleft()
        return peaks[0][1]


def _ceiling(policy: Policy, name: str) -> int:
    pool = policy.pools[name]
    most = pool.scale.max if pool.scale else _UNLIMITED
    if pool.quota is None:
        return most
    others = (p for n, p in policy.pools.items() if p.quota == pool.quota and n != name)
    return min(most, policy.quotas[pool.quota] - sum(other.min_endpoints for other in others))


class Scaling:
    """The `PoolScale` of every pool."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._scales: dict[str, PoolScale] = {}
        self._policy: Policy | None = None

    def of(self, pool: PoolState) -> PoolScale:
        scale = self._scales.get(pool.name)
        if scale is None or scale.pool is not pool:
            scale = self._scales[pool.name] = PoolScale(
                pool, self._fleet.timings.autoscaler_seconds
            )
        return scale

    def all(self) -> dict[str, PoolScale]:
        scales = {name: self.of(pool) for name, pool in self._fleet.pools.items()}
        if self._policy is not self._fleet.policy:
            self._policy = self._fleet.policy
            for name, scale in scales.items():
                scale.ceiling = _ceiling(self._policy, name)
        return scales

    def autoscaled(self, now: float) -> dict[str, PoolScale]:
        return {name: scale for name, scale in self.all().items() if scale.is_autoscaled(now)}

    def update(self, needs: Mapping[str, Need], callers: Mapping[str, float], now: float) -> None:
        scales, turns = self.all(), dict[str, Turn]()
        bids = {n: s.bid(needs.get(n) or Need(), callers[n], now) for n, s in scales.items()}
        for quota, size in self._fleet.policy.quotas.items():
            sharing = [bids[n] for n, s in scales.items() if s.pool.settings.quota == quota]
            turns |= take_turns(size, sharing)
        for name, scale in scales.items():
            scale.settle(turns.get(name, Turn(_UNLIMITED)), now)

    def shared(self, now: float) -> dict[str, SharedScale]:
        return {name: scale.shared() for name, scale in self.autoscaled(now).items()}

    def adopt(self, replicas: Sequence[Mapping[str, SharedScale]], now: float) -> None:
        for name, scale in self.all().items():
            scale.adopt([pools[name] for pools in replicas if name in pools], now)
