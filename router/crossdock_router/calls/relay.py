"""Runs one piece of work on an engine: waits for a slot, sends it, and judges the answer."""

import asyncio
import time
from dataclasses import dataclass

import structlog

from crossdock_backends.answers import in_usual_shape, judge_answer, with_model
from crossdock_backends.failures import EngineError, EngineFailure, StaleConnection, read_error
from crossdock_backends.routes import PATHS
from crossdock_backends.streams import StreamJudge
from crossdock_backends.usage import Tokens
from crossdock_policies.work import Work
from crossdock_router.accounting.ledger import Ledger
from crossdock_router.calls.bodies import edit_body, tokenize_fields
from crossdock_router.calls.call import EngineRequest
from crossdock_router.calls.resuming.continuation import continuation, recording_fields
from crossdock_router.calls.resuming.transcript import BadSeam, Transcript
from crossdock_router.calls.stream import EngineStream, Sink
from crossdock_router.calls.tickets import Tickets
from crossdock_router.errors import RouterError
from crossdock_router.fleet.endpoint import Attempt, Endpoint
from crossdock_router.fleet.failures import REJECTS, Row, callers_error, cause_of, row_of
from crossdock_router.fleet.slots import Preempted, Reservation, Slots

log = structlog.get_logger()

KEEP_ALIVE_SECONDS = 10.0
_STREAMING = ("stream", "stream_options")

