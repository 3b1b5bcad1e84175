"""The Inference service."""

import asyncio
import contextlib
from collections.abc import Callable

from crossdock.v1 import inference_pb2 as pb
from crossdock.v1 import inference_pb2_grpc
from crossdock_backends.events import EventReader
from crossdock_policies.claim import Claim
from crossdock_router import limits
from crossdock_router.calls.bodies import check_labels
from crossdock_router.calls.gateway import Gateway
from crossdock_router.calls.hints import read_hints, read_request_id
from crossdock_router.calls.relay import Reply
from crossdock_router.calls.upstream import Upstream
from crossdock_router.edges.grpc import translate
from crossdock_router.edges.grpc.calls import ADMITTED, Context, method, seconds_of
from crossdock_router.errors import RouterError
from crossdock_router.telemetry.completion import Attempt, Completion


class _Backlog:
    """Events that wait for the caller. All that have piled up leave in one message."""

    def __init__(self, slow_client_seconds: float) -> None:
        self._slow_client_seconds = slow_client_seconds
        self.events: list[bytes] = []
        self._bytes = 0
        self._set_paused: Callable[[bool], None] | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._stall: asyncio.TimerHandle | None = None
        self.on_stall: Callable[[], object] = lambda: None
        self.route: pb.Route | None = None
        """Where the call runs, until the first message has taken it."""

    def open(self, upstream: Upstream, set_paused: Callable[[bool], None]) -> None:
        if self._set_paused is None:
            self.route, attempts = (
                pb.Route(request_id=upstream.request.id),
                upstream.history.attempts,
            )
            _describe_route(self.route, upstream.slot.claim, attempts[-1])
            self.route.queue_seconds = sum(attempt.queue_seconds for attempt in attempts)
        self._set_paused = set_paused
        set_paused(self._stall is not None)

    def send(self, events: bytes) -> None:
        self.events.append(events)
        self._bytes += len(events)
        if self._bytes > limits.STREAM_BUFFER_BYTES and self._set_paused and not self._stall:
            self._set_paused(True)
            loop = asyncio.get_running_loop()
            self._stall = loop.call_later(self._slow_client_seconds, self.on_stall)
        self.wake()

    def keep_alive(self) -> None:
        """HTTP/2 has pings of its own."""

    def wake(self, *_: object) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def more(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def take(self) -> bytes:
        events, self.events = b"".join(self.events), []
        if self._stall and self._set_paused:
            self._stall.cancel()
            self._stall = None
            self._set_paused(False)
        self._bytes = 0
        return events


def _describe_route(route: pb.Route, placed: Claim | Completion, attempt: Attempt) -> None:
    route.lane = pb.LANE_BATCH if placed.lane == "batch" else pb.LANE_INTERACTIVE
    route.rule, route.model, route.eval = placed.rule, placed.model, placed.eval
    route.pool, route.via = attempt.pool, attempt.via
    route.device, route.engine = attempt.device, attempt.engine


def _describe_end(reply: pb.GenerateResponse | pb.EmbedResponse, row: Completion) -> None:
    route, usage = reply.route, reply.usage
    _describe_route(route, row, row.attempts[-1])
    route.request_id, route.queue_seconds = row.request_id, row.queue_seconds
    route.resumes = row.resumes
    usage.prompt_tokens, usage.completion_tokens = row.prompt_tokens, row.completion_tokens
    usage.cached_tokens, usage.reasoning_tokens = row.cached_tokens, row.reasoning_tokens


class InferenceService(inference_pb2_grpc.InferenceServicer):
    """Implements `crossdock.v1.Inference`. A deadline or a disconnect also aborts the engine."""

    def __init__(self, gateway: Gateway, slow_client_seconds: float) -> None:
        self._gateway, self._slow_client_seconds = gateway, slow_client_seconds

    @method
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        served, reply = await self._serve(request, context, None), pb.GenerateResponse()
        reply.finish_reason = translate.fill_reply(reply, EventReader(), served.answer, whole=True)
        _describe_end(reply, served.completion)
        return reply

    @method
    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        served = await self._serve(request, context, None)
        reply = translate.embed_reply(served.answer)
        _describe_end(reply, served.completion)
        return reply

    @method
    async def StreamGenerate(self, request: pb.GenerateRequest, context: Context) -> None:
        backlog, reader, finish_reason = _Backlog(self._slow_client_seconds), EventReader(), ""
        serving = asyncio.create_task(self._serve(request, context, backlog))
        serving.add_done_callback(backlog.wake)
        backlog.on_stall = serving.cancel
        try:
            while True:
                if not backlog.events and not serving.done():
                    await backlog.more()
                if serving.cancelled():
                    raise RouterError("request_timeout", "The caller stopped reading the stream.")
                reply = pb.GenerateResponse()
                finish_reason = translate.fill_reply(reply, reader, backlog.take()) or finish_reason
                if serving.done() and serving.exception() is None:
                    reply.finish_reason = finish_reason
                    _describe_end(reply, serving.result().completion)
                    await context.write(reply)
                    return
                if reply.text or reply.ByteSize():
                    if backlog.route is not None:
                        reply.route.CopyFrom(backlog.route)
                        backlog.route = None
                    await context.write(reply)
                elif serving.done():
                    await serving
        finally:
            backlog.on_stall = lambda: None  # A cancelled task would keep the request in a cycle.
            if not serving.cancel():
                with contextlib.suppress(asyncio.CancelledError):
                    serving.exception()  # or asyncio would log it as never retrieved

    async def _serve(
        self,
        request: pb.GenerateRequest | pb.EmbedRequest,
        context: Context,
        stream: _Backlog | None,
    ) -> Reply:
        caller, headers = ADMITTED.get()
        hints = read_hints(headers)
        if request.lane:
            hints.lane = "batch" if request.lane == pb.LANE_BATCH else "interactive"
        if request.labels:
            hints.labels |= check_labels(request.labels, "labels")
        hints.pool = request.pool[: limits.NAME_CHARS] or hints.pool
        hints.deadline = seconds_of(request, "deadline") or hints.deadline
        hints.eval |= request.eval
        if isinstance(request, pb.EmbedRequest):
            route, body = "embeddings", translate.embed_body(request)
        else:
            hints.run = request.run[: limits.RUN_CHARS] or hints.run
            route, body = translate.generate_body(request, stream is not None)
        request_id = read_request_id(headers)
        try:
            reply = await self._gateway.serve(
                caller, request_id, route, body, headers, stream, hints
            )
            if reply.error:
                raise reply.error
        except RouterError:
            context.set_trailing_metadata((("x-request-id", request_id),))
            raise
        return reply
