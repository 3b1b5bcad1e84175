"""Works out, hour by hour, what a fleet of reserved endpoints leaves to rent, and the bill.

A week of calls is too long to replay for every fleet, so work is counted in endpoint-hours.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from statistics import fmean
from typing import NamedTuple

import msgspec

from crossdock_policies import tuning
from crossdock_policies.deadlines.chat_forecast import HOUR
from crossdock_policies.policy.schema import Policy
from crossdock_policies.sim.advice.demand import Chip, History, JobWork, chat_endpoints
from crossdock_policies.sim.sizing import Counts
from crossdock_policies.sim.spot import generate

ON_DEMAND, SPOT = "on-demand", "spot"
_HASTE = 2
"""A rented pool may run a job at this many times an even pace, so the job can wait for spot."""
_ZONES, _MOMENTS = 50, 48
_ROUNDING = 1e-9


class Purchase(msgspec.Struct):
    """The endpoints of one chip on one term."""

    chip: str
    term: str
    endpoints: int
    """For a rented term, the pool's `scale.max`."""
    usd_per_endpoint_hour: float
    by_hour: list[float]
    """The endpoints that are paid for in each hour of the history."""

    @property
    def usd_per_hour(self) -> float:
        return fmean(self.by_hour) * self.usd_per_endpoint_hour


class Plan(NamedTuple):
    """A fleet that serves the whole history."""

    purchases: list[Purchase]
    usd_per_hour: float


class _Job(NamedTuple):
    window_hours: float
    overlaps: list[tuple[int, float]]
    """Each hour in which the job may run, and the part of that hour."""
    hours: dict[str, float]
    """The job's endpoint-hours on each chip that may run it."""


class Bills:
    """Prices fleets for one history."""

    def __init__(self, policy: Policy, chips: Mapping[str, Chip], history: History) -> None:
        self._chips, self._hours = chips, len(history.chat)
        self.chat = {
            name: needs
            for name, chip in chips.items()
            if "interactive" in chip.lanes and (needs := chat_endpoints(policy, chip, history.chat))
        }
        """The endpoints that chat needs in each hour, on each chip that can meet its goals."""
        self._busy = [hour for hour, work in enumerate(history.chat) if work.requests]
        # Jobs with nearly the same times are planned as one, since there may be thousands.
        alike: dict[object, JobWork] = {}
        for job in sorted(history.jobs, key=lambda job: job.due - job.submitted):
            key = int(job.submitted), int(job.due), job.chip
            first = alike.get(key)
            alike[key] = first._replace(work=first.work.plus(job.work)) if first else job
        self._jobs = [
            _Job(
                job.due - job.submitted,
                [
                    (hour % self._hours, min(job.due, hour + 1) - max(job.submitted, hour))
                    for hour in range(math.floor(job.submitted), math.ceil(job.due))
                ],
                {
                    name: max(_ROUNDING, chip.hours_for(job.work, policy.lanes.interactive))
                    for name, chip in chips.items()
                    if name == job.chip or (job.chip is None and "batch" in chip.lanes)
                },
            )
            for job in sorted(alike.values(), key=lambda job: job.due)
        ]

    def most_useful(self, chip: str) -> int:
        """A number of endpoints at which this chip alone could serve all the work that it may."""
        needs = list(self.chat.get(chip, [0.0] * self._hours))
        for job in self._jobs:
            for hour, _ in job.overlaps:
                needs[hour] += job.hours.get(chip, 0) / job.window_hours
        return math.ceil(max(needs) * _HASTE)

    def plan(self, reserved: Counts, terms: Mapping[str, str], may_rent: bool) -> Plan | None:
        """The plan with these reserved endpoints, or None if some work has nowhere to run."""
        free = {name: [float(reserved.get(name, 0))] * self._hours for name in self._chips}
        rental = _Rental(self._chips if may_rent else {}, self._hours)
        for hour in self._busy:
            left = 1.0
            for name, needs in self.chat.items():
                taken = min(free[name][hour], left * needs[hour])
                free[name][hour] -= taken
                left -= taken / max(_ROUNDING, needs[hour])
            if left > _ROUNDING and not rental.add_chat(
                hour, {n: left * c[hour] for n, c in self.chat.items()}
            ):
                return None
        unused = {name: list(endpoints) for name, endpoints in free.items()}
        for job in self._jobs:
            left = 1.0
            for hour, part in job.overlaps:
                for name, hours in job.hours.items():
                    taken = min(unused[name][hour], free[name][hour] * part, left * hours)
                    unused[name][hour] -= taken
                    left -= taken / hours
                if left <= _ROUNDING:
                    break
            if left > _ROUNDING and not rental.add_job(job, left):
                return None
        purchases = [
            Purchase(name, term, count, self._chips[name].prices[term], [count] * self._hours)
            for name, term in terms.items()
            if (count := reserved[name])
        ] + rental.purchases()
        return Plan(purchases, sum(each.usd_per_hour for each in purchases))


