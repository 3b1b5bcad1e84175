from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from crossdock_router.telemetry.metrics import Metrics
from crossdock_router.telemetry.sums import Account, Sums
from support.engine import Engine
from support.stack import chat, job_file, policy
from support.waiting import until

TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_ID}-01"


async def test_metrics_count_calls_and_tokens_and_hold_no_callers_text(front):
    await front.post(chat("a b c", stream=True), x_crossdock_labels="who=made-up")
    await front.post(chat("hi", model="made-up"), x_crossdock_pool="made-up")
    await front.run_job(job_file(["a b"] * 2))
    text = (await front.request("GET", "/metrics")).content_bytes.decode()
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def total(name, **labels):
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    assert (total("crossdock_calls_total"), total("crossdock_calls_total", outcome="ok")) == (2, 1)
    assert total("crossdock_completion_tokens_total", pool="gpu") == 3
    assert total("crossdock_completion_tokens_total", lane="batch") == 4
    assert total("crossdock_first_token_seconds_count") == 1
    assert total("crossdock_endpoints_healthy") == 2
    assert "made-up" not in text


async def test_without_an_exporter_the_callers_traceparent_is_passed_on(front, engine):
    await front.post(chat("hi"), traceparent=TRACEPARENT, tracestate="vendor=1")
    await front.post(chat("hi"), traceparent="nonsense")
    first, second = (seen.headers for seen in engine.seen)
    assert (first["traceparent"], first["tracestate"]) == (TRACEPARENT, "vendor=1")
    assert "traceparent" not in second


async def test_an_exported_span_sits_between_the_caller_and_the_engine(stack, engine, monkeypatch):
    spans = []

    class Collector(Engine):
        def add_routes(self, app):
            async def receive(request):
                for resource in ExportTraceServiceRequest.FromString(
                    await request.read()
                ).resource_spans:
                    spans.extend(resource.scope_spans[0].spans)
                return web.Response()

            app.router.add_post("/v1/traces", receive)

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", (await stack.engine(Collector)).url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    front = await stack.router(policy(engine))
    await front.post(chat("private words"), traceparent=TRACEPARENT)
    (span,) = await until(lambda: spans)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
    assert engine.seen[0].headers["traceparent"] == f"00-{TRACE_ID}-{span.span_id.hex()}-01"
    assert "crossdock.pool" in str(span) and "private" not in str(span)


async def test_the_record_of_calls_drops_its_oldest(stack, engine):
    stack.use_limits(recorded_calls_bytes=2000)
    front = await stack.router(policy(engine))
    for number in range(20):
        await front.post(chat("hi"), x_request_id=f"call-{number}")
        await front.admin("GetReport")  # which flushes the record
    kept = [call["request_id"] for call in (await front.cli("calls", "--json")).json]
    assert 1 < len(kept) < 20
    assert kept == [f"call-{number}" for number in range(19, 19 - len(kept), -1)]


def test_the_attempts_metric_exports_attempts_and_not_requests():
    metrics = Metrics()
    metrics.count_work([(Account("work", "gpu"), Sums(requests=1, attempts=3))])
    (family,) = (each for each in metrics.families() if each.name == "crossdock_attempts")
    assert [sample.value for sample in family.samples] == [3]
