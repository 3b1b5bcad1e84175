"""The fleet's last minutes, summed over replicas, for the dashboard and the policy guard."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from crossdock_router.store import clock, keys
from crossdock_router.store.totals import Table, Totals, merge
from crossdock_router.telemetry.completion import Completion
from crossdock_router.telemetry.sums import Account, Sums

INTERVAL_SECONDS = 2
BASELINE_SECONDS = 300
# From 1 ms to 2 minutes, each a fifth above the last.
BOUNDS = tuple(0.001 * 1.2**step for step in range(65))


class Health(msgspec.Struct, frozen=True):
    """The error rate and TTFT of a set of calls."""

    calls: int = 0
    errors: int = 0
    timed_calls: int = 0
    first_token_p95: float | None = None
    gave_up: int = 0
    """Interactive calls whose caller hung up before any output. `calls` includes them."""

    @property
    def error_rate(self) -> float:
        return self.errors / self.calls if self.calls else 0.0


def percentile(counts: Sequence[float], share: float) -> float | None:
    rank = share * sum(counts)
    for step, count in enumerate(counts):
        if count and rank <= count:
            high = BOUNDS[min(step, len(BOUNDS) - 1)]
            return float(high / 1.2 ** (1 - rank / count))
        rank -= count
    return None


def health_of(table: Table) -> Health:
    calls, errors = table.get("outcomes", (0, 0))
    timed = table.get("first-token", ())
    (gave_up,) = table.get("gave-up", (0,))
    return Health(int(calls), int(errors), int(sum(timed)), percentile(timed, 0.95), int(gave_up))


def ended_of(table: Table) -> dict[str, dict[str, int]]:
    """Returns how many calls of each lane, and how many job lines, were served and failed."""
    rows = {name: table.get(f"ended {name}", (0, 0)) for name in ("interactive", "batch", "lines")}
    return {name: {"served": int(row[0]), "failed": int(row[1])} for name, row in rows.items()}


def count_above(counts: Sequence[float], seconds: float) -> int:
    """Returns how many times in the histogram were certainly above `seconds`."""
    return int(sum(counts[bisect_left(BOUNDS, seconds) + 1 :]))


def sides_of(table: Table, lane: str) -> tuple[Table, Table]:
    """The lane's canary and the rest of it, for the models that the canary was sent."""
    start = f"side {lane} canary "
    models = [field.removeprefix(start) for field in table if field.startswith(start)]

    def side(name: str) -> Table:
        rows = filter(None, (table.get(f"side {lane} {name} {model}") for model in models))
        return merge({"outcomes": row[:2], "first-token": row[2:]} for row in rows)

    return side("canary"), side("rest")


class _Tally:
    __slots__ = ("calls", "errors", "first_token", "gave_up")

    def __init__(self) -> None:
        self.calls = self.errors = self.gave_up = 0
        self.first_token = [0] * (len(BOUNDS) + 1)

    def add(self, row: Completion) -> None:
        self.calls += 1
        if row.outcome != "ok":
            self.errors += row.failed
            if row.gave_up:
                self.gave_up += 1
                if row.stream:
                    # The wait is a lower bound. Without it, a hung engine leaves the p95 good.
                    self.first_token[bisect_left(BOUNDS, row.seconds)] += 1
        if row.first_token_seconds is not None and row.lane == "interactive":
            self.first_token[bisect_left(BOUNDS, row.first_token_seconds)] += 1


class Timeline:
    """Counts calls by two-second interval and by policy version."""

    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self._interval = _Tally()
        self._ended: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0])
        """The served and the failed: calls by their lane, and job lines as "lines"."""
        self._by_version: defaultdict[int, _Tally] = defaultdict(_Tally)
        self._by_side: defaultdict[tuple[int, str, bool, str], _Tally] = defaultdict(_Tally)

    def observe(self, rows: Iterable[Completion]) -> None:
        for row in rows:
            self._interval.add(row)
            if row.outcome == "ok":
                self._ended[row.lane if row.job is None else "lines"][0] += row.lines
            elif row.job is None:
                self._ended[row.lane][row.failed] += not row.is_unanswered
            elif row.failed and row.lines == 1:
                # A line that was cancelled runs again, and so does each line of a failed group.
                self._ended["lines"][1] += 1

    def observe_for_guard(self, rows: Iterable[Completion]) -> None:
        for row in rows:
            self._by_version[row.policy_version].add(row)
            is_timed = row.stream and row.lane == "interactive"
            # Attempts are counted too, since a fallback hides a canary's failure from the caller.
            for attempt in () if row.eval else row.attempts:
                side = row.policy_version, row.lane, attempt.via == "canary", row.model
                tally = self._by_side[side]
                tally.calls += 1
                tally.errors += attempt.failed
                if not is_timed or attempt.kept:
                    continue
                if attempt.output_at is not None:
                    waited = attempt.output_at - attempt.started
                elif attempt.outcome == "cancelled":
                    waited = attempt.seconds  # at least; callers give up on an engine that hangs
                else:
                    continue
                tally.first_token[bisect_left(BOUNDS, waited + attempt.queue_seconds)] += 1

    def close_interval(self, entries: Iterable[tuple[Account, Sums]], now: float) -> None:
        interval = keys.timeline(int(now // INTERVAL_SECONDS))
        tallies = {keys.policy_health(number): tally for number, tally in self._by_version.items()}
        for key, tally in (tallies | {interval: self._interval}).items():
            if tally.calls:
                self._totals.add(key, "outcomes", (tally.calls, tally.errors), now)
                self._totals.add(key, "first-token", tally.first_token, now)
            if tally.gave_up:
                self._totals.add(key, "gave-up", (tally.gave_up,), now)
        self._interval = _Tally()
        self._by_version.clear()
        for name, counts in self._ended.items():
            self._totals.add(interval, f"ended {name}", counts, now)
        self._ended.clear()
        for (version, lane, canary, model), tally in self._by_side.items():
            field = f"side {lane} {'canary' if canary else 'rest'} {model}"
            values = (tally.calls, tally.errors, *tally.first_token)
            self._totals.add(keys.policy_health(version), field, values, now)
        self._by_side.clear()
        for account, sums in entries:
            if account.kind in ("work", "preempted"):
                flow = f"{account.kind} {account.lane} {account.via} {account.pool}"
                self._totals.add(interval, flow, (sums.requests, sums.tokens), now)

    def note_queues(self, depths: Sequence[float], now: float) -> None:
        """One sample of the fleet's waiting calls in each lane and its unfinished job lines."""
        interval = keys.timeline(int(now // INTERVAL_SECONDS))
        self._totals.add(interval, "queues", (1, *depths), now)

    async def intervals(self, seconds: float) -> dict[int, Table]:
        """By the time at which each began, oldest first."""
        last = int(clock.now() // INTERVAL_SECONDS)
        numbers = range(last - int(seconds // INTERVAL_SECONDS), last + 1)
        tables = await self._totals.read([keys.timeline(number) for number in numbers])
        return {n * INTERVAL_SECONDS: table for n, table in zip(numbers, tables, strict=True)}

    async def baseline(self) -> Health:
        return health_of(merge((await self.intervals(BASELINE_SECONDS)).values()))

    async def under(self, version: int) -> Table:
        return merge(await self._totals.read([keys.policy_health(version)]))
