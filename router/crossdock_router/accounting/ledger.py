"""Records tokens, time and dollars. docs/costs.md gives the method."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from crossdock_policies.policy.schema import Pool
from crossdock_router.accounting.labels import LabelLimiter
from crossdock_router.store import clock, keys
from crossdock_router.store.keys import (
    DAY,
    HOUR,
    LEDGER_DAYS,
    LEDGER_HOURS,
    LEDGER_STEP_SECONDS,
    TotalsKey,
)
from crossdock_router.store.totals import Totals
from crossdock_router.telemetry.completion import Attempt, Completion
from crossdock_router.telemetry.sums import Account, Labels, Sums

Entries = dict[Account, Sums]

_MAX_SECONDS_BY_STEP = 2 * HOUR


def periods_of(since: float, now: float) -> tuple[float, list[TotalsKey]]:
    """Returns when the tables that cover the last `since` seconds begin, and their keys."""
    unit, size = ("hour", HOUR) if since <= (LEDGER_HOURS - 24) * HOUR else ("day", DAY)
    start = now - min(since, LEDGER_DAYS * DAY)
    first, last = int(start // size), int(now // size)
    whole = [keys.ledger(unit, number) for number in range(first, last + 1)]
    if since > _MAX_SECONDS_BY_STEP:
        return first * size, whole
    # All of the first hour could double a short period, so only its end is read.
    step = LEDGER_STEP_SECONDS
    steps = range(int(start // step), min((first + 1) * HOUR // step, int(now // step) + 1))
    return steps[0] * step, [keys.ledger("step", number) for number in steps] + whole[1:]


def _count_request(sums: Sums, row: Completion, attempt: Attempt) -> None:
    _count_attempt(sums, row, attempt)
    sums.requests += 1
    sums.queue_seconds += attempt.queue_seconds
    if row.stream and attempt.output_at is not None:
        sums.streams += 1
        waited = attempt.output_at - attempt.started + attempt.queue_seconds
        sums.first_token_seconds += waited
        sums.first_token_squares += waited * waited


def _count_attempt(sums: Sums, row: Completion, attempt: Attempt) -> None:
    sums.attempts += 1
    if attempt.outcome != "ok":
        sums.errors += attempt.failed
    elif attempt.output_at is not None and (written := attempt.written) > 1:
        each = (attempt.started + attempt.seconds - attempt.output_at) / (written - 1)
        sums.paced += 1
        sums.output_token_seconds += each
        sums.output_token_squares += each * each


class Ledger:
    """The sums of what requests used, by account."""

    def __init__(self, totals: Totals, max_label_values: int) -> None:
        self._totals = totals
        self._open: defaultdict[tuple[object, ...], Sums] = defaultdict(Sums)
        self._billed_until = time.monotonic()
        self._day = int(clock.now() // DAY)
        self._label_limiters = defaultdict[str, LabelLimiter](
            lambda: LabelLimiter(max_label_values)
        )

    def record(self, rows: Iterable[Completion]) -> None:
        """Records each attempt. The attempts that produced one answer count as one request."""
        for row in rows:
            labels = self._label_limiters[row.tenant].bounded(row.labels) if row.labels else ()
            kind = "failed" if row.outcome != "ok" and (row.failed or row.gave_up) else "work"
            prompt, output, is_first = row.prompt_tokens, row.completion_tokens, True
            for attempt in row.attempts:
                if attempt.discarded:
                    # These tokens are no part of the tenant's usage.
                    preempted = attempt.outcome == "preempted"
                    lost = "preempted" if preempted else "failed"
                    written = attempt.written if preempted else 0
                    sums = self._add(lost, row, labels, attempt, 0, written, attempt.seconds)
                    _count_request(sums, row, attempt)
                    continue
                seconds = attempt.seconds
                if attempt.kept and attempt.output_at is not None:
                    prefill = attempt.output_at - attempt.started
                    tokens, seconds = row.prompt_tokens + attempt.kept, seconds - prefill
                    reread = self._add("reread", row, labels, attempt, tokens, 0, prefill)
                    reread.requests += 1
                    reread.kept_tokens += attempt.kept
                own = output if attempt is row.attempts[-1] else min(output, attempt.written)
                sums = self._add(kind, row, labels, attempt, prompt, own, seconds)
                (_count_request if is_first else _count_attempt)(sums, row, attempt)
                prompt, output, is_first = 0, output - own, False

    def _add(
        self,
        kind: str,
        row: Completion,
        labels: Labels,
        attempt: Attempt,
        prompt_tokens: int,
        output_tokens: int,
        seconds: float,
    ) -> Sums:
        sums = self._open[
            kind,
            attempt.pool,
            attempt.device,
            row.model,
            row.lane,
            attempt.via,
            row.tenant,
            row.job or "",
            labels,
        ]
        sums.prompt_tokens += prompt_tokens
        sums.completion_tokens += output_tokens
        sums.slot_seconds += seconds
        if attempt.price is None:
            sums.unpriced += 1
        else:
            cached = 0 if attempt.kept else min(prompt_tokens, row.cached_tokens)
            sums.usd += attempt.price.of(seconds, prompt_tokens, output_tokens, cached)
        return sums

    def record_uptime(self, pools: Iterable[tuple[str, Pool, int]], replicas: int) -> None:
        """Records this replica's share of what so many endpoints have cost since the last call."""
        now = time.monotonic()
        elapsed, self._billed_until = (now - self._billed_until) / replicas, now
        for name, pool, endpoints in pools:
            if pool.usd_per_million_tokens is None and (seconds := elapsed * endpoints):
                sums = self._open[Account("uptime", name)]
                sums.slot_seconds += seconds * pool.max_concurrency
                if pool.usd_per_endpoint_hour is None:
                    sums.unpriced += seconds
                else:
                    sums.usd += pool.usd_per_endpoint_hour / HOUR * seconds

    def close_books(self, now: float) -> list[tuple[Account, Sums]]:
        """Adds the entries recorded since the last call to the totals, and returns them."""
        entries = [(Account._make(account), sums) for account, sums in self._open.items()]
        self._open.clear()
        step, hour, day = int(now // LEDGER_STEP_SECONDS), int(now // HOUR), int(now // DAY)
        minute, month = keys.minute_usage(now), keys.month_usage(now)
        for account, sums in entries:
            field, values = msgspec.json.encode(account).decode(), msgspec.structs.astuple(sums)
            self._totals.add(keys.ledger("step", step), field, values, now)
            self._totals.add(keys.ledger("hour", hour), field, values, now)
            self._totals.add(keys.ledger("day", day), field, values, now)
            if account.tenant and account.kind in ("work", "failed"):
                self._totals.add(minute, account.tenant, (sums.tokens,), now)
                self._totals.add(month, account.tenant, (sums.tokens, sums.usd), now)
        if day != self._day:
            self._day = day
            self._label_limiters.clear()
        return entries

    async def read(
        self, since: float, now: float, choose: Callable[[Entries], Entries] = dict
    ) -> tuple[float, Entries]:
        """Returns when the first table began, and the sum of what `choose` keeps of each."""
        began, periods = periods_of(since, now)
        entries: Entries = {}
        await self._totals.restore(periods)
        for start in range(0, len(periods), 8):  # Small steps keep the event loop responsive.
            for table in await self._totals.read(periods[start : start + 8]):
                for account, sums in choose(_entries_of(table)).items():
                    entries.setdefault(account, Sums()).add(sums)
        return began, entries

    async def read_hour(self, hour: int) -> Entries:
        """Returns the sums of one hour, which is counted from 1970."""
        periods = [keys.ledger("hour", hour)]
        await self._totals.restore(periods)
        return _entries_of((await self._totals.read(periods))[0])


def _entries_of(table: Mapping[str, Sequence[float]]) -> Entries:
    return {
        msgspec.json.decode(field, type=Account): msgspec.convert(values, Sums)
        for field, values in table.items()
    }
