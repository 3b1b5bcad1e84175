"""Anthropic's shape for the router's errors."""

import re
from typing import Any

from crossdock_router.errors import CONTEXT_EXCEEDED, RouterError

_PATH = re.compile(r"/+(?:batch/+)?(?:v1/+)+messages(?:[/?]|$)")
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    **dict.fromkeys((413, 414, 431), "request_too_large"),
    429: "rate_limit_error",
    500: "api_error",
    502: "api_error",
    503: "overloaded_error",
}


def is_anthropic(path: str) -> bool:
    """Whether errors on this path take Anthropic's shape. Near misses count, for their 404s."""
    return "/messages" in path and _PATH.match(path) is not None


def prompt_too_long(tokens: int, context: int | None, engines_words: str) -> RouterError:
    """Claude Code compacts on Anthropic's wording, and reads from it how much has to go."""
    is_counted = context is not None and tokens > context
    cause = f"{tokens} tokens > {context} maximum" if is_counted else engines_words
    return RouterError("invalid_request", f"prompt is too long: {cause}", code=CONTEXT_EXCEEDED)


def as_anthropic(error: RouterError, request_id: str | None) -> dict[str, Any]:
    kind = _TYPES.get(error.status.http, "invalid_request_error")
    return {
        "type": "error",
        "error": {"type": kind, "message": str(error), "details": {"error_code": error.code}},
        "request_id": request_id,
    }
