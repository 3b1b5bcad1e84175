"""Within one plan: the endpoints that a pool with an autoscaler will have, and when."""

import math

from crossdock_policies import tuning
from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.deadlines.scaling import Need, PoolScale
from crossdock_policies.deadlines.spot_history import SpotHistory
from crossdock_policies.fleet.speed import effort
from crossdock_policies.policy.durations import format_duration


def _first(starting: list[tuple[int, float]], most: int) -> list[tuple[int, float]]:
    found = []
    for count, asked_at in starting:
        if min(count, most) > 0:
            found.append((min(count, most), asked_at))
        most -= count
    return found


class Growth:
    """A scalable pool in one plan. Jobs add lines in deadline order, and it grows to fit each."""

    def __init__(self, scale: PoolScale, now: float) -> None:
        self.need = Need()
        self._scale, self._pool, self._now = scale, scale.pool, now
        self._obtainable = scale.obtainable(now)
        self._coming = _first(scale.starting(), self._obtainable - self._pool.up)
        """(Endpoints, time of the request), for those that the plan counts on."""
        self._work = 0.0
        """The endpoint-seconds of the lines that have been added."""

    @property
    def history(self) -> SpotHistory:
        return self._scale.history

    @property
    def for_callers(self) -> int:
        return math.ceil(self._scale.callers)

    @property
    def certain(self) -> int:
        """The endpoints that jobs can be sure to get. With no known maximum, that is very few."""
        most = self._obtainable if self._scale.has_ceiling else max(1, self._pool.up)
        return max(0, min(most, self._obtainable) - self.for_callers)

    @property
    def rented(self) -> int:
        return min(self.need.grow_to, self._scale.ceiling)

    def delay(self, job: JobState) -> float:
        """Returns the time from the planner's decision to a new endpoint's first token."""
        return self._start(job) + self._scale.reaction_seconds

    def rent(self, job: JobState, could_fill: float, work: float, is_measured: bool) -> None:
        """Asks for as many spot endpoints as are cheap, whatever the deadline would allow.

        `work` is the endpoint-seconds of this job and those that are due before it.
        """
        self.need.could_fill += could_fill
        start = self._start(job)
        left = job.demand.deadline - self._now - start
        if left <= 0:
            return
        count = work / min(left, start * tuning.STARTS_PER_RENTAL)
        # An assumed speed may be wrong many times over, and an unlimited pool would obey it.
        count = count if is_measured or self._scale.has_ceiling else 1
        size = self.for_callers + math.ceil(min(count, self.need.could_fill))
        self.ask_for(size)
        self._count_on(size, self._now)

    def ask_for(self, size: int) -> None:
        self.need.grow_to = max(self.need.grow_to, size)

    @property
    def why_no_endpoint(self) -> str | None:
        """Says what keeps the pool from starting its first endpoint, if anything does."""
        scale, name = self._scale, self._pool.name
        if scale.shortage and not scale.shortage.endpoints:
            return f"pool {name!r} can get no endpoint: {scale.shortage.cause}"
        if wait := scale.turn.wait_seconds:
            when = "" if math.isinf(wait) else f" in about {format_duration(max(1, round(wait)))}"
            return f"pool {name!r} waits for its turn of quota {self._pool.settings.quota!r}{when}"
        return None

    def line_seconds(self, job: JobState, part: int) -> tuple[float, float, bool]:
        """Returns the seconds of a mean line and of a slow line, and whether they were measured."""
        lines = job.demand.parts[part]
        usual = self._scale.lines.get(lines.model)
        if usual is None:
            seconds, measured = job.line_seconds(part, self._pool)
            return seconds, seconds, measured
        output, sizes = usual.output_tokens / usual.lines, job.sizes[part]
        assumed = effort(lines.prompt_tokens, min(output, lines.max_tokens or output))
        trust = sizes.trust(self._pool.settings.max_concurrency)
        size = trust * sizes.total / max(1.0, sizes.lines) + (1 - trust) * assumed
        own = job.times.get((part, self._pool.name))
        paced = own if own and own.lines >= tuning.LINES_TO_TRUST else usual
        seconds = max(size * paced.seconds / paced.effort, 1e-6)
        return seconds, seconds * usual.slow_to_mean, True

    def coming(self, job: JobState) -> list[tuple[float, float]]:
        """Returns (seconds until ready, endpoints) for the endpoints that are starting for jobs."""
        start, found = self._start(job), []
        for_callers = max(0.0, self._scale.callers - self._pool.up)
        for count, asked_at in self._coming:
            if count > for_callers and math.isfinite(asked_at):
                found.append((max(0.0, asked_at + start - self._now), count - for_callers))
            for_callers = max(0.0, for_callers - count)
        return found

    def add(self, job: JobState, part: int, lines: float, doubtful: float, up: float) -> float:
        """Returns the lines that the pool cannot take in time.

        Cheaper pools would take `doubtful` of them if they kept no margin. `up` is the endpoints
        that the job can use now.
        """
        seconds, slow, measured = self.line_seconds(job, part)
        slots, start = self._pool.settings.max_concurrency, self._start(job)
        # The work already counts a mean line's time, so only a slow last line's excess is lost.
        window = job.demand.deadline - self._now - (slow - seconds)
        per_line = seconds / slots
        self._work += lines * per_line
        self.need.deadline = min(self.need.deadline, job.demand.deadline)
        self.need.could_fill += lines / slots
        there = [(0.0, up), *self.coming(job)]
        endpoints = sum(count for _, count in there)
        capacity = sum(count * max(0.0, window - ready) for ready, count in there)
        used = min(1.0, self._work / (capacity * tuning.SIZE_FOR)) if capacity else 1.0
        self.need.endpoints = max(self.need.endpoints, min(endpoints * used, self.need.could_fill))
        short = self._work - doubtful * per_line - capacity * tuning.GROW_ABOVE
        useful = window - start - self._scale.turn.wait_seconds
        more, each = 0, useful if useful > seconds else 0.0
        if short > 0 and each:
            # A late endpoint has little time to work, so restoring the margin could take many.
            lacking = min(self._work / tuning.SIZE_FOR - capacity, short * tuning.MAX_OVERSHOOT)
            more = max(0, math.ceil(min(lacking / each, self.need.could_fill - endpoints)))
        if short > 0 and not (endpoints or doubtful):
            more = max(more, 1)
        if more:
            size = self._pool.up + sum(count for count, _ in self._coming)
            size = max(size, math.ceil(self._scale.callers)) if not endpoints else size
            first_ready = min((ready for ready, count in there if count), default=start)
            if measured or window - first_ready < start * tuning.MEASURE_FIRST_STARTS:
                self.ask_for(size + more)
            elif not endpoints:
                self.ask_for(size + 1)
            self._count_on(size + more, self._now + self._scale.turn.wait_seconds)
            capacity += max(0, min(more, self._obtainable - size)) * each
        left = min(lines, max(0.0, self._work - capacity * tuning.GROW_ABOVE) / per_line)
        self.need.work += lines * per_line
        self._work -= left * per_line
        return left

    def _count_on(self, size: int, asked_at: float) -> None:
        known = self._pool.up + sum(count for count, _ in self._coming)
        coming = [*self._coming, (size - known, asked_at)]
        self._coming = _first(coming, self._obtainable - self._pool.up)

    def _start(self, job: JobState) -> float:
        """Returns the start-up time.

        A guess is capped at two thirds of the job's time, or the planner would never request an
        endpoint for a short deadline.
        """
        allowed = max(0.0, job.demand.deadline - job.known_since) * 2 / 3
        known = self._scale.start_seconds
        return min(tuning.ASSUMED_START_SECONDS, allowed) if known is None else known
