"""Records tokens, time and dollars. docs/costs.md gives the method."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from crossdock_backends.usage import Tokens
from crossdock_policies.policy.schema import Pool
from crossdock_policies.work import Work
from crossdock_router.fleet.endpoint import Attempt, Endpoint
from crossdock_router.store import keys
from crossdock_router.store.counters import Counters
from crossdock_router.telemetry.sums import Account, Labels, Sums

HOUR, DAY = 3600, 86400
HOURS_KEPT = 8 * 24
DAYS_KEPT = 400
OTHER = "(other)"

# A label such as a trace id would otherwise give every call a row of its own.
_LABEL_NAMES_PER_DAY = 50
_LABEL_VALUES_PER_DAY = 200
_LABEL_SETS_PER_DAY = 2000
_KINDS = {"ok": "work", "preempted": "preempted"}

Entries = dict[Account, Sums]


def price(pool: Pool, seconds: float, prompt: float, completion: float) -> float | None:
    if pool.usd_per_endpoint_hour is not None:
        return pool.usd_per_endpoint_hour / HOUR * seconds / pool.max_concurrency
    if (rate := pool.usd_per_million_tokens) is not None:
        return (prompt * rate.input + completion * rate.output) / 1e6
    return None


def tenant_periods(now: float) -> dict[str, int]:
    """The keys of this minute and this month, with how long to keep each."""
    return {
        keys.tenant_tokens(time.strftime("%Y-%m-%dT%H:%M", time.gmtime(now))): 180,
        keys.tenant_tokens(time.strftime("%Y-%m", time.gmtime(now))): 35 * DAY,
    }


class Ledger:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._open: defaultdict[tuple[object, ...], Sums] = defaultdict(Sums)
        self._billed_until = time.monotonic()
        self._day = 0
        self._label_values: dict[str, set[str]] = {}
        self._label_sets: set[Labels] = set()

    def record(self, work: Work, labels: Mapping[str, str], attempt: Attempt) -> None:
        """An attempt that stands alone."""
        # A caller who hung up mid-stream still got tokens.
        used = attempt.outcome == "cancelled" and attempt.first_token_at is not None
        kind = "work" if used else _KINDS.get(attempt.outcome, "failed")
        self._add_attempt(
            self._add(kind, work, labels, attempt, attempt.tokens, attempt.seconds), attempt
        )

    def record_lost(self, work: Work, labels: Mapping[str, str], attempt: Attempt) -> None:
        """An attempt whose tokens were thrown away. They are no part of its tenant's usage."""
        kind = _KINDS.get(attempt.outcome, "failed")
        tokens = Tokens(0, attempt.written if kind == "preempted" else 0)
        self._add_attempt(self._add(kind, work, labels, attempt, tokens, attempt.seconds), attempt)

    def record_answer(
        self, work: Work, labels: Mapping[str, str], attempts: Sequence[Attempt], total: Tokens
    ) -> None:
        """The attempts that wrote one answer count as one request, with its `total` tokens."""
        prompt, left, last = total.prompt, total.completion, attempts[-1]
        kind = "work" if last.outcome in ("ok", "cancelled", "preempted") else "failed"
        for attempt in attempts:
            reading = 0.0
            if attempt.reread and attempt.output_at is not None:
                reading = attempt.output_at - attempt.started
                self._add(
                    "reread", work, labels, attempt, Tokens(attempt.reread), reading
                ).requests += 1
            tokens = Tokens(prompt, left if attempt is last else min(left, attempt.written))
            sums = self._add(kind, work, labels, attempt, tokens, attempt.seconds - reading)
            prompt, left = 0, left - tokens.completion
            if attempt is attempts[0]:
                self._add_attempt(sums, attempt)
            else:
                self._add_outcome(sums, attempt)

    def _add(
        self,
        kind: str,
        work: Work,
        labels: Mapping[str, str],
        attempt: Attempt,
        tokens: Tokens,
        seconds: float,
    ) -> Sums:
        endpoint = attempt.endpoint
        sums = self._open[
            kind,
            endpoint.pool,
            endpoint.device,
            work.model,
            work.lane,
            attempt.via,
            work.tenant,
            "" if work.lone_line else work.job or "",
            self._bounded(labels) if labels else (),
        ]
        sums.prompt_tokens += tokens.prompt
        sums.completion_tokens += tokens.completion
        sums.slot_seconds += seconds
        usd = price(endpoint.config, seconds, tokens.prompt, tokens.completion)
        if usd is None:
            sums.unpriced += 1
        else:
            sums.usd += usd
        return sums

    def _add_attempt(self, sums: Sums, attempt: Attempt) -> None:
        self._add_outcome(sums, attempt)
        sums.requests += 1
        sums.queue_seconds += attempt.queue_seconds
        if attempt.first_token_at is not None:
            sums.streams += 1
            waited = attempt.first_token_at - attempt.started + attempt.queue_seconds
            sums.first_token_seconds += waited
            sums.first_token_squares += waited * waited

    @staticmethod
    def _add_outcome(sums: Sums, attempt: Attempt) -> None:
        sums.attempts += 1
        if attempt.outcome != "ok":
            sums.errors += attempt.failed
        elif attempt.output_at is not None:
            written = attempt.written if attempt.reread else attempt.tokens.completion
            if written > 1:
                each = (attempt.started + attempt.seconds - attempt.output_at) / (written - 1)
                sums.paced += 1
                sums.output_token_seconds += each
                sums.output_token_squares += each * each

    def record_uptime(self, endpoints: Iterable[Endpoint], replicas: int) -> None:
        """Books this replica's part of what the endpoints have cost since the last call."""
        now = time.monotonic()
        seconds, self._billed_until = (now - self._billed_until) / replicas, now
        for endpoint in endpoints:
            pool = endpoint.config
            if pool.usd_per_million_tokens is None and (endpoint.healthy or not pool.metered):
                sums = self._open[Account("uptime", endpoint.pool)]
                sums.slot_seconds += seconds * pool.max_concurrency
                if pool.usd_per_endpoint_hour is None:
                    sums.unpriced += 1
                else:
                    sums.usd += pool.usd_per_endpoint_hour / HOUR * seconds

    def close_books(self, now: float) -> list[tuple[Account, Sums]]:
        """Hands what was recorded since the last call to the counters, and returns it."""
        entries = [(Account._make(account), sums) for account, sums in self._open.items()]
        self._open.clear()
        hour, day = int(now // HOUR), int(now // DAY)
        periods = tenant_periods(now)
        for account, sums in entries:
            field, values = msgspec.json.encode(account).decode(), msgspec.structs.astuple(sums)
            self._counters.add(keys.ledger("hour", hour), field, values, HOURS_KEPT * HOUR)
            self._counters.add(keys.ledger("day", day), field, values, DAYS_KEPT * DAY)
            if account.tenant and sums.tokens and account.kind in ("work", "failed"):
                for key, keep in periods.items():
                    self._counters.add(key, account.tenant, (sums.tokens,), keep)
        if day != self._day:
            self._day, self._label_values, self._label_sets = day, {}, set()
        return entries

    async def read(
        self, since: float, now: float, choose: Callable[[Entries], Entries] = dict
    ) -> tuple[float, Entries]:
        """The start of the first hour or day, and what `choose` keeps of each, summed."""
        unit, size = ("hour", HOUR) if since <= (HOURS_KEPT - 24) * HOUR else ("day", DAY)
        first = int((now - min(since, DAYS_KEPT * DAY)) // size)
        periods = [keys.ledger(unit, number) for number in range(first, int(now // size) + 1)]
        entries: Entries = {}
        for start in range(0, len(periods), 8):  # in steps, so that chat gets its turns
            for table in await self._counters.read(periods[start : start + 8]):
                period = {
                    msgspec.json.decode(field, type=Account): msgspec.convert(values, Sums)
                    for field, values in table.items()
                }
                for account, sums in choose(period).items():
                    entries.setdefault(account, Sums()).add(sums)
        return first * size, entries

    def _bounded(self, labels: Mapping[str, str]) -> Labels:
        given = tuple(sorted(labels.items()))
        if given in self._label_sets:
            return given
        kept = []
        for name, value in given:
            if name in self._label_values or len(self._label_values) < _LABEL_NAMES_PER_DAY:
                seen = self._label_values.setdefault(name, set())
                if len(seen) < _LABEL_VALUES_PER_DAY:
                    seen.add(value)
                kept.append((name, value if value in seen else OTHER))
        bounded = tuple(kept)
        if len(self._label_sets) < _LABEL_SETS_PER_DAY:
            self._label_sets.add(bounded)
        return bounded if bounded in self._label_sets else ((OTHER, OTHER),)
