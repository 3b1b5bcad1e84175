"""The Inference service."""

import asyncio
import contextlib
from collections.abc import Callable

from crossdock.v1 import inference_pb2 as pb
from crossdock.v1 import inference_pb2_grpc
from crossdock_backends.events import EventReader
from crossdock_router import limits
from crossdock_router.calls.bodies import check_labels
from crossdock_router.calls.call import Call
from crossdock_router.calls.gateway import Gateway
from crossdock_router.calls.hints import read_hints, read_request_id
from crossdock_router.edges.grpc import translate
from crossdock_router.edges.grpc.calls import ADMITTED, Context, method, seconds_of
from crossdock_router.errors import RouterError
from crossdock_router.policy.tenants import Caller


class _Backlog:
    """Events that wait for the caller. All that have piled up leave in one message."""

    def __init__(self) -> None:
        self.events: list[bytes] = []
        self._bytes = 0
        self._set_paused: Callable[[bool], None] | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._stall: asyncio.TimerHandle | None = None
        self.on_stall: Callable[[], object] = lambda: None

    def open(self, set_paused: Callable[[bool], None]) -> None:
        self._set_paused = set_paused
        set_paused(self._stall is not None)

    def send(self, events: bytes) -> None:
        self.events.append(events)
        self._bytes += len(events)
        if self._bytes > limits.STREAM_BUFFER_BYTES and self._set_paused and not self._stall:
            self._set_paused(True)
            loop = asyncio.get_running_loop()
            self._stall = loop.call_later(limits.SLOW_CLIENT_SECONDS, self.on_stall)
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


def _describe_route(route: pb.Route, call: Call) -> None:
    assert call.decision is not None and call.facts is not None
    attempt = call.attempts[-1]
    route.lane = pb.LANE_BATCH if call.decision.lane == "batch" else pb.LANE_INTERACTIVE
    route.pool = attempt.endpoint.pool
    route.rule = call.decision.rule
    route.device = attempt.endpoint.device
    route.engine = attempt.endpoint.engine
    route.queue_seconds = call.queue_seconds
    route.request_id = call.id
    route.model = call.facts.model
    route.eval = call.decision.eval
    route.via = attempt.via


def _describe_end(reply: pb.GenerateResponse | pb.EmbedResponse, call: Call) -> None:
    _describe_route(reply.route, call)
    usage, tokens = reply.usage, call.attempts[-1].tokens
    usage.prompt_tokens, usage.completion_tokens = tokens.prompt, tokens.completion
    usage.cached_tokens, usage.reasoning_tokens = tokens.cached, tokens.reasoning


class InferenceService(inference_pb2_grpc.InferenceServicer):
    """gRPC cancels a method at its deadline or on a hang-up, and that reaches the engine."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    @method
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        caller, call = self._begin(request, stream=False)
        reply = pb.GenerateResponse()
        answer = await self._serve(caller, call, _Backlog(), context)
        reply.finish_reason = translate.fill_reply(reply, EventReader(), answer, whole=True)
        _describe_end(reply, call)
        return reply

    @method
    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        caller, call = self._begin(request, stream=False)
        reply = translate.embed_reply(await self._serve(caller, call, _Backlog(), context))
        _describe_end(reply, call)
        return reply

    @method
    async def StreamGenerate(self, request: pb.GenerateRequest, context: Context) -> None:
        caller, call = self._begin(request, stream=True)
        backlog, reader, finish_reason, first = _Backlog(), EventReader(), "", True
        serving = asyncio.create_task(self._serve(caller, call, backlog, context))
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
                    _describe_end(reply, call)
                    await context.write(reply)
                    return
                if reply.text or reply.ByteSize():
                    if first:
                        _describe_route(reply.route, call)
                        first = False
                    await context.write(reply)
                elif serving.done():
                    await serving
        finally:
            if not serving.cancel():
                with contextlib.suppress(asyncio.CancelledError):
                    serving.exception()  # or asyncio would log it as never retrieved

    def _begin(
        self, request: pb.GenerateRequest | pb.EmbedRequest, stream: bool
    ) -> tuple[Caller, Call]:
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
            route, body = translate.generate_body(request, stream)
        return caller, Call(read_request_id(headers), route, body, headers, hints)

    async def _serve(
        self, caller: Caller, call: Call, backlog: _Backlog, context: Context
    ) -> bytes:
        try:
            return await self._gateway.serve(caller, call, backlog) or b""
        except RouterError:
            context.set_trailing_metadata((("x-request-id", call.id),))
            raise
