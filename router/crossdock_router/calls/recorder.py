"""Folds the rows of ended requests into every count, and moves the sums to Redis once a second."""

import asyncio
from dataclasses import dataclass

import structlog

from crossdock_router.accounting.ledger import Ledger
from crossdock_router.policy.blame import Blame
from crossdock_router.store import clock
from crossdock_router.store.totals import Totals
from crossdock_router.telemetry.completion import Completion
from crossdock_router.telemetry.metrics import Metrics
from crossdock_router.telemetry.timeline import Timeline
from crossdock_router.telemetry.traffic import Traffic

log = structlog.get_logger()

FLUSH_SECONDS = 1.0
_MAX_UNFOLDED = 256  # folding more at once would delay the calls that are running
_LOGGED = ("request_id", "outcome", "tenant", "model", "lane", "rule", "queue_seconds", "seconds")


@dataclass(eq=False)
class Recorder:
    """Takes one `Completion` for each request. Call `fold` on each tick, and before any read."""

    _ledger: Ledger
    _metrics: Metrics
    _timeline: Timeline
    _totals: Totals
    _traffic: Traffic
    _blame: Blame
    _log_calls: bool

    def __post_init__(self) -> None:
        self._rows: list[Completion] = []
        self._record_began: float | None = None
        self.awaited: set[asyncio.Task[None]] = set()
        """Tasks that are about to add the row of a call that has already ended."""

    def refused(self, request_id: str, outcome: str) -> None:
        """Counts a call that was refused before it could be classified."""
        self._metrics.count_refusal(outcome)
        if request_id:
            log.info("call", request_id=request_id, outcome=outcome, pool=None)

    def add(self, row: Completion) -> None:
        self._rows.append(row)
        if len(self._rows) >= _MAX_UNFOLDED:
            self.fold()

    def fold(self) -> None:
        rows, self._rows = self._rows, []
        calls = [row for row in rows if row.job is None]
        troubled = [call for call in calls if call.outcome != "ok"]
        self._ledger.record(rows)
        self._metrics.count_calls(calls)
        of_the_fleet = list(filter(self._blame.reflects_on_the_fleet, rows))
        self._timeline.observe(of_the_fleet)
        self._timeline.observe_for_guard(self._blame.counted_toward_rollback(of_the_fleet))
        lists, is_ours = self._traffic.lists, self._blame.reflects_on_the_fleet
        lists["all"].extend(calls)
        lists["failed"].extend(c for c in troubled if c.gave_up or (c.failed and is_ours(c)))
        lists["rejected"].extend(c for c in troubled if c.failed and not is_ours(c))
        for call in calls if self._log_calls else [c for c in troubled if c.failed]:
            pool = call.attempts[-1].pool if call.attempts else None
            log.info("call", **{name: getattr(call, name) for name in _LOGGED}, pool=pool)

    async def catch_up(self) -> None:
        """Waits briefly for the rows in `awaited`, so that a report includes them."""
        if self.awaited:
            await asyncio.wait(self.awaited, timeout=FLUSH_SECONDS)

    def close_books(self) -> None:
        self.fold()
        now = clock.now()
        entries = self._ledger.close_books(now)
        self._metrics.count_work(entries)
        self._timeline.close_interval(entries, now)

    async def flush(self) -> None:
        self.close_books()
        if (began := await self._traffic.began()) != self._record_began:
            # Redis has come back empty, and the last minutes are only in the replicas' memory.
            self._record_began = began
            self._totals.publish_again()
        await self._totals.publish(clock.now())
        await self._traffic.flush()
