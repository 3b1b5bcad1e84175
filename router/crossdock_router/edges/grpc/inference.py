"""The Inference service."""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from crossdock.v1 import inference_pb2 as pb
from crossdock.v1 import inference_pb2_grpc
from crossdock_policies.claim import Claim
from crossdock_router import limits
from crossdock_router.calls.bodies import check_labels
from crossdock_router.calls.gateway import Gateway
from crossdock_router.calls.hints import check_revision_name, read_hints, read_request_id
from crossdock_router.calls.relay import Reply
from crossdock_router.calls.upstream import Upstream
from crossdock_router.edges.grpc import replies, requests
from crossdock_router.edges.grpc.calls import ADMITTED, Context, caller, method, seconds_of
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
            attempts = upstream.history.attempts
            self.route = pb.Route(request_id=upstream.request.id)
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
    route.device, route.engine, route.revision = attempt.device, attempt.engine, attempt.revision


def _describe_last_route(route: pb.Route, row: Completion) -> None:
    _describe_route(route, row, row.attempts[-1])
    route.request_id, route.queue_seconds = row.request_id, row.queue_seconds
    route.resumes = row.resumes


def _describe_end(
    reply: pb.GenerateResponse | pb.EmbedResponse | pb.RerankResponse, row: Completion
) -> None:
    _describe_last_route(reply.route, row)
    usage = reply.usage
    usage.prompt_tokens, usage.completion_tokens = row.prompt_tokens, row.completion_tokens
    usage.cached_tokens, usage.reasoning_tokens = row.cached_tokens, row.reasoning_tokens


class InferenceService(inference_pb2_grpc.InferenceServicer):
    """Implements `crossdock.v1.Inference`. A deadline or a disconnect also aborts the engine."""

    def __init__(self, gateway: Gateway, slow_client_seconds: float) -> None:
        self._gateway, self._slow_client_seconds = gateway, slow_client_seconds

    @method
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        route, body = requests.generate_body(request, stream=False)
        reader = replies.AnswerReader(body, request.return_json)
        served = await self._serve(request, route, body, context)
        reader.finish(reply := reader.read(served.answer, whole=True))
        _describe_end(reply, served.completion)
        return reply

    @method
    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        served = await self._serve(request, "embeddings", requests.embed_body(request), context)
        _describe_end(reply := replies.embed_reply(served.answer), served.completion)
        return reply

    @method
    async def Rerank(self, request: pb.RerankRequest, context: Context) -> pb.RerankResponse:
        served = await self._serve(request, "rerank", requests.rerank_body(request), context)
        _describe_end(reply := replies.rerank_reply(served.answer), served.completion)
        return reply

    @method
    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        served = await self._serve(request, "tokenize", requests.tokenize_body(request), context)
        reply = replies.tokenize_reply(served.answer)
        _describe_last_route(reply.route, served.completion)
        return reply

    @method
    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        served = sorted(self._gateway.models(caller().tenant).items())
        return pb.ListModelsResponse(models=[pb.Model(id=id, pools=pools) for id, pools in served])

    @method
    async def StreamGenerate(self, request: pb.GenerateRequest, context: Context) -> None:
        route, body = requests.generate_body(request, stream=True)
        reader = replies.AnswerReader(body, request.return_json)
        backlog = _Backlog(self._slow_client_seconds)
        serving = asyncio.create_task(self._serve(request, route, body, context, backlog))
        serving.add_done_callback(backlog.wake)
        backlog.on_stall = serving.cancel
        try:
            while True:
                if not backlog.events and not serving.done():
                    await backlog.more()
                if serving.cancelled():
                    raise RouterError("request_timeout", "The caller stopped reading the stream.")
                reply = reader.read(backlog.take())
                if serving.done() and serving.exception() is None:
                    reader.finish(reply)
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
        request: requests.Request,
        route: str,
        body: requests.Json,
        context: Context,
        stream: _Backlog | None = None,
    ) -> Reply:
        data = msgspec.json.encode(body)
        body.clear()  # It would be one more copy of the request for as long as the call runs.
        _, headers = ADMITTED.get()
        hints = read_hints(headers)
        if request.lane:
            hints.lane = "batch" if request.lane == pb.LANE_BATCH else "interactive"
        if request.labels:
            hints.labels |= check_labels(request.labels, "labels")
        hints.pool = request.pool[: limits.NAME_CHARS] or hints.pool
        hints.deadline = seconds_of(request, "deadline") or hints.deadline
        hints.eval |= request.eval
        hints.revision = check_revision_name(request.revision) or hints.revision
        if isinstance(request, pb.GenerateRequest):
            hints.run = request.run[: limits.RUN_CHARS] or hints.run
            hints.resume = request.resume if request.HasField("resume") else hints.resume
        request_id = read_request_id(headers)
        try:
            reply = await self._gateway.serve(
                caller(), request_id, route, data, headers, stream, hints
            )
            if reply.error:
                raise reply.error
        except RouterError:
            context.set_trailing_metadata((("x-request-id", request_id),))
            raise
        return reply
