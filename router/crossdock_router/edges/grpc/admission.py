"""Stands before every gRPC method: checks the key, and only then reads and counts the message.

gRPC would read a unary method's message before any of our code ran, so each method is served as
one that takes a stream. The two are the same on the wire.
"""

import asyncio
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import partial
from typing import Any, cast
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError

from crossdock_router import limits
from crossdock_router.calls.gateway import Gateway
from crossdock_router.edges.body_memory import BodyMemory, Hold
from crossdock_router.edges.grpc.calls import ADMITTED, HOLD, Context, abort, headers_of
from crossdock_router.edges.sockets import Peer, connection_share
from crossdock_router.errors import RouterError, invalid

_COPIES = 4  # gRPC's own, the message, its JSON, and that JSON as edited for the engine


class Admission:
    """Takes a server's place in the generated `add_..._to_server` functions."""

    def __init__(
        self,
        server: grpc.aio.Server,
        gateway: Gateway,
        memory: BodyMemory,
        slow_client_seconds: float,
    ) -> None:
        self._slow_client_seconds = slow_client_seconds
        self._server, self._gateway, self._memory = server, gateway, memory
        # A message's size shows only once it is here, so few may be on their way.
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(limits.GRPC_ARRIVING_MESSAGES)
        )
        self._keyed_peers: OrderedDict[str, None] = OrderedDict()
        """The connections that have shown a key, most recently used last."""
        self._max_keyed_peers = 2 * connection_share()
        self._keyless_turn: defaultdict[Any, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._keyless_calls: defaultdict[Any, int] = defaultdict(int)

    def keyed_peers(self) -> Iterator[Peer]:
        """gRPC writes a peer as `ipv4:127.0.0.1:80` or `ipv6:%5B::1%5D:80`."""
        parts = (
            unquote(name).partition(":")[2].rpartition(":") for name in list(self._keyed_peers)
        )
        return ((host.strip("[]"), int(port)) for host, _, port in parts)

    def add_generic_rpc_handlers(self, handlers: object) -> None:
        """The same methods come by name, below."""

    def add_registered_method_handlers(self, service: str, methods: Mapping[str, Any]) -> None:
        serve = self._serve if service.startswith("crossdock.") else self._serve_keyless
        handlers = {name: _as_stream(serve, method) for name, method in methods.items()}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, handlers)]
        )

    async def _serve(self, method: Any, behaviour: Any, context: Context) -> Any:
        headers = headers_of(context)
        caller = self._gateway.identify(headers)
        caller.require_caller()
        self._keyed_peers[peer := context.peer()] = None
        self._keyed_peers.move_to_end(peer)
        if len(self._keyed_peers) > self._max_keyed_peers:
            self._keyed_peers.popitem(last=False)
        ADMITTED.set((caller, headers))
        HOLD.set(hold := Hold(self._memory, caller.tenant))
        try:
            if method.request_streaming:
                return await behaviour(_upload(method, context, hold), context)
            async with self._turns[caller.tenant]:
                data = await _read(context, self._slow_client_seconds)
            try:
                hold.add(len(data or b"") * _COPIES)
                request = _decode(method, data)
            finally:
                del data  # an error's traceback would keep it
            reply = await behaviour(request, context)
        finally:
            hold.release()
        if reply is not None and (size := reply.ByteSize()) > limits.STREAM_BUFFER_BYTES:
            # gRPC sends the reply after this returns, as fast as the caller reads it.
            hold.count_at_least(size * _COPIES)
            context.add_done_callback(cast(Any, lambda _: hold.release()))
        return reply

    async def _serve_keyless(self, method: Any, behaviour: Any, context: Context) -> Any:
        """Serves health and reflection, which need no key."""
        if self._keyless_calls[behaviour] >= limits.KEYLESS_GRPC_CALLS:
            raise RouterError("overloaded", "Too many calls of this method are in progress.")

        async def read() -> bytes | None:
            async with self._keyless_turn[behaviour]:
                data = await _read(context, limits.KEYLESS_GRPC_SECONDS)
            if data and len(data) > limits.HEADER_BYTES:
                del data
                raise RouterError("too_large", "A message to this method may have 64 KiB.")
            return data

        async def requests() -> AsyncIterator[Any]:
            while (data := await read()) is not None:
                yield _decode(method, data)

        self._keyless_calls[behaviour] += 1
        try:
            if not inspect.isasyncgenfunction(behaviour):
                return await behaviour(_decode(method, await read()), context)
            async for reply in behaviour(requests(), context):
                await context.write(reply)
            return None
        finally:
            self._keyless_calls[behaviour] -= 1


def _as_stream(serve: Callable[..., Any], method: Any) -> Any:
    behaviour = method.unary_unary or method.unary_stream or method.stream_unary
    run = partial(serve, method, behaviour or method.stream_stream)

    async def admitted(_: object, context: Context) -> Any:
        try:
            return await run(context)
        except RouterError as error:
            await abort(context, error.detached())

    if method.response_streaming:
        return grpc.stream_stream_rpc_method_handler(admitted, None, method.response_serializer)
    return grpc.stream_unary_rpc_method_handler(admitted, None, method.response_serializer)


async def _read(context: Context, seconds: float) -> bytes | None:
    try:
        async with asyncio.timeout(seconds):
            data = await context.read()
    except TimeoutError:
        raise RouterError("request_timeout", "The message took too long to arrive.") from None
    return data if isinstance(data, bytes) else None


def _decode(method: Any, data: bytes | None) -> Any:
    if data is None:
        raise invalid("The call has no message.")
    try:
        return method.request_deserializer(data)
    except DecodeError as error:
        raise invalid(f"The message is damaged: {error}.") from None


async def _upload(method: Any, context: Context, hold: Hold) -> AsyncIterator[Any]:
    while isinstance(data := await context.read(), bytes):
        hold.release()
        hold.add(len(data) * _COPIES)
        yield _decode(method, data)