Fields = dict[str, object]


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
    def on_canary(self) -> bool:
        """Whatever a canary says, the lane's own pools get their turn."""
        return self.attempt.via == "canary"

    @property
    def endpoint_at_fault(self) -> bool:
        """As far as is known yet."""
        return self._sound.done() and not self._sound.result()

    async def endpoint_is_sound(self) -> bool:
        return await asyncio.shield(self._sound)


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
                    endpoint = await self._wait(reservation, sink)
                    queued = time.time() - since
                attempt = Attempt(endpoint, reservation.via, time.time(), queued)
                edits, added = request.edits, request.additions
                if added or request.transcript or endpoint.priorities:
                    edits, added = self._fields(work, request, attempt, left_out)
                if endpoint.names or request.cache_salt or request.route == "tokenize":
                    edits = edits | _engines_own_fields(work, request, endpoint)
                request.attempts.append(attempt)
                outgrown = False
                try:
                    answer = await self._exchange(reservation, request, edits, attempt, sink)
                except Preempted:
                    attempt.outcome = "preempted"
                except BadSeam:
                    attempt.outcome = "engine_failed"
                except EngineFailure as failure:
                    attempt.outcome = callers_error(failure, endpoint.pool, sound=False).kind
                    blamed = endpoint.added_fields.to_blame(request.route, added, failure)
                    if _is_too_long(failure, attempt) and reservation.too_long():
                        outgrown = True
                    elif blamed and attempt.output_at is None:
                        left_out += tuple(blamed)
                    elif attempt.reread and row_of(failure) is REJECTS and sink is None:
                        self._start_again(work, request)  # it was our request that it rejected
                    else:
                        raise _failed(failure, work, request, attempt) from None
                else:
                    endpoint.health.succeeded(endpoint.config.max_concurrency)
                    if added or left_out:
                        endpoint.added_fields.answered(request.route, added, left_out)
                    return answer
                finally:
                    self._end(work, request, attempt)
                if outgrown or (sink and work.kept_tokens and attempt.outcome == "preempted"):
                    reservation.queue_again()  # only for endpoints that can go on with it

    def give_up(self, work: Work, request: EngineRequest) -> None:
        """Books the attempts of an answer that will not be finished here."""
        assert request.transcript is not None
        # A caller who hangs up, or has had part of a stream, still used the tokens.
        if work.job is None and (work.stream or request.attempts[-1].outcome == "cancelled"):
            total = request.attempts[-1].tokens = request.transcript.counted()
            self._ledger.record_answer(work, request.labels, request.unbooked, total)
            request.unbooked.clear()
        self._book_as_lost(work, request)

    async def _wait(self, reservation: Reservation, sink: Sink | None) -> Endpoint:
        if not reservation.work.kept_tokens:
            with self._tickets.held_by(reservation):
                return await reservation.granted()
        while True:
            try:
                return await asyncio.wait_for(reservation.granted(), KEEP_ALIVE_SECONDS)
            except TimeoutError:
                if sink:
                    sink.keep_alive()

    def _fields(
        self, work: Work, request: EngineRequest, attempt: Attempt, left_out: tuple[str, ...]
    ) -> tuple[Fields, Fields]:
        """All edits for the endpoint, and those of them that the answer can do without."""
        endpoint, transcript, added = attempt.endpoint, request.transcript, request.additions
        if endpoint.priorities:
            added = {**added, "priority": endpoint.priorities[work.lane]}
        if transcript is None:
            if added:
                added = endpoint.added_fields.wanted(request.route, added, left_out)
            return request.edits | added if added else request.edits, added
        terms = transcript.terms if "resume" in endpoint.features else None
        recording = recording_fields(terms, endpoint.dialect, transcript)
        wanted = endpoint.added_fields.wanted(request.route, added | recording, left_out)
        if transcript.assembled and any(
            name in added and name not in wanted for name in _STREAMING
        ):
            terms, wanted = None, {name: wanted[name] for name in wanted.keys() & {"priority"}}
        elif not recording.keys() <= wanted.keys():  # they work only together
            wanted = {name: value for name, value in wanted.items() if name not in recording}
        going_on = None
        if transcript.partial.tokens and terms:
            going_on = continuation(transcript, endpoint.dialect_name, endpoint.dialect)
        if going_on is None and transcript.partial.tokens and not transcript.assembled:
            raise RouterError("engine_failed", "The answer broke off, and no engine can resume it.")
        if going_on is None:
            self._start_again(work, request)
        else:
            attempt.kept = transcript.partial.tokens
            attempt.reread = transcript.counted()[0] + attempt.kept
        wants_ids = "return_token_ids" in wanted
        transcript.begin(
            endpoint.pool, endpoint.url, endpoint.dialect_name, wants_ids, resumes=bool(terms)
        )
        return request.edits | wanted | (going_on or {}), wanted

    async def _exchange(
        self,
        reservation: Reservation,
        request: EngineRequest,
        edits: Fields,
        attempt: Attempt,
        sink: Sink | None,
    ) -> bytes:
        endpoint, transcript = attempt.endpoint, request.transcript
        if transcript and attempt.reread and transcript.is_at_its_limit:
            return self._finish_alone(reservation, request, transcript, attempt, sink)
        stream, headers = None, f"x-request-id: {request.id}\r\n{request.trace_headers}"
        model = (request.named_model or reservation.work.model) if "model" in edits else None
        if sink or "stream" in edits:
            headers += "connection: close\r\n" if endpoint.dialect.closes_after_stream else ""
            judge = StreamJudge(request.wants_usage, request.per_prompt, transcript, model)
            stream = EngineStream(reservation, attempt, sink, transcript, judge)
        reservation.exchange = exchange = endpoint.origin.post(
            PATHS[request.route],
            edit_body(request.body, edits) if edits else request.body,
            headers,
            endpoint.config.timeout,
            stream.feed if stream else None,
        )
        tokens, answer = None, b""
        try:
            await (stream.finish(exchange) if stream else exchange.done)
            if exchange.status != 200:
                raise read_error(exchange.body, exchange.status, exchange.retry_after)
            if not exchange.streamed:
                answer = in_usual_shape(exchange.body, request.route)
                tokens = judge_answer(answer, request.route, request.per_prompt)
                if sink or attempt.reread:
                    raise EngineFailure("The engine answered a streaming call without a stream.")
            attempt.outcome = "ok"
        except asyncio.CancelledError:
            # The engine has worked, though nothing has come back that could be counted.
            if attempt.output_at is None and _bills_hang_up(reservation.work, request):
                written = 0 if stream else reservation.probably_written()
                attempt.tokens = Tokens(reservation.work.prompt_tokens, written)
                reservation.tokens = attempt.tokens[:2]
            raise
        finally:
            exchange.close()
            reservation.exchange = None
            if stream and exchange.streamed:
                tokens = stream.judge.usage
                if transcript:
                    tokens = transcript.unbroken(tokens) if attempt.outcome == "ok" else None
            if tokens is None and (
                attempt.outcome == "ok" or (attempt.output_at and not transcript)
            ):
                # Hanging up early must not make tokens free, so estimate what went unreported.
                tokens = Tokens(
                    reservation.work.prompt_tokens, stream.judge.chunks if stream else 0
                )
            if tokens is not None:
                attempt.tokens, reservation.tokens = tokens, tokens[:2]
        if transcript and transcript.assembled and exchange.streamed:
            return transcript.answer(attempt.tokens)
        return with_model(answer, model) if model else answer

    @staticmethod
    def _finish_alone(
        reservation: Reservation,
        request: EngineRequest,
        transcript: Transcript,
        attempt: Attempt,
        sink: Sink | None,
    ) -> bytes:
        """Only the finish reason was lost, and no engine takes a request for no tokens."""
        events = transcript.end_at_limit(request.wants_usage)
        attempt.outcome, attempt.reread, attempt.tokens = "ok", 0, transcript.counted()
        reservation.tokens = attempt.tokens[:2]
        if sink:
            sink.send(events + b"\n\n")
        return b"" if sink else transcript.answer(attempt.tokens)

    def _end(self, work: Work, request: EngineRequest, attempt: Attempt) -> None:
        attempt.seconds = time.time() - attempt.started
        transcript = request.transcript
        if transcript is None:
            self._ledger.record(work, request.labels, attempt)
            return
        attempt.written = max(0, transcript.partial.tokens - transcript.tokens_before)
        # Whether its tokens were of use is known only when the answer ends or starts again.
        if attempt.written or attempt.outcome == "ok":
            request.unbooked.append(attempt)
        else:
            self._ledger.record(work, request.labels, attempt)
        if attempt.outcome == "ok":
            self._ledger.record_answer(work, request.labels, request.unbooked, attempt.tokens)
            request.unbooked.clear()
        elif transcript.can_go_on():
            work.kept_tokens, work.last_url = transcript.partial.tokens, transcript.partial.url
            if work.kept_tokens and work.eval:
                work.pool = attempt.endpoint.pool
            if work.kept_tokens and not transcript.assembled:
                work.needs |= transcript.needs()
        else:
            work.kept_tokens, work.last_url = 0, None
            work.resumable = transcript.assembled and bool(transcript.terms)  # its next start is

    def _start_again(self, work: Work, request: EngineRequest) -> None:
        assert request.transcript is not None
        request.transcript.start_again()
        work.kept_tokens = 0
        self._book_as_lost(work, request)

    def _book_as_lost(self, work: Work, request: EngineRequest) -> None:
        for attempt in request.unbooked:
            self._ledger.record_lost(work, request.labels, attempt)
        request.unbooked.clear()


