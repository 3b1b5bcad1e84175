"""Runs one piece of work on an engine: waits for a slot, sends it, and judges the answer."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import structlog

from crossdock_backends.answers import Usage, judge_answer
from crossdock_backends.client import Exchange
from crossdock_backends.failures import (
    Disconnected,
    EngineError,
    EngineFailure,
    Unreachable,
    read_error,
)
from crossdock_backends.routes import PATHS
from crossdock_backends.streams import StreamJudge
from crossdock_policies.work import Work
from crossdock_router.accounting.ledger import Ledger
from crossdock_router.calls.bodies import edit_body
from crossdock_router.calls.call import EngineRequest
from crossdock_router.calls.tickets import Tickets
from crossdock_router.errors import RouterError
from crossdock_router.fleet.endpoint import Attempt, Endpoint
from crossdock_router.fleet.slots import Preempted, Reservation, Slots

log = structlog.get_logger()

_CALLER_ERRORS = {404: "not_found", 413: "too_large"}
_BUSY_ERRORS = {429: "overloaded", 503: "unavailable"}


class Sink(Protocol):
    """Where an edge takes a stream's events."""

    def open(self, set_paused: Callable[[bool], None]) -> None:
        """Comes before the first event. Call `set_paused` when the reader falls behind."""

    def send(self, events: bytes, /) -> None:
        """Whole events, each with its blank line."""


def as_router_error(failure: EngineFailure, pool: str) -> RouterError:
    if not isinstance(failure, EngineError):
        return RouterError("engine_failed", f"Pool {pool}: {failure}")
    if failure.callers_fault:
        kind = _CALLER_ERRORS.get(failure.status, "invalid_request")
        return RouterError(kind, str(failure), code=failure.code, param=failure.param)
    if failure.status in (401, 403):
        # The engine's own message may quote the pool's key.
        return RouterError("engine_failed", f"Pool {pool} refused the router's key.")
    kind = _BUSY_ERRORS.get(failure.status, "engine_failed")
    return RouterError(kind, f"Pool {pool}: {failure}", retry_after=failure.retry_after)


class AttemptFailed(Exception):
    def __init__(self, failure: EngineFailure, attempt: Attempt) -> None:
        self.failure = failure
        self.error = as_router_error(failure, attempt.endpoint.pool)
        self.url = attempt.endpoint.url
        callers_fault = isinstance(failure, EngineError) and failure.callers_fault
        self.retryable = not callers_fault and attempt.first_token_at is None


class NowhereElse(Exception):
    """Only an endpoint that has already failed this call could take it."""


@dataclass(slots=True, eq=False)
class _RelayedStream:
    """Passes an engine's events to a sink as they arrive, without waking a task."""

    _reservation: Reservation
    _attempt: Attempt
    _sink: Sink
    judge: StreamJudge

    def feed(self, data: bytes | None) -> None:
        """None marks the end of the stream."""
        judge = self.judge
        if events := judge.end() if data is None else judge.feed(data):
            if self._attempt.first_token_at is None:
                self._open()
            self._sink.send(events)
        if judge.done and (exchange := self._reservation.exchange):
            # The HTTP message normally ends at once, and then its connection can be used again.
            exchange.patience = 0.0
            if judge.failure is not None:
                exchange.fail(judge.failure)

    def _open(self) -> None:
        assert self._reservation.exchange is not None
        self._attempt.first_token_at = self._reservation.first_token()
        self._sink.open(self._reservation.exchange.set_paused)

    async def finish(self, exchange: Exchange) -> Usage | None:
        try:
            await exchange.done
        except Disconnected:
            if not self.judge.complete:
                raise
        else:
            if exchange.status != 200:
                raise read_error(exchange.body, exchange.status, exchange.retry_after)
            if not exchange.streamed:
                judge_answer(exchange.body, "chat")
                raise EngineFailure("The engine answered a streaming call without a stream.")
            self.feed(None)
        if self.judge.failure is not None:
            raise self.judge.failure
        if not self.judge.complete:
            raise EngineFailure("The engine ended the stream with no finish reason.")
        return self.judge.usage


