"""The calls that this replica is serving now. They cost nothing more until someone looks."""

from msgspec.structs import replace

from crossdock_policies.claim import Claim
from crossdock_router.calls.history import History
from crossdock_router.calls.relay import completion_of
from crossdock_router.calls.request import Request
from crossdock_router.policy.live import CompiledPolicy
from crossdock_router.store import clock
from crossdock_router.telemetry.completion import Completion


class RunningCalls(dict[Claim, tuple[Request, History, CompiledPolicy]]):
    """The gateway keeps each call here from its classification to its end."""

    def find(self, prefix: str, limit: int) -> list[Completion]:
        """Returns the newest calls whose id starts with `prefix`, as "queued" or "running" rows."""
        found = [claim for claim in reversed(self) if self[claim][0].id.startswith(prefix)]
        return [_so_far(claim, *self[claim]) for claim in found[:limit]]


def _so_far(claim: Claim, request: Request, history: History, live: CompiledPolicy) -> Completion:
    now, attempts = clock.now(), [replace(attempt) for attempt in history.attempts]
    at, state = claim.first_arrived_at or now, "queued"
    # An attempt's outcome is "cancelled" until it has ended in some other way.
    if attempts and attempts[-1].outcome == "cancelled":
        state = attempts[-1].outcome = "running"
        attempts[-1].seconds = now - attempts[-1].started
    row = completion_of(request, claim, replace(history, attempts=attempts), live, at, state)
    output_at = next((attempt.output_at for attempt in attempts if attempt.output_at), None)
    row.first_token_seconds = output_at - at if output_at and request.stream else None
    row.usd = None
    return row
