"""The cheapest fleet for a day, for Crossdock and for each baseline.

Fleets are searched along a few lines that no price affects: GPUs alone, TPUs alone, and TPUs beside
all or half of the GPUs that chat needs. Another price then only picks among what was found.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NamedTuple

from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.sim import baselines
from crossdock_policies.sim.baselines import Strategy, with_lanes
from crossdock_policies.sim.day.fleet import DayFleet, fleet_of, keeps_up, replay_day
from crossdock_policies.sim.day.load import DayLoad, build_day, build_peak
from crossdock_policies.sim.day.slots import slots_for
from crossdock_policies.sim.hindsight import Hindsight
from crossdock_policies.sim.profiles import profile_of
from crossdock_policies.sim.sizing import (
    MAX_OVER_BOUND,
    Counts,
    Ladder,
    OnReplay,
    SizedFleet,
    SizingError,
    check_goal_is_reachable,
    fleets_by_price,
    smallest_fleet,
)
from crossdock_policies.sim.workload import Workload

BASELINES = ("gpu-only", "tpu-only", "static-split", "saturation-gate", "shared-pool", "restart")


@dataclass(frozen=True, slots=True)
class DaySizing:
    """The cheapest fleet of each strategy, at one set of prices."""

    fleets: dict[str, DayFleet | None]
    """Each strategy's fleet, or None if the search found none."""
    lower_bound: SizedFleet | None
    """The lower bound for reserved fleets. It is None if a pool is on demand."""

    @property
    def best_baseline(self) -> tuple[str, DayFleet] | None:
        found = [(name, f) for name, f in self.fleets.items() if f and name != "crossdock"]
        return min(found, key=lambda pair: pair[1].usd_per_hour, default=None)


class _Line(NamedTuple):
    """Fleets that differ in the size of one pool."""

    grown: str
    gpus: int = 0


