"""Rents spot capacity for jobs, and holds other metered pools back until the last safe moment.

The invariant is that, if all spot capacity vanished now, the other pools could still meet every
deadline, counting their start-up time and their limits. So spot endpoints never count toward a
deadline. The lines that they finish only put off the moment at which the fallback must start.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from crossdock_policies import tuning
from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.deadlines.growth import Growth
from crossdock_policies.deadlines.supply import Supply, Unmet


class Deferral(NamedTuple):
    """A fallback pool that need not be asked for yet."""

    supply: Supply
    """What it will give, with its endpoints all yet to come."""
    seconds: float
    is_sampled: bool
    """One endpoint runs already, because nothing else could time the job's lines."""


class _Pace(NamedTuple):
    """How a fallback pool would run one part of a job."""

    unmet: Unmet
    supply: Supply
    work: float
    """The endpoint-seconds of the lines."""
    start: float
    slow_line: float
    is_known: bool


class SpotPlan:
    """Which spot pools each part of a job uses, and whether its fallback can wait."""

    def __init__(self, unmet: Sequence[Unmet], growth: Mapping[str, Growth], now: float) -> None:
        """`unmet` must be in deadline order. This adds the spot pools' needs to `growth`."""
        self._growth, self._now = growth, now
        self.pools: dict[tuple[JobState, int], list[str]] = {}
        self.deferrals: dict[tuple[JobState, int], Deferral] = {}
        if not any(each.spot for each in unmet):
            return
        # Pools of one quota fall back on the same endpoints, so their jobs are planned together.
        by_limit: dict[tuple[str | None, str], list[_Pace]] = defaultdict(list)
        backlog: dict[str, float] = defaultdict(float)
        for each in unmet:
            pace = self._pace_on_fallback(each)
            if pace:
                pool = pace.supply.pool
                by_limit[pool.settings.quota, "" if pool.settings.quota else pool.name].append(pace)
            if chosen := self._ask_for_spot(each, pace, backlog):
                self.pools[each.job, each.part] = chosen
        for paces in by_limit.values():
            if hedged := [
                pace for pace in paces if (pace.unmet.job, pace.unmet.part) in self.pools
            ]:
                self._time_fallback(paces, hedged)

    def _pace_on_fallback(self, unmet: Unmet) -> _Pace | None:
        job, part = unmet.job, unmet.part
        for supply in unmet.others:
            growth = self._growth.get(supply.pool.name) if supply.own else None
            if growth and growth.certain:
                (seconds, slow, is_measured), start = (
                    growth.line_seconds(job, part),
                    growth.delay(job),
                )
            elif supply.endpoints:
                seconds, is_measured, start = supply.line_seconds, supply.measured, 0.0
                slow = max(seconds, job.longest_line)
            else:
                continue
            slots = supply.pool.settings.max_concurrency
            # The first lines to end are the short ones, so a few say little.
            enough = min(tuning.LINES_TO_TRUST, slots, unmet.lines)
            is_known = is_measured and job.steady_output(part)[1] >= enough
            return _Pace(unmet, supply, unmet.lines * seconds / slots, start, slow, is_known)
        return None

    def _ask_for_spot(
        self, unmet: Unmet, fallback: _Pace | None, backlog: dict[str, float]
    ) -> list[str]:
        """Asks the cheapest spot pools, as many as make it likely that they do all the work."""
        job, chosen, cover = unmet.job, [], 0.0
        window = max(job.demand.deadline - self._now, 1e-3)
        limit = _usd_per_line(fallback.supply) if fallback else None
        for supply in sorted(unmet.spot, key=lambda each: self._spot_usd(each, job) or 0.0):
            if cover >= tuning.SPOT_COVER or (self._spot_usd(supply, job) or 0.0) > (
                limit or math.inf
            ):
                break
            name, slots = supply.pool.name, supply.pool.settings.max_concurrency
            chosen.append(name)
            backlog[name] += unmet.lines * supply.line_seconds / slots
            if growth := self._growth.get(name) if supply.own else None:
                growth.rent(job, unmet.lines / slots, backlog[name], supply.measured)
            # A pool that has no capacity now is asked all the same, since pending pods are free.
            if not (growth and growth.is_short):
                cover += self._expected_seconds(supply, job, window) / backlog[name]
        return chosen

    def _spot_usd(self, supply: Supply, job: JobState) -> float | None:
        """Returns the price of a line, with the starts that reclaimed endpoints have to repeat."""
        usd, growth = _usd_per_line(supply), self._growth.get(supply.pool.name)
        return (usd and growth and usd / growth.history.useful_share(growth.delay(job))) or usd

    def _expected_seconds(self, supply: Supply, job: JobState, window: float) -> float:
        """Returns the endpoint-seconds that a spot pool is likely to give within `window`."""
        growth = self._growth.get(supply.pool.name)
        if growth is None:
            return supply.endpoints * window
        history = growth.history
        usual = history.availability * history.useful_share(growth.delay(job)) * growth.rented
        # The pool's present state lasts for about one lifetime, and then gives way to the usual.
        lasting = history.lifetime_seconds * (1 - history.availability)
        present = lasting * -math.expm1(-window / max(lasting, 1e-3))
        here = supply.endpoints + sum(count for _, count in growth.coming(job))
        return here * present + usual * (window - present)

    def _time_fallback(self, paces: list[_Pace], hedged: list[_Pace]) -> None:
        first, last = hedged[0], hedged[-1]
        growth = self._growth.get(first.supply.pool.name) if first.start else None
        spot = [s for s in first.unmet.spot if s.pool.name in self.pools[first.unmet[:2]]]
        has_spot = any(each.endpoints for each in spot)
        is_coming = any(g.coming(first.unmet.job) for g in self._growths(spot))
        total = sum(pace.work for pace in paces)
        count: float = first.supply.endpoints
        if growth:
            lines = sum(pace.unmet.lines for pace in paces)
            count = min(
                growth.certain, math.ceil(lines / first.supply.pool.settings.max_concurrency)
            )
            if not (has_spot or is_coming):
                # Fewer endpoints that start earlier pay for fewer starts.
                count = min(count, math.ceil(total / (first.start * tuning.STARTS_PER_RENTAL)))
        slack = self._slack(paces, first, count)
        if any(pace.unmet.job.is_on_fallback for pace in hedged):
            window = max(last.unmet.job.demand.deadline - self._now, 1e-3)
            share = sum(
                self._expected_seconds(each, first.unmet.job, window)
                * each.pool.settings.max_concurrency
                / each.line_seconds
                for each in spot
            ) / sum(pace.unmet.lines for pace in hedged)
            # Giving endpoints back is worth a new start only if spot might do all that is left.
            if share * tuning.SPOT_LUCK < 1 or slack < first.start * (0 if has_spot else 2):
                slack = 0.0
        if slack <= 0:
            if growth and all(pace.is_known for pace in paces):
                growth.need.grow_to = max(
                    growth.need.grow_to, growth.for_callers + math.ceil(count)
                )
            return
        for pace in hedged:
            is_timed_elsewhere = pace.supply.measured and (has_spot or is_coming)
            supply = pace.supply._replace(endpoints=0.0, coming=[(slack + pace.start, count)])
            is_sampled = not (pace.is_known or is_timed_elsewhere)
            self.deferrals[pace.unmet[:2]] = Deferral(supply, slack, is_sampled)

    def _slack(self, paces: list[_Pace], first: _Pace, count: float) -> float:
        """Returns how long the fallback may wait before it is asked for `count` endpoints."""
        total, work, slack = sum(pace.work for pace in paces), 0.0, math.inf
        starts: dict[str, float] = {}
        for pace in paces:
            work, starts[pace.supply.pool.name] = work + pace.work, pace.start
            # Jobs with later deadlines get some of the slots all along.
            due = min(total, work / (1 - 1 / tuning.FAIR_START_EVERY))
            needed = sum(starts.values()) + pace.slow_line + due / count / tuning.FALLBACK_FOR
            if pace.unmet.job.demand.deadline >= first.unmet.job.demand.deadline:
                slack = min(slack, pace.unmet.job.demand.deadline - self._now - needed)
        return slack

    def _growths(self, supplies: list[Supply]) -> list[Growth]:
        return [self._growth[s.pool.name] for s in supplies if s.pool.name in self._growth]


def _usd_per_line(supply: Supply) -> float | None:
    """Returns None if the pool has no hourly price, or has not been measured."""
    settings = supply.pool.settings
    if settings.usd_per_endpoint_hour is None or not supply.measured:
        return None
    return settings.price(supply.line_seconds, 0, 0)
