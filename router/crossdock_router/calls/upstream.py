"""One attempt's requests to its endpoint."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from crossdock_backends.answers import (
    judge_answer,
    weight_versions,
    with_model,
    without_weight_versions,
)
from crossdock_backends.exchange import Exchange, OnStream
from crossdock_backends.failures import Disconnected, EngineFailure, read_error
from crossdock_backends.routes import PATHS
from crossdock_backends.streams import StreamJudge
from crossdock_policies.fleet.endpoints import Slot
from crossdock_router.calls.bodies import edited_fields
from crossdock_router.calls.engine_fields import WITHOUT_THINKING, priority_to_send
from crossdock_router.calls.history import Estimate, History
from crossdock_router.calls.request import Request
from crossdock_router.fleet.endpoint import Endpoint
from crossdock_router.fleet.slots import Preempted, Reservation
from crossdock_router.store import clock
from crossdock_router.telemetry.completion import Attempt

_NO_FIELDS: Mapping[str, Any] = {}


class Sink(Protocol):
    """Where an edge takes a stream's events."""

    def open(self, upstream: "Upstream", set_paused: Callable[[bool], None]) -> None:
        """Comes with each attempt's first output. Call `set_paused` if the reader falls behind."""

    def send(self, events: bytes, /) -> None:
        """Takes whole events, each with its blank line."""

    def keep_alive(self) -> None:
        """Says that more is to come."""


class CannotResume(EngineFailure):
    """The endpoint cannot keep or continue this answer faithfully. It may well be healthy."""


