"""Every error that a caller can get, with its HTTP and gRPC status."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class Status(NamedTuple):
    """How one kind of error appears over HTTP and over gRPC."""

    http: int
    grpc: str
    openai_type: str


CONTEXT_EXCEEDED = "context_length_exceeded"
"""OpenAI's code for a request that does not fit the model's context. Agents compact on it."""
_INVALID = "invalid_request_error"
STATUSES = {
    "invalid_request": Status(400, "INVALID_ARGUMENT", _INVALID),
    "unknown_pool": Status(400, "INVALID_ARGUMENT", _INVALID),
    "missing_feature": Status(400, "INVALID_ARGUMENT", _INVALID),
    "invalid_api_key": Status(401, "UNAUTHENTICATED", "authentication_error"),
    "permission_denied": Status(403, "PERMISSION_DENIED", "permission_error"),
    "not_found": Status(404, "NOT_FOUND", _INVALID),
    "model_not_found": Status(404, "NOT_FOUND", _INVALID),
    "method_not_allowed": Status(405, "UNIMPLEMENTED", _INVALID),
    "request_timeout": Status(408, "DEADLINE_EXCEEDED", _INVALID),
    "conflict": Status(409, "FAILED_PRECONDITION", _INVALID),
    "too_large": Status(413, "INVALID_ARGUMENT", _INVALID),
    "target_too_long": Status(414, "INVALID_ARGUMENT", _INVALID),
    "unsupported_encoding": Status(415, "INVALID_ARGUMENT", _INVALID),
    "overloaded": Status(429, "RESOURCE_EXHAUSTED", "rate_limit_error"),
    "token_limit": Status(429, "RESOURCE_EXHAUSTED", "rate_limit_error"),
    "tenant_limit": Status(429, "RESOURCE_EXHAUSTED", "rate_limit_error"),
    "headers_too_large": Status(431, "INVALID_ARGUMENT", _INVALID),
    "internal": Status(500, "INTERNAL", "server_error"),
    "not_implemented": Status(501, "UNIMPLEMENTED", _INVALID),
    "engine_failed": Status(502, "UNAVAILABLE", "server_error"),
    "unavailable": Status(503, "UNAVAILABLE", "server_error"),
    "queue_timeout": Status(503, "UNAVAILABLE", "server_error"),
    "store_unavailable": Status(503, "UNAVAILABLE", "server_error"),
}


class RouterError(Exception):
    """An error for the caller. `kind` is a key of `STATUSES`, and `code` may be an engine's own."""

    def __init__(
        self,
        kind: str,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = STATUSES[kind]
        self.code = code or kind
        self.param = param
        self.retry_after: int | None = None
        if self.status.http in (429, 503):
            self.retry_after = max(1, math.ceil(retry_after or 1))

    def detached(self) -> "RouterError":
        """Returns the error without its traceback, which keeps a request's body in a cycle."""
        self.__context__ = self.__cause__ = None
        return self.with_traceback(None)

    def as_openai(self) -> dict[str, Any]:
        return {
            "error": {
                "message": str(self),
                "type": self.status.openai_type,
                "param": self.param,
                "code": self.code,
            }
        }


class StoreUnavailable(RouterError):
    """Redis or the blob store did not answer."""

    def __init__(self, message: str) -> None:
        super().__init__("store_unavailable", message, retry_after=2)


class StartupError(Exception):
    """The router cannot run as configured. The message says what to change."""


def invalid(message: str, param: str | None = None) -> RouterError:
    return RouterError("invalid_request", message, param=param)


def internal_error() -> RouterError:
    return RouterError("internal", "The router failed on this call. Its log has the cause.")


def model_not_found(model: str) -> RouterError:
    return RouterError("model_not_found", f"No pool serves the model {model[:200]!r}.")


@contextmanager
def reading_an_answer() -> Iterator[None]:
    """Blames the engine for any error that comes of translating its answer."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        message = f"The engine's answer has a shape that cannot be read: {error!r}"
        raise RouterError("engine_failed", message) from None
