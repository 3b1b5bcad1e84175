"""Records tokens, time and dollars. docs/costs.md gives the method."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import msgspec

from crossdock_backends.usage import Tokens
from crossdock_policies.work import Work
from crossdock_router.accounting.labels import LabelRoom
from crossdock_router.fleet.endpoint import Attempt, Endpoint
from crossdock_router.store import keys
from crossdock_router.store.counters import Counters
from crossdock_router.store.saved_counters import SavedCounters
from crossdock_router.telemetry.sums import Account, Sums

HOUR, DAY = 3600, 86400
HOURS_KEPT = 8 * 24
DAYS_KEPT = 400
_KINDS = {"ok": "work", "preempted": "preempted"}

Entries = dict[Account, Sums]


def minute_key(now: float) -> str:
    return keys.tenant_tokens(time.strftime("%Y-%m-%dT%H:%M", time.gmtime(now)))


def month_key(now: float) -> str:
    return keys.tenant_tokens(time.strftime("%Y-%m", time.gmtime(now)))


def saved_keys() -> Iterator[str]:
    """Those of every period that is kept."""
    now = time.time()
    for unit, size, count in (("hour", HOUR, HOURS_KEPT), ("day", DAY, DAYS_KEPT)):
        yield from (keys.ledger(unit, int(now // size) - ago) for ago in range(count + 1))
    yield from {month_key(now), month_key(now - 28 * DAY)}


class Ledger:
    def __init__(self, counters: Counters, saved: SavedCounters) -> None:
        self._counters, self._saved = counters, saved
        self._open: defaultdict[tuple[object, ...], Sums] = defaultdict(Sums)
        self._billed_until = time.monotonic()
        self._day = int(time.time() // DAY)
        self._label_rooms: defaultdict[str, LabelRoom] = defaultdict(LabelRoom)

    def record(self, work: Work, labels: Mapping[str, str], attempt: Attempt) -> None:
        """An attempt that stands alone."""
        # A caller who hung up still used tokens.
        used = attempt.outcome == "cancelled" and any(attempt.tokens)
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
                resume = self._add("reread", work, labels, attempt, Tokens(attempt.reread), reading)
                resume.requests += 1
                resume.kept_tokens += attempt.kept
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
            self._label_rooms[work.tenant].bounded(labels) if labels else (),
        ]
        sums.prompt_tokens += tokens.prompt
        sums.completion_tokens += tokens.completion
        sums.slot_seconds += seconds
        usd = endpoint.config.price(seconds, tokens.prompt, tokens.completion)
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
        minute, month = minute_key(now), month_key(now)
        for account, sums in entries:
            field, values = msgspec.json.encode(account).decode(), msgspec.structs.astuple(sums)
            self._saved.add(keys.ledger("hour", hour), field, values, HOURS_KEPT * HOUR)
            self._saved.add(keys.ledger("day", day), field, values, DAYS_KEPT * DAY)
            if account.tenant and account.kind in ("work", "failed"):
                self._counters.add(minute, account.tenant, (sums.tokens,), 180)
                self._saved.add(month, account.tenant, (sums.tokens, sums.usd), 35 * DAY)
        if day != self._day:
            self._day = day
            self._label_rooms.clear()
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