class DaySizer:
    """Sizes fleets for one day, and remembers its replays.

    `policy` sets the goals, and has two pools with hourly prices: chat's ("GPU") and the batch
    lane's ("TPU"). The sizer chooses each lane's pools and `max_concurrency`.
    """

    def __init__(
        self,
        policy: Policy,
        load: DayLoad,
        on_replay: OnReplay = lambda strategy, counts: None,
        seconds: float | None = None,
    ) -> None:
        self._gpu, self._tpu = policy.lanes.interactive.pools[0], policy.lanes.batch.pools[0]
        if self._gpu == self._tpu or len(policy.pools) != 2:
            raise SizingError("sizing a day needs two pools: one for chat and one for batch work")
        for name, pool in policy.pools.items():
            if not pool.usd_per_endpoint_hour:
                raise SizingError(f"sizing needs a price; give pool {name!r} usd_per_endpoint_hour")
        self.workload = build_day(load, seconds or load.short_day_seconds)
        if not self.workload.calls:
            raise SizingError("the day has no chat; give more calls a second")
        self._peak = build_peak(load)
        self._on_replay = on_replay
        self._keeps_up: dict[object, bool] = {}
        self._replays: dict[object, DayFleet | Lane] = {}
        self._adopt(policy)

    def scaled(self, speeds: Mapping[str, float]) -> "DaySizer":
        """A copy whose pools are `speeds` times as fast. It shares the unaffected replays."""
        changes = {}
        for name, speed in speeds.items():
            profile = profile_of(self._policy.pools[name])[0]
            keys = ("step_ms", "sequence_ms", "context_ms")
            times = {key: getattr(profile, key) / speed for key in keys}
            rate = {"prefill_tokens_per_second": profile.prefill_tokens_per_second * speed}
            changes[name] = {"profile": profile.model_copy(update=times | rate)}
        other = copy.copy(self)
        other._adopt(self._policy.with_pools(changes))
        return other

    def size(
        self, prices: Mapping[str, float] | None = None, against: Iterable[str] = BASELINES
    ) -> DaySizing:
        """The cheapest fleets. `prices` replaces some pools' hourly prices, at no extra replay."""
        changes = {name: {"usd_per_endpoint_hour": usd} for name, usd in (prices or {}).items()}
        policy = _pooled(self._policy, [self._gpu, self._tpu]).with_pools(changes)
        usd = {name: pool.usd_per_endpoint_hour or 0.0 for name, pool in policy.pools.items()}
        fleets = {}
        for name in ("crossdock", *against):
            priced = (
                replace(fleet, usd_per_hour=sum(usd[n] * fleet.billed[n] for n in usd))
                for fleet in self._candidates(name)
            )
            fleets[name] = min(priced, key=lambda fleet: fleet.usd_per_hour, default=None)
        bounds = (SizedFleet(c, p) for p, c in fleets_by_price(policy) if self._could_serve(c))
        reserved = not any(pool.metered for pool in policy.pools.values())
        return DaySizing(fleets, next(bounds, None) if reserved else None)

    def _adopt(self, policy: Policy) -> None:
        both = _pooled(policy, [self._gpu, self._tpu])
        check_goal_is_reachable(both, self.workload)
        self._policy = policy
        self._found: dict[tuple[str, _Line], DayFleet | None] = {}
        self._lines: list[_Line] = []
        unlimited = {name: {"max_concurrency": 1_000_000} for name in policy.pools}
        self._bounds = [
            Hindsight(both.with_pools(unlimited), work) for work in (self.workload, self._peak)
        ]

    def _could_serve(self, counts: Counts) -> bool:
        return all(bound.could_serve(counts) for bound in self._bounds)

    def _candidates(self, name: str) -> Iterator[DayFleet]:
        rivals = ("saturation-gate", "shared-pool", "static-split")
        if name in ("gpu-only", "tpu-only"):
            line = _Line(self._gpu if name == "gpu-only" else self._tpu)
            searches = [(rival, line) for rival in rivals]
        else:
            searches = [(name, line) for line in self._all_lines()]
        for search in searches:
            if search not in self._found:
                self._found[search] = self._smallest_on(*search)
            if fleet := self._found[search]:
                yield fleet

    def _all_lines(self) -> list[_Line]:
        if not self._lines:
            gpus, has_batch = self._gpus_for_chat(), self.workload.jobs or self.workload.runs
            beside = sorted({gpus, gpus // 2} - {0}) if has_batch else []
            self._lines = [_Line(self._gpu), _Line(self._tpu)]
            self._lines += [_Line(self._tpu, size) for size in beside]
        return self._lines

    def _gpus_for_chat(self) -> int:
        chat = Workload(self.workload.calls, (), self.workload.seconds)
        strategy = Strategy("chat alone", _pooled(self._with_slots(), [self._gpu]))
        bound = Hindsight(strategy.policy, chat)
        low = _first(lambda size: bound.could_serve({self._gpu: size}))
        sizes = range(low, MAX_OVER_BOUND * (low + 1) + 1)
        replay, others = partial(self._replay, chat), {self._gpu: 0, self._tpu: 0}
        fleet = smallest_fleet(replay, [[strategy]], others, self._gpu, sizes, low + 1)
        return fleet.endpoints[self._gpu] if fleet else 0

    def _smallest_on(self, name: str, line: _Line) -> DayFleet | None:
        others = {self._gpu: line.gpus, self._tpu: 0}
        low = _first(lambda size: self._could_serve(others | {line.grown: size}))
        alone = _first(lambda size: self._could_serve({line.grown: size}))
        known = (f for (_, on), f in self._found.items() if f and on == line)
        guess = min((fleet.endpoints[line.grown] for fleet in known), default=low + alone // 4)
        sizes = range(low, MAX_OVER_BOUND * (alone + 1) + 1)
        if line.gpus:  # A mixed fleet that contains a whole unmixed one costs more at any price.
            gpus, tpus = (self._found.get((name, _Line(pool))) for pool in (self._gpu, self._tpu))
            if gpus and gpus.endpoints[self._gpu] <= line.gpus:
                return None
            sizes = range(low, tpus.endpoints[self._tpu]) if tpus else sizes
        replay = partial(self._replay, self.workload)
        return smallest_fleet(replay, self._ladders(name, line), others, line.grown, sizes, guess)

    def _ladders(self, name: str, line: _Line) -> list[Ladder]:
        pools = [self._gpu, self._tpu] if line.gpus else [line.grown]
        roomy, tight = self._with_slots(), self._with_slots(pools)
        pooled = _pooled(roomy, pools)
        apart = [
            with_lanes(policy, [self._gpu], [self._tpu], [self._tpu], [self._gpu])
            for policy in (self._with_slots([self._tpu]), self._with_slots([self._tpu], False))
            if line.gpus
        ]
        if name == "static-split":
            return [[baselines.static_split(policy) for policy in apart]] if apart else []
        if name == "shared-pool":
            return [baselines.shared_pools(pooled)]
        if name == "saturation-gate":
            return [baselines.gates(policy) for policy in (pooled, *apart[-1:])]
        policies = [pooled, *apart[-1:]]
        if any(tight.pools[n].max_concurrency < roomy.pools[n].max_concurrency / 2 for n in pools):
            policies.append(_pooled(tight, pools))
        if name == "restart":
            return [[baselines.restart(policy)] for policy in policies]
        return [[Strategy(name, policy)] for policy in policies]

    def _with_slots(self, for_lines: Sequence[str] = (), paced: bool = True) -> Policy:
        """The policy with `max_concurrency` set to suit chat.

        The pools `for_lines` suit job lines instead, within chat's per-token goal if `paced`.
        """
        lines = [line for job in self.workload.jobs for line in job.lines]
        changes = {}
        for name, pool in self._policy.pools.items():
            profile, goal = profile_of(pool)[0], self._policy.lanes.interactive.tpot_p95
            if name in for_lines and lines:
                slots = slots_for(profile, lines, goal if paced else None)
            else:
                slots = slots_for(profile, self.workload.calls[:2000], goal)
            changes[name] = {"max_concurrency": slots, "cache_tokens": profile.cache_tokens}
        return self._policy.with_pools(changes)

    def _replay(self, workload: Workload, strategy: Strategy, counts: Counts) -> DayFleet | Lane:
        """The fleet, or the lane whose goal it missed."""
        policy = strategy.policy
        used = [
            (size, policy.pools[name].model_dump_json()) for name, size in counts.items() if size
        ]
        chat = (policy.lanes.interactive.model_dump_json(), *used)
        if chat not in self._keeps_up:
            self._keeps_up[chat] = keeps_up(policy, counts, self._peak)
        if not self._keeps_up[chat]:
            return "interactive"
        key = (strategy.name, strategy.setting, policy.lanes.model_dump_json(), *used)
        if key not in self._replays:
            self._on_replay(strategy, counts)
            record = replay_day(strategy, counts, workload, stop_on_failure=True)
            self._replays[key] = record.failed_lane or fleet_of(strategy, counts, record, workload)
        return self._replays[key]


def _pooled(policy: Policy, pools: list[str]) -> Policy:
    return with_lanes(policy, pools, [], pools, [])


def _first(holds: Callable[[int], bool]) -> int:
    return next(filter(holds, count(1)))