class Upstream(msgspec.Struct, eq=False):
    """The link between a request and the endpoint that has given it a slot."""

    request: Request
    history: History
    reservation: Reservation
    slot: Slot
    endpoint: Endpoint
    attempt: Attempt
    sink: Sink | None
    named_version: str | None = None
    """The engine's weight version when the attempt began, by the last probe."""
    is_modified: bool = False
    """The router has added to the request, so a rejection may not be the caller's fault."""
    versions: Sequence[str] = ()
    """The weight versions that the engine says wrote this attempt's tokens."""

    @property
    def _adds_versions(self) -> bool:
        """Whether the router, and not the caller, asks which weights wrote the answer."""
        request = self.request
        is_asked = request.fields.return_weight_versions
        return request.route in ("chat", "completions") and not is_asked

    @property
    def callers_model(self) -> str | None:
        """The name that the answer must give the model, if the engine will give another."""
        named, model = self.request.fields.model, self.request.model
        return None if named == self.endpoint.names.get(model, model) else named or model

    def note_estimate(self, includes_prompt: bool, text: str = "", min_output: int = 0) -> None:
        """Notes that the attempt's counts are estimates, which the engine should check."""
        self.history.estimate = Estimate(
            self.attempt, self.endpoint, includes_prompt, text, min_output
        )

    def renamed(self, answer: bytes) -> bytes:
        return with_model(answer, model) if (model := self.callers_model) else answer

    def edits(self, optional: Mapping[str, Any] = _NO_FIELDS) -> dict[str, Any]:
        """The changes to the caller's body for this endpoint."""
        request, endpoint, edits = self.request, self.endpoint, {}
        fields = request.fields
        if optional or endpoint.priorities or fields.priority is not None:
            priorities = {} if self.history.verbatim else endpoint.priorities
            if not self.history.verbatim and (optional or priorities):
                edits, self.is_modified = dict(optional), True
            lane = self.slot.claim.lane
            priority = priority_to_send(fields.priority, lane, priorities, endpoint.dialect)
            if priority != fields.priority:
                edits["priority"] = priority
        if self.named_version and self._adds_versions:
            edits["return_weight_versions"] = True
        if request.hints.skips_thinking and endpoint.dialect.takes_template_kwargs:
            edits |= WITHOUT_THINKING
        if endpoint.config.body:
            edits |= endpoint.config.body.get(self.slot.claim.lane, _NO_FIELDS)
        if (model := endpoint.names.get(request.model, request.model)) != fields.model:
            edits["model"] = model
        if request.route == "tokenize":
            if fields.prompt and endpoint.dialect.tokenize_field != "prompt":
                edits[endpoint.dialect.tokenize_field] = fields.prompt
        elif salt := request.cache_salt:
            if "cache_salt" in endpoint.features:
                edits["cache_salt"] = salt
            elif endpoint.dialect.cache_switch:
                edits[endpoint.dialect.cache_switch] = False
        return edits

    def body(self, optional: Mapping[str, Any] = _NO_FIELDS) -> bytes:
        edits, body = self.edits(optional), self.request.body
        if len(edits) == 1 and "cache_salt" in edits and self.request.fields.cache_salt is None:
            # This is the only edit of most tenants' calls, and it needs no parsing.
            return b'%b,"cache_salt":"%b"}' % (body.rstrip()[:-1], edits["cache_salt"].encode())
        return msgspec.json.encode(edited_fields(body, edits)) if edits else body

    async def post(self, path: str, body: bytes, more_seconds: float = 0.0) -> bytes:
        """Returns the body of a 200. Preemption aborts it."""
        exchange = self._start(path, body, "", None, more_seconds)
        try:
            await exchange.done
        finally:
            exchange.close()
        if exchange.status != 200:
            raise read_error(exchange.body, exchange.status, exchange.retry_after)
        if not self.named_version:
            return exchange.body
        self.versions = weight_versions(exchange.body)
        return without_weight_versions(exchange.body) if self._adds_versions else exchange.body

    async def ask(self, path: str, body: object) -> bytes:
        """Calls a route that runs no model, and so needs no slot, on behalf of resuming."""
        endpoint, request = self.endpoint, self.request
        headers = f"x-request-id: {request.id}\r\n"
        headers += endpoint.headers_for(self.slot.claim.lane, request.headers)
        data = msgspec.json.encode(body)
        exchange = await endpoint.origin.fetch(path, data, headers, endpoint.config.timeout)
        if exchange.status in (403, 404, 405):
            raise CannotResume(f"The engine does not serve {path}.")
        if exchange.status != 200:
            raise read_error(exchange.body, exchange.status, exchange.retry_after)
        return exchange.body

    async def stream(
        self, path: str, body: bytes, judge: StreamJudge, send: Callable[[bytes], None] | None
    ) -> bytes | None:
        """Returns once the stream has given a whole answer. `send` gets what the judge passes.

        An engine may ignore `stream`. Its body is then returned, if that can stand as the answer.
        """
        reader, self.versions = _StreamReader(self, judge, send), judge.versions
        judge.hides_versions = self._adds_versions
        headers = "connection: close\r\n" if self.endpoint.dialect.closes_after_stream else ""
        exchange = self._start(path, body, headers, reader.feed)
        try:
            await exchange.done
            if exchange.streamed:
                reader.read(judge.end())
        except (Disconnected, Preempted):
            if not judge.complete:
                raise
        finally:
            exchange.close()
        if exchange.status != 200:
            raise read_error(exchange.body, exchange.status, exchange.retry_after)
        if not exchange.streamed:
            answer, self.attempt.tokens = judge_answer(exchange.body, self.request.route)
            if self.request.stream or self.attempt.kept or path != PATHS[self.request.route]:
                self.attempt.tokens = None
                raise EngineFailure("The engine answered a streaming call without a stream.")
            return answer
        if judge.failure is not None:
            raise judge.failure
        if not judge.complete:
            raise EngineFailure("The engine ended the stream with no finish reason.")
        return None

    def _start(
        self, path: str, body: bytes, headers: str, feed: OnStream | None, more_seconds: float = 0.0
    ) -> Exchange:
        if self.slot.claim.slot is not self.slot:
            raise Preempted
        headers = f"x-request-id: {self.request.id}\r\n{self.history.trace_headers}{headers}"
        config = self.endpoint.config
        if config.headers or config.forward_headers:
            headers += self.endpoint.headers_for(self.slot.claim.lane, self.request.headers)
        exchange = self.endpoint.origin.post(
            path, body, headers, config.timeout + more_seconds, feed
        )
        self.reservation.exchange = exchange
        return exchange


class _StreamReader(msgspec.Struct, eq=False):
    """Takes an engine's bytes as they arrive, without waking a task."""

    _upstream: Upstream
    _judge: StreamJudge
    _send: Callable[[bytes], None] | None

    def feed(self, data: bytes) -> bool:
        """Returns whether the answer has moved on."""
        judge = self._judge
        if (events := judge.shortcut(data)) is not None:
            if self._send is not None:
                self._send(events)
            return True
        progress = judge.progress
        self.read(judge.feed(data))
        return judge.progress != progress

    def read(self, events: bytes) -> None:
        upstream, judge = self._upstream, self._judge
        exchange, sink = upstream.reservation.exchange, upstream.sink
        assert exchange is not None
        if upstream.attempt.output_at is None and judge.has_output:
            upstream.attempt.output_at = clock.now()
            upstream.reservation.first_token()
            if judge.has_reasoning:
                upstream.endpoint.saw_reasoning()
                if self._send is not None:  # a forwarded stream with a parser may fail to resume
                    upstream.reservation.cannot_resume()
            if sink:
                upstream.history.has_sent = True
                sink.open(upstream, exchange.set_paused)
        if events and self._send is not None:
            self._send(events)
        elif sink and judge.kept_alive and upstream.history.has_sent:
            sink.keep_alive()
        if judge.done:
            # The HTTP message normally ends at once, and then its connection can be used again.
            exchange.timeout = 0.0
            if judge.failure is not None:
                exchange.fail(judge.failure)
