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
    error: float
    """The standard error of `work`."""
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
            if hedged := [pace for pace in paces if pace.unmet[:2] in self.pools]:
                self._time_fallback(paces, hedged)

    def _pace_on_fallback(self, unmet: Unmet) -> _Pace | None:
        job, part = unmet.job, unmet.part
        for supply in unmet.others:
            growth = self._growth.get(supply.pool.name) if supply.own else None
            if growth and growth.certain:
                seconds, slow, is_measured = growth.line_seconds(job, part)
                start = growth.delay(job)
            elif supply.endpoints:
                seconds, is_measured, start = supply.line_seconds, supply.measured, 0.0
                slow = max(seconds, job.longest_line)
            else:
                continue
            slots = supply.pool.settings.max_concurrency
            is_known = is_measured and job.sizes[part].trust(slots) == 1
            work = unmet.lines * seconds / slots
            error = work * job.sizes[part].error(unmet.lines)
            return _Pace(unmet, supply, work, error, start, slow, is_known)
        return None

    def _ask_for_spot(
        self, unmet: Unmet, fallback: _Pace | None, backlog: dict[str, float]
    ) -> list[str]:
        """Asks each spot pool that is cheaper than what its lines would probably cost otherwise.

        Otherwise they would run on a cheaper spot pool or, if those fall short, on the fallback.
        """
        job, chosen, cover = unmet.job, list[str](), 0.0
        window = max(job.demand.deadline - self._now, 1e-3)
        for supply in unmet.spot:
            backlog[supply.pool.name] += unmet.lines / _lines_per_second(supply)
        offers = [(self._usd_with_starts(s, job, unmet.spot, backlog), s) for s in unmet.spot]
        # A pool that has not been measured counts as free, so that it is tried.
        cheapest = min((usd for usd, _ in offers if usd), default=0.0)
        # The spot price stands in for a fallback's price that is unknown.
        on_fallback = _usd_per_line(fallback.supply) if fallback else None
        dearest = on_fallback or cheapest / tuning.ASSUMED_SPOT_PRICE
        for usd, supply in sorted(offers, key=lambda offer: offer[0]):
            risk = 1 / (1 + cover**tuning.SPOT_SHORTFALL_POWER)
            if usd > cheapest + risk * (dearest - cheapest):
                break
            name = supply.pool.name
            chosen.append(name)
            if growth := self._growth.get(name) if supply.own else None:
                lines = unmet.lines / supply.pool.settings.max_concurrency
                growth.rent(job, lines, backlog[name], supply.measured)
            cover += self._expected_seconds(supply, job, window) / backlog[name]
        return chosen

    def _usd_with_starts(
        self, supply: Supply, job: JobState, spot: list[Supply], backlog: Mapping[str, float]
    ) -> float:
        """Returns a line's price on a spot pool, with the starts that are yet to be paid for."""
        growth, usd = self._growth.get(supply.pool.name), _usd_per_line(supply) or 0.0
        if growth is None or supply.endpoints or growth.coming(job):
            return usd
        # New endpoints are of use only until the running ones would have ended the work.
        others = sum(each.endpoints / backlog[each.pool.name] for each in spot)
        start = growth.delay(job)
        return usd / growth.history.useful_share(start) / max(1e-6, 1 - 2 * start * others)

    def _expected_seconds(self, supply: Supply, job: JobState, window: float) -> float:
        """Returns the endpoint-seconds that a spot pool is likely to give within `window`."""
        growth = self._growth.get(supply.pool.name)
        if growth is None:
            return supply.endpoints * window
        history = growth.history
        usual = history.availability * history.useful_share(growth.delay(job)) * growth.rented
        # The pool's present state lasts for about one lifetime, and then gives way to the usual.
        lasting = max(1e-3, history.lifetime_seconds * (1 - history.availability))
        present = lasting * -math.expm1(-window / lasting)
        here = supply.endpoints + sum(count for _, count in growth.coming(job))
        return here * present + usual * (window - present)

    def _time_fallback(self, paces: list[_Pace], hedged: list[_Pace]) -> None:
        """`hedged` are the parts that rent spot. The other parts only take the pool's time."""
        first = hedged[0]
        growth = self._growth.get(first.supply.pool.name) if first.start else None
        spot = [s for s in first.unmet.spot if s.pool.name in self.pools[first.unmet[:2]]]
        has_spot = any(each.endpoints for each in spot)
        expects_spot = has_spot or any(g.coming(first.unmet.job) for g in self._growths(spot))
        count = _size(paces, first, growth, expects_spot) if growth else first.supply.endpoints
        # Running lines shrink the error by the minute, so it matters most when none runs.
        deviations = tuning.FALLBACK_DEVIATIONS[0 if has_spot else 1]
        slack = self._slack(paces, first, count, deviations)
        is_paying = any(pace.unmet.job.is_on_fallback for pace in hedged)
        if slack <= 0 or (is_paying and not self._should_give_back(hedged, spot, slack)):
            if growth and first.is_known:
                growth.ask_for(growth.for_callers + int(count))
            return
        # More lines would shrink the margin, and so put off the start of the whole pool.
        is_in_doubt = self._slack(paces, first, count, 0) - slack > max(slack, 2 * first.start)
        for pace in hedged:
            supply = pace.supply._replace(endpoints=0.0, coming=[(slack + pace.start, count)])
            needs_timing = not pace.is_known or (is_in_doubt and pace is first)
            is_sampled = needs_timing and not (pace.supply.measured and expects_spot)
            self.deferrals[pace.unmet[:2]] = Deferral(supply, slack, is_sampled)

    def _should_give_back(self, hedged: list[_Pace], spot: list[Supply], slack: float) -> bool:
        """Stopping the fallback is worth a new start only if spot might do all that is left."""
        job, start = hedged[0].unmet.job, hedged[0].start
        window = max(hedged[-1].unmet.job.demand.deadline - self._now, 1e-3)
        expected = sum(self._expected_seconds(s, job, window) * _lines_per_second(s) for s in spot)
        # A little slack may be no more than a change of estimate.
        noise = start / 2
        if not any(each.endpoints for each in spot):
            noise = 2 * start + (job.demand.deadline - self._now) * (1 - tuning.PAY_ABOVE)
        return slack > noise and expected * tuning.SPOT_LUCK >= sum(p.unmet.lines for p in hedged)

    def _slack(self, paces: list[_Pace], first: _Pace, count: float, deviations: float) -> float:
        """Returns how long the fallback may wait before it is asked for `count` endpoints."""
        work, error, slack, timed_by = 0.0, 0.0, math.inf, -math.inf
        starts: dict[str, float] = {}
        for pace in paces:
            job = pace.unmet.job
            work, error = work + pace.work, math.hypot(error, pace.error)
            starts[pace.supply.pool.name] = pace.start
            if not pace.is_known:  # No money is spent on a guess while the first lines are timed.
                patience = (job.demand.deadline - job.known_since) * tuning.MEASURE_FIRST_BELOW
                timed_by = max(timed_by, job.known_since + patience)
            running = (work + deviations * error) / count / tuning.FALLBACK_FOR
            latest = job.demand.deadline - sum(starts.values()) - pace.slow_line - running
            if job.demand.deadline >= first.unmet.job.demand.deadline:
                slack = min(slack, max(latest, timed_by) - self._now)
        return slack

    def _growths(self, supplies: list[Supply]) -> list[Growth]:
        return [self._growth[s.pool.name] for s in supplies if s.pool.name in self._growth]


def _size(paces: list[_Pace], first: _Pace, growth: Growth, expects_spot: bool) -> int:
    """Returns the endpoints that the fallback would be asked for."""
    lines, work = sum(pace.unmet.lines for pace in paces), sum(pace.work for pace in paces)
    count = min(growth.certain, math.ceil(lines / first.supply.pool.settings.max_concurrency))
    # Once the fallback is likely to run, fewer endpoints that start earlier pay for fewer starts.
    frugal = math.ceil(work / (first.start * tuning.STARTS_PER_RENTAL))
    return count if expects_spot else min(count, frugal)


def _lines_per_second(supply: Supply) -> float:
    """Returns the speed of one endpoint."""
    return supply.pool.settings.max_concurrency / supply.line_seconds


def _usd_per_line(supply: Supply) -> float | None:
    """Returns None if the pool has no hourly price, or has not been measured."""
    settings = supply.pool.settings
    if settings.usd_per_endpoint_hour is None or not supply.measured:
        return None
    return settings.price(supply.line_seconds, 0, 0)
