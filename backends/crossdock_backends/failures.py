"""The ways in which a request to an engine fails."""

from typing import Any

import msgspec

_MAX_MESSAGE = 2000


class EngineFailure(Exception):
    """The engine gave no complete answer. Another attempt may."""


class Unreachable(EngineFailure):
    """No connection was made, so the request never ran."""


class Disconnected(EngineFailure):
    """The connection broke or fell silent."""


class EngineError(EngineFailure):
    """The engine said why, with an HTTP status or in an error event."""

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
    def callers_fault(self) -> bool:
        # 401 and 403 are about the pool's key, which the caller never sees.
        return 400 <= self.status < 500 and self.status not in (401, 403, 407, 408, 409, 429)


def read_error(body: bytes, status: int | None, retry_after: float | None = None) -> EngineError:
    """Reads any engine's error shape. Without a status, takes the one inside the body."""
    try:
        error: Any = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        error = body.decode(errors="replace").strip()
    for wrapper in ("response", "error", "detail"):
        if isinstance(error, dict) and error.get(wrapper):
            error = error[wrapper]
    if not isinstance(error, dict):
        error = {"message": error}
    code, param = error.get("code"), error.get("param")
    if status is None:
        status = 400 if error.get("type") == "invalid_request_error" else 500
        if isinstance(code, int) and 400 <= code < 600:
            status = code
    return EngineError(
        str(error.get("message") or f"The engine reported error {status} with no message."),
        status,
        code if isinstance(code, str) else None,
        param if isinstance(param, str) else None,
        retry_after,
    )
