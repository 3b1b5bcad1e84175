"""Sorts an engine's failures into kinds. `calls/retries.py` says what follows each kind."""

from typing import Literal, get_args

from crossdock_backends.failures import EngineError, EngineFailure, Unreachable
from crossdock_router.errors import CONTEXT_EXCEEDED, RouterError

FailureKind = Literal["unreachable", "backoff", "busy", "refused", "rejected", "failed"]
"""`backoff` is `busy` with a Retry-After. `refused` is about the router, `rejected` the request."""
FAILURE_KINDS = frozenset(get_args(FailureKind))

_BY_STATUS: dict[int, FailureKind] = {
    **dict.fromkeys(range(400, 500), "rejected"),
    **dict.fromkeys((401, 402, 403, 404, 407), "refused"),
    **dict.fromkeys((408, 409), "failed"),
    **dict.fromkeys((429, 503, 529), "busy"),
}
_REJECTIONS = {403: "permission_denied", 404: "not_found", 413: "too_large"}
# In our words, because an engine's own message may quote the pool's key.
_REFUSALS = {
    401: "refused the router's key",
    402: "wants payment",
    403: "refused the router's key",
    404: "does not have the model",
    407: "is behind a proxy that wants a login",
}
_IN_WORDS = {"backoff": "asks for a backoff", "busy": "is busy", "rejected": "rejects the request"}


def kind_of(failure: EngineFailure) -> FailureKind:
    if not isinstance(failure, EngineError):
        return "unreachable" if isinstance(failure, Unreachable) else "failed"
    kind = _BY_STATUS.get(failure.status, "failed")
    return "backoff" if kind == "busy" and failure.retry_after else kind


def callers_error(failure: EngineFailure, pool: str, request_at_fault: bool) -> RouterError:
    """Returns the caller's error. `request_at_fault` means that the endpoint passed a probe."""
    if not isinstance(failure, EngineError):
        return RouterError("engine_failed", f"Pool {pool}: {failure}")
    kind, status, code = kind_of(failure), failure.status, failure.code
    if kind == "rejected" or (request_at_fault and status in _REJECTIONS):
        error = _REJECTIONS.get(status, "invalid_request")
        code = code or (CONTEXT_EXCEEDED if failure.says_too_long else None)
        return RouterError(error, str(failure), code=code, param=failure.param)
    if kind == "refused":
        return RouterError("engine_failed", f"Pool {pool} {_REFUSALS[status]}.", code=code)
    error = (
        "engine_failed" if kind == "failed" else "overloaded" if status == 429 else "unavailable"
    )
    return RouterError(error, f"Pool {pool}: {failure}", code=code, retry_after=failure.retry_after)


def cause_of(failure: EngineFailure) -> str:
    """Describes a failure for logs, without the engine's message, which can quote a prompt."""
    if not isinstance(failure, EngineError):
        return str(failure).rstrip(".")
    words = _REFUSALS.get(failure.status) or _IN_WORDS.get(kind_of(failure), "fails")
    return f"it {words} (status {failure.status})"
