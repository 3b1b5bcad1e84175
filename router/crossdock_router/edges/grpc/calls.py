"""What every gRPC method shares: the caller, and errors as statuses."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, NoReturn, TypeVar

import grpc
import structlog
from google.protobuf.duration_pb2 import Duration

from crossdock_router.calls.hints import check_deadline
from crossdock_router.edges.body_memory import Hold
from crossdock_router.errors import RouterError, internal_error
from crossdock_router.policy.tenants import Caller

log = structlog.get_logger()

Context = grpc.aio.ServicerContext[Any, Any]
_Method = TypeVar("_Method", bound=Callable[..., Awaitable[Any]])

# The message travels percent-encoded in a header, and clients refuse headers past 8 KiB.
_MAX_MESSAGE_BYTES = 7000

ADMITTED: ContextVar[tuple[Caller, dict[str, str]]] = ContextVar("admitted")
"""The caller of the method that is running, and its headers without the key."""
HOLD: ContextVar[Hold] = ContextVar("hold")
"""The memory that the running method counts against its caller."""


def caller() -> Caller:
    return ADMITTED.get()[0]


def headers_of(context: Context) -> dict[str, str]:
    metadata: Any = context.invocation_metadata() or ()
    return {name: value for name, value in metadata if isinstance(value, str)}


def seconds_of(message: Any, field: str) -> float | None:
    if not message.HasField(field):
        return None
    duration: Duration = getattr(message, field)
    return check_deadline(duration.seconds + duration.nanos / 1e9, field)


def method(handler: _Method) -> Any:
    """Wraps a handler so that a crash is logged, and reaches the caller as an internal error."""

    @wraps(handler)
    async def guarded(service: object, request: object, context: Context) -> Any:
        try:
            return await handler(service, request, context)
        except (RouterError, grpc.aio.BaseError, grpc.RpcError):
            raise
        except Exception:
            if not context.done():
                log.exception("call_crashed", method=handler.__name__)
                raise internal_error() from None

    return guarded


async def abort(context: Context, error: RouterError) -> NoReturn:
    sendable = error.code.isascii() and error.code.isprintable()
    trailers = [("x-crossdock-error", error.code if sendable else error.kind)]
    if error.retry_after:
        trailers.append(("retry-after", str(error.retry_after)))
    message = str(error)
    while sum(1 if 32 <= b < 127 else 3 for b in message.encode(errors="replace")) > (
        _MAX_MESSAGE_BYTES
    ):
        message = message[: len(message) * 3 // 4] + "..."
    given = context.trailing_metadata() or ()
    await context.abort(grpc.StatusCode[error.status.grpc], message, (*given, *trailers))
