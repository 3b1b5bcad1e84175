"""OpenTelemetry traces. Without an exporter, a caller's `traceparent` is just passed on."""

import os
import re
from collections.abc import Mapping
from typing import Any

from crossdock_policies.claim import Claim
from crossdock_router.calls.history import History
from crossdock_router.calls.request import Request
from crossdock_router.errors import StartupError

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_VALID_URL = re.compile(r"(?i)https?://([^/?#]*@)?([\w.-]+|\[[\w:.]+\])(:[0-9]+)?([/?][^@]*)?")
_EXPORTER_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def _header_lines(carrier: Mapping[str, str]) -> str:
    parent, state = carrier.get("traceparent", ""), carrier.get("tracestate", "")
    if not _TRACEPARENT.fullmatch(parent):
        return ""
    passable = state and len(state) <= 512 and state.isascii() and state.isprintable()
    return f"traceparent: {parent}\r\n" + (f"tracestate: {state}\r\n" if passable else "")


class Traces:
    """Starts and ends one span for each call."""

    def __init__(self) -> None:
        self._exporting = any(map(os.environ.get, _EXPORTER_VARIABLES))
        if not self._exporting:
            return
        for name in _EXPORTER_VARIABLES:
            # The exporter would log the parts of such a URL, a password's among them.
            if not _VALID_URL.fullmatch(os.environ.get(name, "").strip() or "http://unset"):
                raise StartupError(f"{name} is not an http(s) URL. Percent-encode its password.")
        try:
            from opentelemetry import trace
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
        except ImportError:
            raise StartupError(
                "An OTLP endpoint is set, but exporting traces needs the extra crossdock[otel]."
            ) from None
        service = os.environ.get("OTEL_SERVICE_NAME", "crossdock")
        self._api = trace
        self._provider = TracerProvider(resource=Resource.create({"service.name": service}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("crossdock")
        self._propagator = TraceContextTextMapPropagator()

    def begin(self, request: Request, history: History) -> Any:
        """Sets the headers that the engine gets. Returns a span to end, if any is exported."""
        if not self._exporting:
            if "traceparent" in request.headers:
                history.trace_headers = _header_lines(request.headers)
            return None
        parent, kind = self._propagator.extract(request.headers), self._api.SpanKind.SERVER
        span = self._tracer.start_span(f"crossdock {request.route}", parent, kind)
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier, self._api.set_span_in_context(span))
        history.trace_headers = _header_lines(carrier)
        return span

    def end(
        self, span: Any, request: Request, claim: Claim, history: History, outcome: str
    ) -> None:
        span.set_attributes(
            {
                "crossdock.request_id": request.id,
                "crossdock.outcome": outcome,
                "gen_ai.request.model": request.model,
                "crossdock.tenant": request.tenant,
                "crossdock.lane": claim.lane,
                "crossdock.rule": claim.rule,
                "crossdock.queue_seconds": sum(a.queue_seconds for a in history.attempts),
            }
        )
        for attempt in history.attempts:
            prompt, output, *_ = attempt.tokens or (0, 0)
            details = {
                "crossdock.pool": attempt.pool,
                "crossdock.endpoint": attempt.endpoint,
                "gen_ai.usage.input_tokens": prompt,
                "gen_ai.usage.output_tokens": output,
            }
            span.set_attributes(details)
            span.add_event(f"attempt {attempt.outcome}", details, int(attempt.started * 1e9))
        if outcome not in ("ok", "cancelled"):
            span.set_status(self._api.StatusCode.ERROR, outcome)
        span.end()

    def close(self) -> None:
        if self._exporting:
            self._provider.shutdown()
