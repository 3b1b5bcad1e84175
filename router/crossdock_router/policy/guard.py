"""Rolls a guarded edit back if it makes things worse. Every replica watches, so any can act."""

import time
from dataclasses import dataclass

import structlog

from crossdock_router.errors import RouterError
from crossdock_router.policy.editor import Edit, PolicyEditor
from crossdock_router.policy.live import LivePolicy
from crossdock_router.telemetry.timeline import Health, Timeline

log = structlog.get_logger()

CHECK_SECONDS = 0.5
_MIN_ERRORS = 3
_MIN_TIMED_CALLS = 20
_WORSE = 1.5
_ERROR_MARGIN = 0.02
_LATENCY_MARGIN = 0.05


def harm(before: Health, after: Health, goal: float | None) -> str | None:
    """What got worse, if anything did by more than chance would explain."""
    allowed = min(before.error_rate * _WORSE + _ERROR_MARGIN, (1 + before.error_rate) / 2)
    expected = before.error_rate * after.calls
    beyond_chance = after.errors >= expected + max(_MIN_ERRORS, 3 * expected**0.5)
    if beyond_chance and after.error_rate > allowed:
        return f"errors rose from {before.error_rate:.0%} to {after.error_rate:.0%} of calls"
    if after.first_token_p95 is None or after.timed_calls < _MIN_TIMED_CALLS:
        return None
    if before.first_token_p95 is not None:
        was = f"from {before.first_token_p95 * 1000:.0f} ms"
        limit = before.first_token_p95 * _WORSE + _LATENCY_MARGIN
    elif goal is not None:
        was, limit = "past its goal", goal
    else:
        return None
    if after.first_token_p95 > limit:
        return f"p95 first-token time rose {was} to {after.first_token_p95 * 1000:.0f} ms"
    return None


@dataclass(eq=False)
class PolicyGuard:
    _live: LivePolicy
    _editor: PolicyEditor
    _timeline: Timeline

    async def check(self) -> None:
        live = self._live.current
        guard = live.record.guard if live.record else None
        # The last calls of the watch take a moment to reach Redis.
        if guard is None or time.time() > guard.until + 2:
            return
        after = await self._timeline.health_under(live.version)
        if reason := harm(guard.baseline, after, live.policy.lanes.interactive.ttft_p95):
            edit = Edit("guard", "guard", reason, if_version=live.version, force=True)
            try:
                await self._editor.roll_back(0, edit)
            except RouterError as error:
                if error.kind != "conflict":  # a conflict means that another replica was first
                    raise
            else:
                log.warning("policy_rolled_back", version=live.version, reason=reason)
