"""Whether to buy TPUs for a day's work, and how firm that answer is. The pools are gpu and tpu."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from crossdock_policies.sim.day.fleet import DayFleet
from crossdock_policies.sim.day.sizing import DaySizer, DaySizing
from crossdock_policies.sim.profiles import profile_of
from crossdock_policies.sim.sizing import SizingError

_NEARLY_FREE, _PROHIBITIVE = 0.01, 1000
"""Factors on the TPU's price, at the two ends of the search for the break-even price."""


@dataclass(frozen=True, slots=True)
class Case:
    """The cheapest fleet if the pools run at `speeds` times the speed of their profiles."""

    speeds: dict[str, float]
    fleet: DayFleet | None
    usd_per_hour: dict[str, float]
    """The cost of GPUs alone, and of TPUs: alone, or beside GPUs if that is the cheapest fleet.

    It is infinite where no such fleet meets the goals.
    """

    @property
    def buys_tpus(self) -> bool | None:
        return bool(self.fleet.endpoints["tpu"]) if self.fleet else None


@dataclass(frozen=True, slots=True)
class Verdict:
    """The cheapest fleet, the TPU price that would change it, and what the errors leave open."""

    fleet: DayFleet
    sizing: DaySizing
    flip_price: float | None
    """The hourly price below which TPU endpoints pay. It is None if GPUs alone miss the goals."""
    cases: tuple[Case, Case, Case]
    """The profiles as they are, then their errors in the TPUs' disfavour, then in their favour."""

    @property
    def is_too_close(self) -> bool:
        return len({case.buys_tpus for case in self.cases}) > 1

    def usd_range(self, pool: str) -> tuple[float, float]:
        costs = [case.usd_per_hour[pool] for case in self.cases]
        return min(costs), max(costs)

    def doubt_usd(self, pool: str) -> float:
        """How far the pool's error moves its hourly cost toward the other answer."""
        expected, *others = self.cases
        usd = expected.usd_per_hour[pool]
        costs = (case.usd_per_hour[pool] for case in others if case.buys_tpus != expected.buys_tpus)
        return max((abs(cost - usd) for cost in costs if cost != usd), default=0.0)


def reach_verdict(
    sizer: DaySizer, tpu_price: float, on_stage: Callable[[str], None] = lambda stage: None
) -> Verdict:
    on_stage("Sizing the fleets")
    sizing = sizer.size()
    if (fleet := sizing.fleets["crossdock"]) is None:
        raise SizingError("no fleet was found that meets the goals")
    gpu, tpu = (profile_of(fleet.strategy.policy.pools[name])[0] for name in ("gpu", "tpu"))
    expected = _case(sizer, {"gpu": 1.0, "tpu": 1.0}, tpu_price)
    on_stage("Sizing again with fast GPUs and slow TPUs")
    against = _case(sizer, {"gpu": gpu.max_speed, "tpu": tpu.min_speed}, tpu_price)
    on_stage("Sizing again with slow GPUs and fast TPUs")
    favour = _case(sizer, {"gpu": gpu.min_speed, "tpu": tpu.max_speed}, tpu_price)
    return Verdict(fleet, sizing, _flip_price(sizer, tpu_price), (expected, against, favour))


def _case(sizer: DaySizer, speeds: dict[str, float], tpu_price: float) -> Case:
    usd = dict.fromkeys(speeds, math.inf)
    try:
        sizer = sizer if set(speeds.values()) == {1} else sizer.scaled(speeds)
    except SizingError:  # The goal is out of reach at these speeds.
        return Case(speeds, None, usd)
    # A prohibitive price on one kind of chip picks the other kind alone, at no extra replay.
    for pool, other in (("gpu", "tpu"), ("tpu", "gpu")):
        alone = sizer.size({other: tpu_price * _PROHIBITIVE}, against=()).fleets["crossdock"]
        if alone and not alone.endpoints[other]:
            usd[pool] = alone.usd_per_hour
    fleet = sizer.size(against=()).fleets["crossdock"]
    if fleet and fleet.endpoints["tpu"]:
        usd["tpu"] = fleet.usd_per_hour
    return Case(speeds, fleet, usd)


def _flip_price(sizer: DaySizer, tpu_price: float) -> float | None:
    def cheapest(price: float) -> DayFleet:
        fleet = sizer.size({"tpu": price}, against=()).fleets["crossdock"]
        assert fleet is not None  # a price only picks among the fleets that were found
        return fleet

    without = cheapest(tpu_price * _PROHIBITIVE)
    if without.endpoints["tpu"]:
        return None
    price, flip = tpu_price * _NEARLY_FREE, 0.0
    # Each round raises the price to where the cheapest fleet so far costs as much as GPUs alone.
    while (saving := without.usd_per_hour - (fleet := cheapest(price)).usd_per_hour) > 1e-6:
        flip = price = price + saving / fleet.billed["tpu"]
    return flip
