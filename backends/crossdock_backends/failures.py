"""The ways in which a request to an engine fails."""

import errno
import re
from typing import Any

import msgspec

_MAX_MESSAGE = 2000
_MAX_CODE = 100
# An error inside a 200 has no status of its own, but its code or type may stand for one.
_STATUSES = {
    **dict.fromkeys(("invalid_request_error", "BadRequestError", "invalid_prompt"), 400),
    **dict.fromkeys(("context_length_exceeded", "exceed_context_size_error"), 400),
    **dict.fromkeys(("model_not_found", "NotFoundError"), 404),
    **dict.fromkeys(("rate_limit_exceeded", "rate_limit_error"), 429),
    **dict.fromkeys(("overloaded_error", "ServiceUnavailableError"), 503),
}
_TOO_LONG_CODES = ("context_length_exceeded", "string_above_max_length")
# vLLM, SGLang and llama.cpp say it only in words.
_TOO_LONG_WORDS = re.compile(
    r"maximum (context|model|allowed|prompt)( input)? length|model's context length|context size"
    r"|prompt is too long|max_model_len|context window"
)


class EngineFailure(Exception):
    """An attempt that got no complete answer. Another attempt may succeed."""


class Unreachable(EngineFailure):
    """A failure to connect, so the request never ran."""


class NoRoute(Unreachable):
    """The host cannot be reached at all. A server that refuses may still be finishing its work."""


def cannot_connect(cause: str, error: Exception) -> Unreachable:
    is_lost = getattr(error, "errno", None) in (errno.EHOSTUNREACH, errno.ENETUNREACH)
    return (NoRoute if is_lost else Unreachable)(f"Cannot connect to the engine: {cause}.")


class Disconnected(EngineFailure):
    """A connection that broke, or that the router closed."""


class Silent(Disconnected):
    """A timeout while waiting for the engine's next output."""


class Stalled(Silent):
    """The router has taken the request away from an engine that gives no output at all."""


class StaleConnection(Disconnected):
    """A reused connection that broke before any answer, perhaps closed as idle."""


class EngineError(EngineFailure):
    """An error that the engine reported, with an HTTP status or in an error event."""

    def __init__(
        self,
        message: str,
        status: int,
        code: str | None = None,
        param: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message[:_MAX_MESSAGE])
        self.status = status
        self.code = code
        self.param = param
        self.retry_after = retry_after

    @property
    def says_too_long(self) -> bool:
        in_words = self.status in (400, 413, 422) and _TOO_LONG_WORDS.search(str(self))
        return self.code in _TOO_LONG_CODES or bool(in_words)


def read_error(body: bytes, status: int | None, retry_after: float | None = None) -> EngineError:
    """Reads any engine's error shape. Without a status, takes the one inside the body."""
    try:
        error: Any = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        error = body.decode(errors="replace").strip()
    if isinstance(error, list) and len(error) == 1:
        error = error[0]
    for wrapper in ("response", "error", "detail"):
        if isinstance(error, dict) and (inner := error.get(wrapper)):
            error = inner if isinstance(inner, dict) else {"message": inner} | error
    if not isinstance(error, dict):
        error = {"message": error}
    code, param = str(error.get("code") or "")[:_MAX_CODE], error.get("param")
    # vLLM and SGLang put the HTTP status where others put a code.
    stated = int(code) if re.fullmatch("[45][0-9][0-9]", code) else None
    status = status or stated or _STATUSES.get(code) or _STATUSES.get(str(error.get("type")), 500)
    return EngineError(
        str(error.get("message") or f"The engine reported error {status} with no message."),
        status,
        None if stated else code or None,
        param if isinstance(param, str) else None,
        retry_after,
    )
