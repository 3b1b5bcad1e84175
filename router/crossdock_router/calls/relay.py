"""The attempt loop, for calls and job lines alike."""

import asyncio
import random
from dataclasses import dataclass

import msgspec
import structlog

from crossdock_backends.usage import Tokens
from crossdock_policies.claim import Claim
from crossdock_router.calls.attempt import attempt
from crossdock_router.calls.history import History
from crossdock_router.calls.recorder import Recorder
from crossdock_router.calls.recount import Recounter
from crossdock_router.calls.request import Request
from crossdock_router.calls.retries import Outcome, Retry, RetryLimits, next_step
from crossdock_router.calls.upstream import Sink, Upstream
from crossdock_router.errors import RouterError, internal_error
from crossdock_router.fleet.failures import FAILURE_KINDS, callers_error
from crossdock_router.fleet.health import Scope
from crossdock_router.fleet.slots import Reservation, Slots
from crossdock_router.policy.live import CompiledPolicy, LivePolicy
from crossdock_router.store import clock
from crossdock_router.telemetry.completion import Attempt, Completion, usd_of

log = structlog.get_logger()

KEEP_ALIVE_SECONDS = 10.0
_VERDICT_SECONDS = 2.0
"""How long a caller whose call was refused waits to hear whose fault that was."""
_HEADER_CHARS = 200
_NO_TOKENS = Tokens()


class Reply(msgspec.Struct, gc=False):
    """How a request ended. A stream's answer has gone to its sink."""

    completion: Completion
    request: Request
    """As it went to the engine, which may be on another route than the caller's."""
    answer: bytes
    error: RouterError | None


@dataclass(eq=False)
class Relay:
    """Takes a classified request to its end, and records it."""

    _live: LivePolicy
    _slots: Slots
    _recorder: Recorder
    _recounter: Recounter

    async def run(
        self,
        request: Request,
        claim: Claim,
        limits: RetryLimits,
        history: History,
        sink: Sink | None,
    ) -> Reply:
        """Runs a request to its end. It raises only on cancellation, which is recorded too."""
        live, began = self._live.current, clock.now()
        answer, error, ending = b"", None, "cancelled"
        reservation = Reservation(self._slots, claim)
        try:
            reservation.arrive(began)
            answer, ending = await self._attempts(request, reservation, limits, history, sink), "ok"
        except RouterError as raised:
            error, ending = raised.with_traceback(None), raised.kind
        except Exception:
            log.exception("request_crashed", request_id=request.id)
            error, ending = internal_error(), "internal"
        finally:
            row = completion_of(request, claim, history, live, began, ending)
            reservation.leave(row.prompt_tokens, row.completion_tokens, began + row.seconds)
            estimate = history.estimate
            if estimate and row.job is None and estimate.attempt.tokens == row.tokens:
                self._recounter.record(row, request, estimate)
            else:
                self._recorder.add(row)
        return Reply(row, request, answer, error)

    def refuse_at_limit(self, request: Request, claim: Claim) -> None:
        """Refuses and records a call that the scheduler would refuse for its tenant's limits."""
        if claim.lane == "interactive" and (error := self._slots.limit_error(claim.tenant)):
            live, now = self._live.current, clock.now()
            self._recorder.add(completion_of(request, claim, History(), live, now, error.kind))
            raise error

    async def _attempts(
        self,
        request: Request,
        reservation: Reservation,
        limits: RetryLimits,
        history: History,
        sink: Sink | None,
    ) -> bytes:
        claim, failed = reservation.claim, list[_Failed]()
        while True:
            queued = 0.0
            if claim.slot is None:
                try:
                    queued = await self._wait_for_slot(reservation, history, sink)
                except RouterError:
                    if not failed:
                        raise
                    # There is nowhere left to retry, and the last failure tells the caller more.
                    raise await _error_of(failed) from None
            upstream = _connect(request, history, reservation, sink, queued)
            outcome = await attempt(upstream)
            if outcome.kind in FAILURE_KINDS:
                failed.append(_Failed(outcome, upstream))
                if limits.waits_for_probe and not (outcome.progressed or outcome.on_canary):
                    await failed[-1].verdict(None)
            step = next_step(outcome, history.failures, limits)
            if step == "done":
                reservation.answered_in = upstream.slot
                for failure in failed:
                    failure.blame_endpoint()
                return outcome.answer
            if step == "fail" or step.is_failure:
                history.failures.append(outcome)
            if step == "fail":
                is_failure = outcome.kind in FAILURE_KINDS
                raise await _error_of(failed) if is_failure else _error_without_failure(outcome)
            await _prepare_retry(step, upstream)

    async def _wait_for_slot(
        self, reservation: Reservation, history: History, sink: Sink | None
    ) -> float:
        """Returns how long it waited."""
        since = clock.now()
        if history.partial is None or sink is None:
            await reservation.granted()
        else:
            while reservation.claim.slot is None:
                try:
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                        await reservation.granted()
                except TimeoutError:
                    sink.keep_alive()
        return clock.now() - since