def _engines_own_fields(work: Work, request: EngineRequest, endpoint: Endpoint) -> Fields:
    """Unlike additions, these are never left out to get an answer."""
    fields: Fields = {"model": endpoint.names[work.model]} if work.model in endpoint.names else {}
    if request.route == "tokenize":
        fields |= tokenize_fields(request.body, endpoint.dialect)
    elif request.cache_salt and "cache_salt" in endpoint.features:
        fields["cache_salt"] = request.cache_salt
    return fields


def _bills_hang_up(work: Work, request: EngineRequest) -> bool:
    """A resumed answer is billed as a whole, and a line has no caller to hang up."""
    return work.job is None and not work.kept_tokens and request.route != "tokenize"


def _is_too_long(failure: EngineFailure, attempt: Attempt) -> bool:
    return isinstance(failure, EngineError) and failure.says_too_long and not attempt.output_at


def _failed(
    failure: EngineFailure, work: Work, request: EngineRequest, attempt: Attempt
) -> AttemptFailed:
    endpoint, row = attempt.endpoint, row_of(failure)
    if row is not REJECTS:
        cause = cause_of(failure)
        log.warning("attempt_failed", request_id=request.id, endpoint=endpoint.url, cause=cause)
    return AttemptFailed(failure, row, attempt, endpoint.failed(failure, work.model, request.route))
