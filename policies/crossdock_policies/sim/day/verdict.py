"""Whether to buy TPUs for a day's work, and how firm that answer is. The pools are gpu and tpu."""

from collections.abc import Callable
from dataclasses import dataclass

from crossdock_policies.sim.day.fleet import DayFleet
from crossdock_policies.sim.day.sizing import DaySizer, DaySizing
from crossdock_policies.sim.sizing import SizingError

PROFILE_ERROR = 0.25
_NEARLY_FREE, _PROHIBITIVE = 0.01, 1000
"""Factors on the TPU's price, at the two ends of the search for the break-even price."""


@dataclass(frozen=True, slots=True)
class Doubt:
    """The cheapest fleet if one pool's profile is off, in the way that hurts the answer."""

    pool: str
    speed: float
    fleet: DayFleet | None
    holds: bool


@dataclass(frozen=True, slots=True)
class Verdict:
    """The cheapest fleet, the TPU price that would change it, and its sensitivity to errors."""

    fleet: DayFleet
    sizing: DaySizing
    flip_price: float | None
    """The hourly price below which TPU endpoints pay. It is None if GPUs alone miss the goals."""
    doubts: list[Doubt]


def reach_verdict(
    sizer: DaySizer, tpu_price: float, on_stage: Callable[[str], None] = lambda stage: None
) -> Verdict:
    on_stage("Sizing the fleets")
    sizing = sizer.size()
    if (fleet := sizing.fleets["crossdock"]) is None:
        raise SizingError("no fleet was found that meets the goals")
    buys = bool(fleet.endpoints["tpu"])
    doubts = []
    for pool in ("tpu", "gpu"):
        speed = 1 - PROFILE_ERROR if buys == (pool == "tpu") else 1 + PROFILE_ERROR
        on_stage(f"Sizing again with {pool.upper()}s {speed:.0%} as fast")
        try:
            other = sizer.scaled({pool: speed}).size(against=()).fleets["crossdock"]
        except SizingError:  # the goal is out of reach at that speed
            other = None
        holds = other is not None and bool(other.endpoints["tpu"]) == buys
        doubts.append(Doubt(pool, speed, other, holds))
    return Verdict(fleet, sizing, _flip_price(sizer, tpu_price), doubts)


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