@dataclass(eq=False)
class Relay:
    _slots: Slots
    _tickets: Tickets
    _ledger: Ledger

    async def run(self, work: Work, request: EngineRequest, sink: Sink | None = None) -> bytes:
        """The answer, or no bytes if it went to `sink`. Preempted work just waits again."""
        with Reservation(self._slots, work) as reservation:
            while True:
                queued = 0.0
                if (endpoint := reservation.endpoint) is None:
                    since = time.time()
                    with self._tickets.held_by(reservation):
                        endpoint = await reservation.granted()
                    queued = time.time() - since
                if work.job is None and endpoint.url in work.avoid:
                    raise NowhereElse
                attempt = Attempt(endpoint, reservation.via, time.time(), queued)
                request.attempts.append(attempt)
                try:
                    return await self._exchange(reservation, request, attempt, sink)
                except Preempted:
                    attempt.outcome = "preempted"
                except EngineFailure as failure:
                    raise self._failed(failure, request, attempt) from None
                finally:
                    attempt.seconds = time.time() - attempt.started
                    self._ledger.record(work, request.labels, attempt)

    async def _exchange(
        self, reservation: Reservation, request: EngineRequest, attempt: Attempt, sink: Sink | None
    ) -> bytes:
        work, endpoint = reservation.work, attempt.endpoint
        stream = None
        if sink:
            stream = _RelayedStream(reservation, attempt, sink, StreamJudge(request.wants_usage))
        reservation.exchange = exchange = endpoint.origin.post(
            PATHS[request.route],
            self._body_for(endpoint, work, request),
            f"x-request-id: {request.id}\r\n{request.trace_headers}",
            endpoint.config.timeout,
            stream.feed if stream else None,
        )
        usage = None
        try:
            if stream:
                usage = await stream.finish(exchange)
            else:
                await exchange.done
                if exchange.status != 200:
                    raise read_error(exchange.body, exchange.status, exchange.retry_after)
                usage = judge_answer(exchange.body, request.route)
            attempt.outcome = "ok"
            return exchange.body
        finally:
            exchange.close()
            reservation.exchange = None
            if usage is not None:
                reservation.tokens = usage.tokens
            elif attempt.outcome == "ok" or attempt.first_token_at is not None:
                # Hanging up early must not make tokens free, so estimate what went unreported.
                reservation.tokens = (work.prompt_tokens, stream.judge.chunks if stream else 0)
            attempt.prompt_tokens, attempt.completion_tokens = reservation.tokens

    @staticmethod
    def _body_for(endpoint: Endpoint, work: Work, request: EngineRequest) -> bytes:
        edits = request.edits
        if endpoint.priorities:
            edits = {**edits, "priority": endpoint.priorities[work.lane]}
        return edit_body(request.body, edits) if edits else request.body

    @staticmethod
    def _failed(failure: EngineFailure, request: EngineRequest, attempt: Attempt) -> AttemptFailed:
        endpoint = attempt.endpoint
        failed = AttemptFailed(failure, attempt)
        attempt.outcome = failed.error.kind
        # Only a failed connection marks an endpoint down. Any answer, even a 500, may be the
        # doing of one caller's request, so there the probes decide.
        if isinstance(failure, Unreachable):
            endpoint.mark_down(str(failure))
        elif isinstance(failure, Disconnected):
            endpoint.alarm.ring()
        if failed.error.status.http >= 500:
            # An engine's own message can quote the prompt.
            quiet = isinstance(failure, EngineError)
            cause = f"status {getattr(failure, 'status', '')}" if quiet else str(failure)
            log.warning("attempt_failed", request_id=request.id, endpoint=endpoint.url, cause=cause)
        return failed
