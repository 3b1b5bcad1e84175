"""Records each call in memory, and moves the sums to Redis once a second."""

import asyncio
import time
from dataclasses import dataclass

import structlog

from crossdock_backends.usage import Tokens
from crossdock_router.accounting.ledger import Ledger
from crossdock_router.calls.call import Call
from crossdock_router.calls.traces import Trace, Traces
from crossdock_router.fleet.endpoint import usd_of
from crossdock_router.policy.blame import Blame
from crossdock_router.store.counters import Counters
from crossdock_router.store.saved_counters import SavedCounters
from crossdock_router.telemetry.metrics import Metrics
from crossdock_router.telemetry.timeline import Timeline
from crossdock_router.telemetry.traffic import AttemptRecord, CallRecord, Traffic

log = structlog.get_logger()

FLUSH_SECONDS = 1.0
_HEADER_CHARS = 200
_NO_TOKENS = Tokens()


def _record_of(call: Call, header_names: frozenset[str], now: float) -> CallRecord | None:
    """None for a call that was refused before it could be classified."""
    facts, work, decision = call.facts, call.work, call.decision
    if facts is None or work is None or decision is None:
        return None
    attempts, queued, first_token, tokens, resumes = [], 0.0, None, _NO_TOKENS, 0
    for a in call.attempts:  # one pass: every call pays for this
        attempts.append(AttemptRecord(a.endpoint.pool, a.endpoint.url, a.via, a.outcome, a.seconds))
        queued, tokens, resumes = queued + a.queue_seconds, a.tokens, resumes + (a.kept > 0)
        if a.first_token_at and first_token is None:
            first_token = a.first_token_at - call.at
    return CallRecord(
        call.id,
        call.at,
        facts.tenant,
        facts.model,
        facts.path,
        facts.labels,
        {name: call.headers[name][:_HEADER_CHARS] for name in header_names if name in call.headers},
        facts.stream,
        facts.service_tier,
        facts.prompt_tokens,
        facts.max_tokens,
        facts.deadline_seconds,
        facts.lane_hint,
        facts.eval_hint,
        facts.scoring,
        work.pool,
        work.needs,
        work.prefix,
        decision.lane,
        decision.rule,
        decision.eval,
        call.policy_version,
        call.outcome,
        queued if attempts else now - call.at,
        first_token,
        now - call.at,
        tokens.prompt,
        tokens.completion,
        attempts,
        call.hints.run or "",
        tokens.cached,
        usd_of(call.attempts) if call.hints.run else None,
        resumes,
    )


@dataclass(eq=False)
class Recorder:
    _ledger: Ledger
    _metrics: Metrics
    _timeline: Timeline
    _counters: Counters
    _saved: SavedCounters
    _traffic: Traffic
    _traces: Traces
    _log_calls: bool

    def __post_init__(self) -> None:
        self._ended: list[tuple[Call, Trace | None, frozenset[str], float]] = []
        self._blame = Blame()

    def refused(self, outcome: str) -> None:
        self._metrics.count_refusal(outcome)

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
        if record := _record_of(call, header_names, now):
            self._traffic.add(record)
            if failed:
                self._traffic.failures.add(record)
            self._metrics.count_call(record)
            first_token = record.first_token_seconds if record.lane == "interactive" else None
            assert call.work is not None
            if self._blame.tells_of_policy(call.outcome, call.asked, call.policy_version):
                self._timeline.observe(call.policy_version, failed, first_token)
                self._timeline.observe_attempts(call.policy_version, call.work, call.attempts)
        else:
            self._metrics.count_refusal(call.outcome)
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
        self._metrics.count_work(entries)
        self._timeline.close_interval(entries, now)

    async def flush(self) -> None:
        self.close_books()
        await self._counters.flush()
        await self._traffic.flush()
        await self._traffic.failures.flush()
        await self._saved.flush()