class _Rental:
    """The endpoints that are rented in each hour, by chip and term."""

    def __init__(self, chips: Mapping[str, Chip], hours: int) -> None:
        self._chips = chips
        self._paid = defaultdict[tuple[str, str], list[float]](lambda: [0.0] * hours)
        self._needed = defaultdict[tuple[str, str], list[float]](lambda: [0.0] * hours)

    def add_chat(self, hour: int, needs: Mapping[str, float]) -> bool:
        """Chat is rented on demand only, and one start-up time before it is needed."""
        if (name := self._cheapest(needs, ON_DEMAND)) is None:
            return False
        paid, endpoints = self._paid[name, ON_DEMAND], math.ceil(needs[name] - _ROUNDING)
        started = max(0.0, endpoints - paid[hour - 1]) if hour else 0
        paid[hour] += endpoints + started * self._chips[name].start_hours
        self._needed[name, ON_DEMAND][hour] += needs[name] * tuning.FORECAST_HEADROOM
        return True

    def add_job(self, job: _Job, part: float) -> bool:
        """Spot is rented only beside enough on-demand endpoints to meet the deadline alone."""
        hours = {
            name: job.hours[name] * part
            for name, chip in self._chips.items()
            if name in job.hours and chip.start_hours < job.window_hours
        }
        if (fallback := self._cheapest(hours, ON_DEMAND)) is None:
            return False
        shares = {(fallback, ON_DEMAND): 1.0}
        spot = self._cheapest(hours, SPOT)
        if spot and self._usd(hours, spot, SPOT) < self._usd(hours, fallback, ON_DEMAND):
            share = _spot_share(math.ceil(job.window_hours), self._chips[spot].start_hours)
            shares = {(fallback, ON_DEMAND): 1 - share, (spot, SPOT): share}
        for (name, term), share in shares.items():
            start = self._chips[name].start_hours
            endpoints = _HASTE * hours[name] / (job.window_hours - start)
            paid = share * (hours[name] + math.ceil(endpoints) * start)
            for hour, overlap in job.overlaps:
                self._paid[name, term][hour] += paid * overlap / job.window_hours
                self._needed[name, term][hour] += endpoints
        return True

    def purchases(self) -> list[Purchase]:
        most = {key: math.ceil(max(needed)) for key, needed in self._needed.items()}
        return [
            Purchase(name, term, most[name, term], self._chips[name].prices[term], paid)
            for (name, term), paid in self._paid.items()
        ]

    def _cheapest(self, hours: Mapping[str, float], term: str) -> str | None:
        offered = (
            name for name, chip in self._chips.items() if name in hours and term in chip.prices
        )
        return min(offered, key=lambda name: self._usd(hours, name, term), default=None)

    def _usd(self, hours: Mapping[str, float], name: str, term: str) -> float:
        return hours[name] * self._chips[name].prices[term]


@cache
def _spot_share(window_hours: int, start_hours: float) -> float:
    """The part of a job that one spot pool does before its deadline, over generated zones."""
    seconds, shares = window_hours * HOUR, []
    moments = [seconds * step / _MOMENTS for step in range(_MOMENTS)]
    for seed in range(_ZONES):
        zone = generate(f"advice {seed}", seconds)
        serving = fmean(zone.at(now) * zone.at(now - start_hours * HOUR) for now in moments)
        shares.append(min(1.0, _HASTE * serving))
    return fmean(shares)
