"""Runs work until it has an answer or is out of attempts, as the failure table says."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable

from crossdock_policies.work import Work
from crossdock_router.calls.call import EngineRequest
from crossdock_router.calls.relay import AttemptFailed, Relay
from crossdock_router.calls.stream import Sink
from crossdock_router.errors import RouterError
from crossdock_router.fleet.failures import BUSY, FAILS, REFUSES_US, UNREACHABLE, Row, callers_error

CALL_ATTEMPTS = 3
_VERDICT_SECONDS = 2.0
"""How long a caller whose call has failed waits to hear whose fault it was."""
FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 8.0
_FREE_TRIES = 20
"""After these, every failure is charged: a line may be what crashes each engine that it meets."""
_BUSY_FOR_IT_ALONE = 4
"""What a try counts for when an engine is busy for the line, but not for a test request."""


async def answer_call(relay: Relay, work: Work, request: EngineRequest, sink: Sink | None) -> bytes:
    """Tries each endpoint once. After the caller's first byte, only to resume its answer."""
    failures: list[AttemptFailed] = []
    began, deadline, asked = time.time(), work.max_wait, (work.needs, work.pool)
    try:
        while True:
            try:
                answer = await relay.run(work, request, sink)
            except AttemptFailed as failed:
                failures.append(failed)
                if not _call_may_go_on(work, request, failures):
                    break
                if not failed.connection_was_stale:
                    work.avoid |= {failed.attempt.endpoint.url}
                work.waited = sum(attempt.queue_seconds for attempt in request.attempts)
                if deadline is not None:
                    work.max_wait = deadline - (time.time() - began)
            except RouterError:
                if not failures:
                    raise
                break
            else:
                if failures:
                    _blame(failures, work, request)
                return answer
    finally:
        work.needs, work.pool = asked  # resuming narrows them, and the call's record has them
        if request.unbooked:
            relay.give_up(work, request)
    last, sound = failures[-1], False
    if last.row is REFUSES_US:
        with contextlib.suppress(TimeoutError):
            sound = await asyncio.wait_for(last.endpoint_is_sound(), _VERDICT_SECONDS)
    raise callers_error(last.failure, last.attempt.endpoint.pool, sound)


def _call_may_go_on(work: Work, request: EngineRequest, failures: list[AttemptFailed]) -> bool:
    has_bytes = any(attempt.first_token_at is not None for attempt in request.attempts)
    if not (failures[-1].row.goes_elsewhere or failures[-1].on_canary) or (
        has_bytes and not work.kept_tokens
    ):
        return False
    # A call does not wait for tests, so an endpoint is sound until one has failed.
    fruitless = [f for f in failures if not (f.attempt.written and work.kept_tokens)]
    return sum(not (f.endpoint_at_fault or f.on_canary) for f in fruitless) < CALL_ATTEMPTS


async def answer_line(
    relay: Relay, work: Work, request: EngineRequest, may_go_on: Callable[[Row, bool], bool]
) -> bytes:
    """`may_go_on` hears of each failure, and whether it uses up one of the line's attempts."""
    try:
        return await _answer_line(relay, work, request, may_go_on)
    finally:
        if request.unbooked:
            relay.give_up(work, request)


async def _answer_line(
    relay: Relay, work: Work, request: EngineRequest, may_go_on: Callable[[Row, bool], bool]
) -> bytes:
    failures: list[AttemptFailed] = []
    free_tries = _FREE_TRIES
    while True:
        try:
            answer = await relay.run(work, request)
        except AttemptFailed as failed:
            failures.append(failed)
            # One that has moved on is no poison, and it will end.
            moved_on = failed.attempt.written and work.kept_tokens and failed.row.goes_elsewhere
            if moved_on or failed.on_canary:
                may_go_on(failed.row, False)
                work.avoid = frozenset({failed.attempt.endpoint.url})
                continue
            row, sound = failed.row, await failed.endpoint_is_sound()
            charged = row.charged == "yes" or (row.charged != "no" and sound)
            if not charged and row is not UNREACHABLE:
                charged = free_tries <= 0
                free_tries -= _BUSY_FOR_IT_ALONE if row is BUSY and sound else 1
            if not may_go_on(row, charged) or not row.goes_elsewhere:
                raise callers_error(failed.failure, failed.attempt.endpoint.pool, sound) from None
            work.avoid |= {failed.attempt.endpoint.url}
            backoff = FIRST_BACKOFF_SECONDS * 2 ** min(len(failures) - 1, 10)
            await asyncio.sleep(min(backoff, _LONGEST_BACKOFF_SECONDS) * random.uniform(0.7, 1.0))
        else:
            _blame(failures, work, request)
            return answer


def _blame(failures: list[AttemptFailed], work: Work, request: EngineRequest) -> None:
    for failed in failures:
        if failed.row in (FAILS, REFUSES_US) and not failed.endpoint_at_fault:
            failed.attempt.endpoint.health.blame(work.model, request.route)
