"""What a request's attempts have done so far."""

from typing import NamedTuple

import msgspec

from crossdock_router.calls.partial import Partial
from crossdock_router.calls.retries import Outcome
from crossdock_router.fleet.endpoint import Endpoint
from crossdock_router.telemetry.completion import Attempt


class Estimate(NamedTuple):
    """Marks an attempt whose token counts are the router's estimate, and not the engine's."""

    attempt: Attempt
    endpoint: Endpoint
    includes_prompt: bool
    output_text: str
    """The output, if its tokens are estimated too."""
    min_output_tokens: int
    """The count that stands even if the text has fewer tokens, since some tokens have no text."""


class History(msgspec.Struct, gc=False):
    """The one object that changes from attempt to attempt. A lease reads it to save a line."""

    partial: Partial | None = None
    """The answer so far, if it can be resumed."""
    attempts: list[Attempt] = []
    failures: list[Outcome] = []
    has_sent: bool = False
    """The caller has had part of the answer, which therefore cannot restart."""
    verbatim: bool = False
    """The request now goes as the caller wrote it, with no optional field of the router's."""
    most_tokens: int = 0
    """The longest that the partial answer has been."""
    estimate: Estimate | None = None
    trace_headers: str = ""
