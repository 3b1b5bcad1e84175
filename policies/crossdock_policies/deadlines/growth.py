"""Within one plan: the endpoints that a pool with an autoscaler will have, and when."""

import math

from crossdock_policies import tuning
from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.deadlines.scaling import Need, PoolScale
from crossdock_policies.fleet.speed import effort


class Growth:
    """Jobs add their lines in deadline order, and the pool grows as far as each needs."""

    def __init__(self, scale: PoolScale, now: float) -> None:
        self.need = Need()
        self._scale, self._pool, self._now = scale, scale.pool, now
        self._overdue = scale.overdue(now)
        self._coming = [] if self._overdue else scale.starting()
        self._work = 0.0
        """The endpoint-seconds of the lines so far."""

    def line_seconds(self, job: JobState, part: int) -> tuple[float, float, bool]:
        """The time of a mean and of a slow line, and whether they rest on a measurement."""
        lines = job.demand.parts[part]
        usual = self._scale.lines.get(lines.model)
        if usual is None:
            seconds, measured = job.line_seconds(part, self._pool)
            return seconds, seconds, measured
        prompt, output = usual.prompt_tokens / usual.lines, usual.output_tokens / usual.lines
        size = effort(lines.prompt_tokens, min(output, lines.max_tokens or output))
        seconds = usual.seconds / usual.lines * size / effort(prompt, output)
        if own := job.times.get((part, self._pool.name)):
            # The first lines to end are the short ones, so they are not believed alone.
            weight = min(self._pool.slots, usual.lines)
            seconds = (own.seconds + seconds * weight) / (own.lines + weight)
        seconds = max(seconds, 1e-6)
        return seconds, seconds * usual.slow_to_mean, True

    def coming(self, job: JobState) -> list[tuple[float, float]]:
        """In how many seconds more endpoints will be there for jobs, and how many."""
        if self._overdue:
            return []
        start, found = self._start(job), []
        for_callers = max(0.0, self._scale.callers - self._pool.up)
        for count, asked_at in self._coming:
            if count > for_callers:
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
        # The last line's own time is part of the work, as far as it is usual.
        window = job.demand.deadline - self._now - (slow - seconds)
        per_line = seconds / slots
        self._work += lines * per_line
        self.need.could_fill += lines / slots
        there = [(0.0, up), *self.coming(job)]
        endpoints = sum(count for _, count in there)
        room = sum(count * max(0.0, window - ready) for ready, count in there)
        used = min(1.0, self._work / (room * tuning.SIZE_FOR)) if room else 1.0
        self.need.endpoints = max(self.need.endpoints, min(endpoints * used, self.need.could_fill))
        short = self._work - doubtful * per_line - room * tuning.GROW_ABOVE
        more, each = 0, window - start if window - start > seconds else 0.0
        if short > 0 and each:
            # A late endpoint has little time to work, so the whole margin could take many.
            lacking = min(self._work / tuning.SIZE_FOR - room, short * tuning.MOST_OVERSHOOT)
            more = max(0, math.ceil(min(lacking / each, self.need.could_fill - endpoints)))
        if short > 0 and not (endpoints or doubtful):
            more = max(more, 1)
        if more:
            size = self._pool.up + sum(count for count, _ in self._coming)
            size = max(size, math.ceil(self._scale.callers)) if not endpoints else size
            first_ready = min((ready for ready, count in there if count), default=start)
            if measured or window - first_ready < start * tuning.MEASURE_FIRST_STARTS:
                self.need.grow_to = size + more
            elif not endpoints:
                self.need.grow_to = max(self.need.grow_to, size + 1)
            known = self._pool.up + sum(count for count, _ in self._coming)
            self._coming.append((size + more - known, self._now))
            room += 0.0 if self._overdue else more * each
        left = min(lines, max(0.0, self._work - room * tuning.GROW_ABOVE) / per_line)
        self._work -= left * per_line
        return left

    def _start(self, job: JobState) -> float:
        if (given := self._pool.settings.start_time) is not None:
            return given * tuning.START_MARGIN
        allowed = (job.demand.deadline - job.known_since) * tuning.ASSUMED_START_BELOW
        return self._scale.start_seconds or max(0.0, min(tuning.ASSUMED_START_SECONDS, allowed))
