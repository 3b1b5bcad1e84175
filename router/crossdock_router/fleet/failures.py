"""The failure table: what each failure of an engine means for the work and for the endpoint."""

from typing import Literal, NamedTuple

from crossdock_backends.failures import EngineError, EngineFailure, Unreachable
from crossdock_router.errors import RouterError


class Row(NamedTuple):
    name: str
    goes_elsewhere: bool
    charged: Literal["no", "if the endpoint is sound", "yes"]
    """Whether it uses up one of the work's attempts."""
    endpoint: Literal["down", "rests", "suspect", "sound"]
    """One request can cause any answer, so a suspect endpoint gets a test request of our own."""


UNREACHABLE = Row("cannot be reached", True, "no", "down")
ASKS_FOR_REST = Row("asks for a rest", True, "no", "rests")
BUSY = Row("is busy", True, "no", "suspect")
REFUSES_US = Row("refuses the router", True, "if the endpoint is sound", "suspect")
REJECTS = Row("rejects the request", False, "yes", "sound")
FAILS = Row("fails", True, "if the endpoint is sound", "suspect")

_BY_STATUS = {
    **dict.fromkeys(range(400, 500), REJECTS),
    **dict.fromkeys((401, 402, 403, 404, 407), REFUSES_US),
    **dict.fromkeys((408, 409), FAILS),
    **dict.fromkeys((429, 503, 529), BUSY),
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


def row_of(failure: EngineFailure) -> Row:
    if not isinstance(failure, EngineError):
        return UNREACHABLE if isinstance(failure, Unreachable) else FAILS
    row = _BY_STATUS.get(failure.status, FAILS)
    return ASKS_FOR_REST if row is BUSY and failure.retry_after else row


def callers_error(failure: EngineFailure, pool: str, sound: bool) -> RouterError:
    """`sound` says that the endpoint passed its test, so the request was at fault."""
    if not isinstance(failure, EngineError):
        return RouterError("engine_failed", f"Pool {pool}: {failure}")
    row, status, code = row_of(failure), failure.status, failure.code
    if row is REJECTS or (sound and status in _REJECTIONS):
        kind = _REJECTIONS.get(status, "invalid_request")
        return RouterError(kind, str(failure), code=code, param=failure.param)
    if row is REFUSES_US:
        return RouterError("engine_failed", f"Pool {pool} {_REFUSALS[status]}.", code=code)
    kind = "engine_failed" if row is FAILS else "overloaded" if status == 429 else "unavailable"
    return RouterError(kind, f"Pool {pool}: {failure}", code=code, retry_after=failure.retry_after)


def cause_of(failure: EngineFailure) -> str:
    """For logs and for other callers, so without the engine's message, which can quote a prompt."""
    if not isinstance(failure, EngineError):
        return str(failure).rstrip(".")
    return f"it {_REFUSALS.get(failure.status) or row_of(failure).name} (status {failure.status})"
