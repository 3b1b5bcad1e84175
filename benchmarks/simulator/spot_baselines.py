"""Baselines for renting spot capacity under deadlines, and the optimum with hindsight.

They treat work as a fluid, know its exact size, and lose nothing when an endpoint is reclaimed. So
each is a little better than it could be in a router. Work and time are in hours of one whole pool,
and a bill is in hours of the whole on-demand pool.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog

STEP = 1 / 60


class Night(NamedTuple):
    """Jobs that are submitted at once, in deadline order, and each spot pool's state by step."""

    works: list[float]
    deadlines: list[float]
    spot: list[list[bool]]
    start: float
    spot_price: float


def hindsight(night: Night) -> float:
    """A linear program over how many endpoints run from each spell's start to each possible end.

    It may rent a fraction of an endpoint, so no real schedule costs less.
    """
    spells = [(0.0, math.inf, 1.0)]
    for states in night.spot:
        step = 0
        for is_up, run in itertools.groupby(states):
            begin, step = step, step + len(list(run))
            spells += [(begin * STEP, step * STEP, night.spot_price)] * is_up
    rentals = [
        (number, begin, end, price)
        for number, (begin, last, price) in enumerate(spells)
        for end in {min(last, deadline) for deadline in night.deadlines}
        if end > begin + night.start
    ]
    work_by = [
        [-max(0.0, min(end, deadline) - begin - night.start) for _, begin, end, _ in rentals]
        for deadline in night.deadlines
    ]
    sizes = [[float(each[0] == number) for each in rentals] for number in range(len(spells))]
    bounds = [*-np.cumsum(night.works), *[1.0] * len(spells)]
    costs = [(end - begin) * price for _, begin, end, price in rentals]
    return linprog(costs, work_by + sizes, bounds).fun


def on_demand_only(night: Night) -> float:
    """The fewest on-demand endpoints that meet the deadlines."""
    return hindsight(night._replace(spot=[]))


class _Fleet:
    """The spot pools and, last, the on-demand pool."""

    def __init__(self, night: Night) -> None:
        self.night, self.step, self.done, self.bill = night, 0, 0.0, 0.0
        self.ages: list[float | None] = [None] * (len(night.spot) + 1)
        self.totals = list(itertools.accumulate(night.works))

    @property
    def now(self) -> float:
        return self.step * STEP

    @property
    def job(self) -> int:
        return sum(self.done >= total for total in self.totals)

    @property
    def slack(self) -> float:
        """The time to spare if the on-demand pool were asked for now."""
        pairs = list(zip(self.night.deadlines, self.totals, strict=True))[self.job :]
        latest = min(deadline - (total - self.done) for deadline, total in pairs)
        return latest - self.now - self.night.start

    def spot_to_use(self, at_once: int) -> list[int]:
        available = [pool for pool, states in enumerate(self.night.spot) if states[self.step]]
        return sorted(available, key=lambda pool: -(self.ages[pool] or 0))[:at_once]

    def run(self, spot: list[int], on_demand: bool) -> None:
        for pool, age in enumerate(self.ages):
            is_spot = pool < len(self.night.spot)
            if pool in spot if is_spot else on_demand:
                self.ages[pool] = (age or 0.0) + STEP
                self.bill += STEP * (self.night.spot_price if is_spot else 1)
                self.done += STEP * ((age or 0.0) >= self.night.start - 1e-9)
            else:
                self.ages[pool] = None
        self.step += 1


def last_safe_moment(night: Night, at_once: int, keeps_spot: bool) -> float:
    """Uses spot while there is slack, and then on demand until the job in hand has ended."""
    fleet, paying_for = _Fleet(night), None
    while fleet.job < len(night.works):
        if fleet.slack <= STEP:
            paying_for = fleet.job
        is_paying = paying_for == fleet.job
        fleet.run(fleet.spot_to_use(at_once) if keeps_spot or not is_paying else [], is_paying)
    return fleet.bill


def uniform_progress(night: Night, at_once: int) -> float:
    """Wu et al.'s policy (NSDI 2024) for each job in turn, with their hysteresis and safety net."""
    fleet, job, is_paying = _Fleet(night), None, False
    while fleet.job < len(night.works):
        if fleet.job != job:
            job, began, is_safe = fleet.job, fleet.now, True
            window = fleet.slack + night.start + night.works[job]
            pace, before = night.works[job] / window, fleet.totals[job] - night.works[job]
        lead = (fleet.done - before) / pace - (fleet.now - began)
        spot = fleet.spot_to_use(at_once)
        is_safe &= fleet.slack > STEP
        is_paying = lead < 2 * night.start if is_paying else not spot and lead < 0
        is_paying |= not is_safe
        fleet.run([] if is_paying else spot, is_paying)
    return fleet.bill
