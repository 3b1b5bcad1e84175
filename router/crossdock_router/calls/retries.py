"""Every retry decision. `next_step` is pure. Calls and job lines differ only in their limits."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from crossdock_backends.failures import EngineFailure, Silent, StaleConnection
from crossdock_router.fleet.failures import FailureKind
from crossdock_router.settings import Settings


class Outcome(msgspec.Struct, gc=False):
    """How one attempt ended."""

    kind: (
        Literal["answered", "preempted", "moved", "too_long", "needs_verbatim", "internal"]
        | FailureKind
    )
    answer: bytes = b""
    failure: EngineFailure | None = None
    on_canary: bool = False
    resumable: bool = False
    """There is a partial answer to resume from."""
    progressed: bool = False
    """It took that answer further than any attempt before it."""
    stranded: bool = False
    """The caller has had part of the answer, and the rest cannot be had."""
    endpoint_at_fault: bool | None = None
    """The verdict of the probe that a failure sets off. None while that is not known."""


class RetryLimits(NamedTuple):
    """How often a request is retried, and with what backoff."""

    attempts: int
    """The failures that count before the request fails."""
    excused_busy: int
    """How often an engine may be too busy for this request alone before that counts."""
    backoff_seconds: float
    max_backoff_seconds: float
    waits_for_probe: bool
    """Whether to learn if the endpoint was at fault before the next step is chosen."""
    excused_faults: int = 20
    """After these, an endpoint's faults count too: the request may be what crashes each engine."""


CALL_LIMITS = RetryLimits(3, 0, 0.1, 1.0, waits_for_probe=False)


def line_retry_limits(settings: Settings) -> RetryLimits:
    """The limits of job lines. The policy's `max_attempts` replaces `attempts`."""
    backoff, faults = settings.timings.line_backoff, settings.limits.excused_endpoint_faults
    return RetryLimits(3, 5, backoff, 8.0, waits_for_probe=True, excused_faults=faults)


class Retry(NamedTuple):
    """Another attempt follows."""

    where: Literal["same_slot", "next_slot", "anywhere", "preferably_elsewhere", "elsewhere"]
    delay_seconds: float = 0.0
    is_failure: bool = False
    """Whether the outcome joins the failures that later steps are judged by."""


Step = Literal["done", "fail"] | Retry


def next_step(outcome: Outcome, failures: Sequence[Outcome], limits: RetryLimits) -> Step:
    """Decides what follows an attempt, given the request's earlier failures."""
    kind = outcome.kind
    if kind == "answered":
        return "done"
    if outcome.stranded or kind == "internal":
        return "fail"
    if kind == "preempted":
        return Retry("next_slot")  # the scheduler has queued it again
    if kind == "needs_verbatim":
        return Retry("same_slot")
    if kind in ("too_long", "moved"):
        return Retry("anywhere")  # the scheduler no longer offers that endpoint
    if outcome.on_canary:
        return Retry("elsewhere")  # whatever a canary says, the lane's own pools get their turn
    if kind == "rejected":
        return "fail"
    if outcome.progressed:
        # The attempt produced tokens, so the request did not crash the engine.
        return Retry("preferably_elsewhere")
    if counted_failures([*failures, outcome], limits) >= limits.attempts:
        return "fail"
    delay = min(limits.backoff_seconds * (2 ** len(failures) - 1), limits.max_backoff_seconds)
    if isinstance(outcome.failure, StaleConnection):
        return Retry("anywhere", delay, is_failure=True)
    # A caller gains nothing from a second refusal or a second timeout at the same endpoint.
    is_lasting = kind == "refused" or isinstance(outcome.failure, Silent)
    if is_lasting and not (limits.waits_for_probe or outcome.resumable):
        return Retry("elsewhere", is_failure=True)
    return Retry("preferably_elsewhere", delay, is_failure=True)


def counted_failures(failures: Sequence[Outcome], limits: RetryLimits) -> int:
    """The failures that are held against the request."""
    faults = sum(bool(failure.endpoint_at_fault) for failure in failures)
    busy = sum(failure.kind == "busy" and not failure.endpoint_at_fault for failure in failures)
    return len(failures) - min(faults, limits.excused_faults) - min(busy, limits.excused_busy)