class _Failed:
    """A failed attempt, and the probe that says whether its endpoint was at fault."""

    def __init__(self, outcome: Outcome, upstream: Upstream) -> None:
        assert outcome.failure is not None
        self._outcome, self._failure, self._endpoint = outcome, outcome.failure, upstream.endpoint
        self._asked = upstream.request.model, upstream.request.route
        self._is_healthy: asyncio.Future[bool] | None = None
        if outcome.endpoint_at_fault is None:
            lane = upstream.slot.claim.lane
            self._is_healthy = self._endpoint.failed(outcome.failure, *self._asked, lane)
            self._note(self._is_healthy)
            self._is_healthy.add_done_callback(self._note)

    async def verdict(self, seconds: float | None) -> None:
        if self._is_healthy is not None and not self._is_healthy.done():
            await asyncio.wait([self._is_healthy], timeout=seconds)
            self._note(self._is_healthy)

    async def error(self) -> RouterError:
        if self._outcome.kind == "refused":
            await self.verdict(_VERDICT_SECONDS)
        request_at_fault = self._outcome.endpoint_at_fault is False
        return callers_error(self._failure, self._endpoint.pool, request_at_fault)

    @property
    def cause_of_no_resume(self) -> str | None:
        """Set where it was the router's own request that failed, and not the caller's."""
        is_ours = self._is_healthy is None and self._outcome.kind == "failed"
        return str(self._failure) if is_ours else None

    def blame_endpoint(self) -> None:
        """The request has since succeeded, so it was not what made the endpoint fail."""
        is_its_doing = self._outcome.kind in ("failed", "refused") and self._is_healthy is not None
        is_counted = self._outcome.endpoint_at_fault or self._endpoint.config.load_balanced
        if is_its_doing and not is_counted:
            self._endpoint.health.blame(Scope(self._asked[0]), self._asked[1])

    def _note(self, is_healthy: asyncio.Future[bool]) -> None:
        if is_healthy.done():
            self._outcome.endpoint_at_fault = not is_healthy.result()


async def _error_of(failed: list[_Failed]) -> RouterError:
    if (cause := failed[-1].cause_of_no_resume) is None:
        return await failed[-1].error()
    cut = [await each.error() for each in failed if each.cause_of_no_resume is None][-1:]
    return RouterError("engine_failed", " ".join([*map(str, cut), f"Resuming failed: {cause}"]))


def _error_without_failure(outcome: Outcome) -> RouterError:
    if outcome.kind == "internal":
        return internal_error()
    cause = outcome.failure or "The stream was preempted, and cannot be resumed."
    return RouterError("engine_failed", str(cause))


def _connect(
    request: Request, history: History, reservation: Reservation, sink: Sink | None, queued: float
) -> Upstream:
    claim, endpoint = reservation.claim, reservation.endpoint
    assert claim.slot is not None
    row = Attempt(
        endpoint.pool,
        endpoint.url,
        claim.via,
        "cancelled",
        0.0,
        endpoint.device,
        endpoint.engine,
        endpoint.price,
        clock.now(),
        queued,
    )
    history.attempts.append(row)
    version = endpoint.named_version
    if revision := endpoint.config.revision or claim.revision:
        # A probe may have found other weights since the slot was given. The check must still run.
        row.revision, version = revision, None if endpoint.config.revision else revision
    return Upstream(request, history, reservation, claim.slot, endpoint, row, sink, version)


async def _prepare_retry(step: Retry, upstream: Upstream) -> None:
    reservation = upstream.reservation
    if step.where == "same_slot":
        upstream.history.verbatim = True
        reservation.cannot_resume()
    elif step.where != "next_slot":
        avoid = None if step.where == "anywhere" else upstream.endpoint.url
        # Behind a load balancer, the same address is another place.
        is_balanced = upstream.endpoint.config.load_balanced and upstream.attempt.via != "canary"
        reservation.failed(avoid, only_elsewhere=step.where == "elsewhere" and not is_balanced)
        if step.delay_seconds:
            await asyncio.sleep(step.delay_seconds * random.uniform(0.7, 1.0))
        reservation.arrive(clock.now())


def completion_of(
    request: Request, claim: Claim, history: History, live: CompiledPolicy, at: float, ending: str
) -> Completion:
    # A caller who hangs up, or has had part of a stream, still used the tokens.
    is_used = ending == "ok" or (not request.job and (history.has_sent or ending == "cancelled"))
    tokens, queued, output_at = None, 0.0, None
    for row in reversed(history.attempts):
        queued += row.queue_seconds
        row.discarded = not is_used or row.tokens is None
        if not row.discarded:
            tokens, output_at, is_used = tokens or row.tokens, row.output_at, row.kept > 0
    tokens, seconds, headers = tokens or _NO_TOKENS, clock.now() - at, request.headers
    recorded = {}
    for name in headers.keys() & live.recorded_headers:
        recorded[name] = headers[name][:_HEADER_CHARS]
    return Completion(
        request.id,
        at,
        request.tenant,
        request.model,
        request.path,
        request.labels,
        recorded,
        request.stream,
        request.service_tier,
        request.prompt_tokens,
        request.max_tokens,
        request.deadline_seconds,
        request.lane_hint,
        request.eval_hint,
        request.scoring,
        claim.pool,
        claim.needs,
        request.prefix,
        claim.lane,
        claim.rule,
        claim.eval,
        live.version,
        ending,
        queued if history.attempts else seconds,
        output_at - at if output_at and request.stream else None,
        seconds,
        tokens.prompt,
        tokens.completion,
        history.attempts,
        request.hints.run or "",
        tokens.cached,
        usd_of(history.attempts) if request.hints.run or request.job else None,
        history.partial.resumes if history.partial else 0,
        tokens.reasoning,
        request.fields.model,
        "" if claim.lone_line else claim.job,
        claim.lines,
    )
