"""Runs one piece of work on an engine: waits for a slot, sends it, and judges the answer."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import structlog

from crossdock_backends.answers import judge_answer
from crossdock_backends.client import Exchange
from crossdock_backends.failures import Disconnected, EngineFailure, StaleConnection, read_error
from crossdock_backends.routes import PATHS
from crossdock_backends.streams import StreamJudge
from crossdock_backends.usage import Tokens
from crossdock_policies.work import Work
from crossdock_router.accounting.ledger import Ledger
from crossdock_router.calls.bodies import edit_body
from crossdock_router.calls.call import EngineRequest
from crossdock_router.calls.tickets import Tickets
from crossdock_router.fleet.endpoint import Attempt
from crossdock_router.fleet.failures import REJECTS, Row, callers_error, cause_of, row_of
from crossdock_router.fleet.slots import Preempted, Reservation, Slots

log = structlog.get_logger()


class Sink(Protocol):
    """Where an edge takes a stream's events."""

    def open(self, set_paused: Callable[[bool], None]) -> None:
        """Comes before the first event. Call `set_paused` when the reader falls behind."""

    def send(self, events: bytes, /) -> None:
        """Whole events, each with its blank line."""

    def keep_alive(self) -> None:
        """The engine has said that it is still there."""


@dataclass(eq=False)
class AttemptFailed(Exception):
    failure: EngineFailure
    row: Row
    attempt: Attempt
    _sound: asyncio.Future[bool]

    @property
    def connection_was_stale(self) -> bool:
        return isinstance(self.failure, StaleConnection)

    @property
    def endpoint_at_fault(self) -> bool:
        """As far as is known yet."""
        return self._sound.done() and not self._sound.result()

    async def endpoint_is_sound(self) -> bool:
        return await asyncio.shield(self._sound)


@dataclass(slots=True, eq=False)
class _RelayedStream:
    """Passes an engine's events to a sink as they arrive, without waking a task."""

    _reservation: Reservation
    _attempt: Attempt
    _sink: Sink
    judge: StreamJudge

    def feed(self, data: bytes | None) -> bool:
        """None marks the end of the stream. Says whether the answer has moved on."""
        judge = self.judge
        progress = judge.progress
        if events := judge.end() if data is None else judge.feed(data):
            if self._attempt.first_token_at is None:
                self._open()
            self._sink.send(events)
        elif judge.kept_alive and self._attempt.first_token_at is not None:
            self._sink.keep_alive()
        if judge.done and (exchange := self._reservation.exchange):
            # The HTTP message normally ends at once, and then its connection can be used again.
            exchange.patience = 0.0
            if judge.failure is not None:
                exchange.fail(judge.failure)
        return judge.progress != progress

    def _open(self) -> None:
        assert self._reservation.exchange is not None
        self._attempt.first_token_at = self._reservation.first_token()
        self._sink.open(self._reservation.exchange.set_paused)

    async def finish(self, exchange: Exchange) -> None:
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


@dataclass(eq=False)
class Relay:
    _slots: Slots
    _tickets: Tickets
    _ledger: Ledger

    async def run(self, work: Work, request: EngineRequest, sink: Sink | None = None) -> bytes:
        """The answer, or no bytes if it went to `sink`. Preempted work just waits again."""
        left_out: tuple[str, ...] = ()
        with Reservation(self._slots, work) as reservation:
            while True:
                queued = 0.0
                if (endpoint := reservation.endpoint) is None:
                    since = time.time()
                    with self._tickets.held_by(reservation):
                        endpoint = await reservation.granted()
                    queued = time.time() - since
                attempt = Attempt(endpoint, reservation.via, time.time(), queued)
                request.attempts.append(attempt)
                added = request.additions
                if endpoint.priorities:
                    added = {**added, "priority": endpoint.priorities[work.lane]}
                if added:
                    added = endpoint.added_fields.wanted(request.route, added, left_out)
                try:
                    answer = await self._exchange(reservation, request, added, attempt, sink)
                except Preempted:
                    attempt.outcome = "preempted"
                except EngineFailure as failure:
                    attempt.outcome = callers_error(failure, endpoint.pool, sound=False).kind
                    blamed = endpoint.added_fields.to_blame(request.route, added, failure)
                    if not blamed or attempt.first_token_at is not None:
                        raise _failed(failure, work, request, attempt) from None
                    left_out += tuple(blamed)
                else:
                    endpoint.health.succeeded(endpoint.config.max_concurrency)
                    if added or left_out:
                        endpoint.added_fields.answered(request.route, added, left_out)
                    return answer
                finally:
                    attempt.seconds = time.time() - attempt.started
                    self._ledger.record(work, request.labels, attempt)

    async def _exchange(
        self,
        reservation: Reservation,
        request: EngineRequest,
        added: dict[str, object],
        attempt: Attempt,
        sink: Sink | None,
    ) -> bytes:
        endpoint, edits = attempt.endpoint, request.edits | added if added else request.edits
        stream = None
        if sink:
            judge = StreamJudge(request.wants_usage, request.per_prompt)
            stream = _RelayedStream(reservation, attempt, sink, judge)
        reservation.exchange = exchange = endpoint.origin.post(
            PATHS[request.route],
            edit_body(request.body, edits) if edits else request.body,
            f"x-request-id: {request.id}\r\n{request.trace_headers}",
            endpoint.config.timeout,
            stream.feed if stream else None,
        )
        tokens = None
        try:
            if stream:
                await stream.finish(exchange)
            else:
                await exchange.done
                if exchange.status != 200:
                    raise read_error(exchange.body, exchange.status, exchange.retry_after)
                tokens = judge_answer(exchange.body, request.route, request.per_prompt)
            attempt.outcome = "ok"
            return exchange.body
        finally:
            exchange.close()
            reservation.exchange = None
            if stream:
                tokens = stream.judge.usage
            if tokens is None and (attempt.outcome == "ok" or attempt.first_token_at is not None):
                # Hanging up early must not make tokens free, so estimate what went unreported.
                tokens = Tokens(
                    reservation.work.prompt_tokens, stream.judge.chunks if stream else 0
                )
            if tokens is not None:
                attempt.tokens, reservation.tokens = tokens, tokens[:2]


def _failed(
    failure: EngineFailure, work: Work, request: EngineRequest, attempt: Attempt
) -> AttemptFailed:
    endpoint, row = attempt.endpoint, row_of(failure)
    if row is not REJECTS:
        cause = cause_of(failure)
        log.warning("attempt_failed", request_id=request.id, endpoint=endpoint.url, cause=cause)
    return AttemptFailed(failure, row, attempt, endpoint.failed(failure, work.model, request.route))
