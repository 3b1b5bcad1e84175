"""Records each call in memory, and moves the sums to Redis once a second."""

import asyncio
import time
from collections.abc import Callable

import structlog

from crossdock_router.accounting.ledger import Account, Ledger, Sums
from crossdock_router.calls.call import Call
from crossdock_router.store.counters import Counters
from crossdock_router.telemetry.metrics import Metrics
from crossdock_router.telemetry.pulse import Pulse
from crossdock_router.telemetry.traces import Trace, Traces
from crossdock_router.telemetry.traffic import Traffic, record_of

log = structlog.get_logger()

FLUSH_SECONDS = 1.0


class Recorder:
    def __init__(
        self, ledger: Ledger, counters: Counters, traffic: Traffic, traces: Traces, log_calls: bool
    ) -> None:
        self.metrics = Metrics()
        self.pulse = Pulse(counters)
        self.begin = traces.begin
        self.on_entries: Callable[[list[tuple[Account, Sums]], float], None] = lambda *_: None
        self._ledger = ledger
        self._counters = counters
        self._traffic = traffic
        self._traces = traces
        self._log_calls = log_calls
        self._ended: list[tuple[Call, Trace | None, frozenset[str], float]] = []

    def refused(self, outcome: str, policy_version: int) -> None:
        self.metrics.count_refusal(outcome)
        self.pulse.observe(policy_version, True, None)

    def end(self, call: Call, trace: Trace | None, header_names: frozenset[str]) -> None:
        """The record follows the answer, together with the others that ended meanwhile."""
        if not self._ended:
            asyncio.get_running_loop().call_soon(self._record_ended)
        self._ended.append((call, trace, header_names, time.time()))

    def _record_ended(self) -> None:
        ended, self._ended = self._ended, []
        for entry in ended:
            self._record(*entry)

    def _record(
        self, call: Call, trace: Trace | None, header_names: frozenset[str], now: float
    ) -> None:
        failed = call.outcome != "ok" and call.outcome != "cancelled"
        if record := record_of(call, header_names, now):
            self._traffic.add(record)
            self.metrics.count_call(record)
            first_token = record.first_token_seconds if record.lane == "interactive" else None
            self.pulse.observe(call.policy_version, failed, first_token)
        else:
            self.metrics.count_refusal(call.outcome)
        if trace and trace.span:
            self._traces.end(call, trace.span)
        if failed or self._log_calls:
            shown = ("tenant", "model", "lane", "rule", "queue_seconds", "seconds")
            details = {name: getattr(record, name) for name in shown} if record else {}
            pool = call.attempts[-1].endpoint.pool if call.attempts else None
            log.info("call", request_id=call.id, outcome=call.outcome, pool=pool, **details)

    def close_books(self) -> None:
        self._record_ended()
        now = time.time()
        entries = self._ledger.close_books(now)
        self.metrics.count_work(entries)
        self.pulse.close_beat(entries, now)
        self.on_entries(entries, now)

    async def flush(self) -> None:
        self.close_books()
        await self._counters.flush()
        await self._traffic.flush()
