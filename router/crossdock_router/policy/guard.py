"""Rolls a guarded edit back if it makes things worse. Every replica watches, so any can act."""

import math
from dataclasses import dataclass

import structlog

from crossdock_router.errors import RouterError, StoreUnavailable
from crossdock_router.policy.editor import Edit, PolicyEditor
from crossdock_router.policy.live import LivePolicy
from crossdock_router.store import clock
from crossdock_router.store.totals import Table
from crossdock_router.telemetry.timeline import Health, Timeline, count_above, health_of, sides_of

log = structlog.get_logger()

CHECK_SECONDS = 0.5
_MIN_ERRORS = 3
_MIN_TIMED_CALLS = 20
_MIN_TIMED_CANARY_CALLS = 10
_WORSE = 1.5
_ERROR_MARGIN = 0.02
_LATENCY_MARGIN = 0.05


def _beyond_chance(count: int, expected: float) -> bool:
    return count >= expected + max(_MIN_ERRORS, 3 * math.sqrt(expected))


def _fails_more(before: Health, after: Health) -> bool:
    allowed = min(before.error_rate * _WORSE + _ERROR_MARGIN, (1 + before.error_rate) / 2)
    expected = before.error_rate * after.calls
    return after.error_rate > allowed and _beyond_chance(after.errors, expected)


def harm(before: Health, after: Health, goal: float | None) -> str | None:
    """Describes what got worse by more than chance would explain, or returns None."""
    if _fails_more(before, after):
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


def canary_harm(tried: Table, others: Table, before: Health, goal: float | None) -> str | None:
    """Like `harm`, for a canary against the rest of its lane, or `before` if that is idle."""
    canary, rest = health_of(tried), health_of(others)
    usual = rest if rest.calls >= _MIN_TIMED_CALLS else before
    if _fails_more(usual, canary):
        return f"failed {canary.error_rate:.0%} of its attempts, against {usual.error_rate:.0%}"
    if canary.timed_calls < _MIN_TIMED_CANARY_CALLS:
        return None
    p95 = (rest if rest.timed_calls >= _MIN_TIMED_CALLS else before).first_token_p95
    limits = [] if p95 is None else [(p95 * _WORSE + _LATENCY_MARGIN, "far above the rest's p95")]
    if goal is not None and (p95 is None or p95 <= goal):
        limits.append((goal, "its goal"))
    for limit, name in limits:
        # A count, since the p95 of a few calls is little more than the slowest of them.
        slow = count_above(tried["first-token"], limit)
        if _beyond_chance(slow, 0.05 * canary.timed_calls):
            return (
                f"had a first-token time over {limit * 1000:.0f} ms, {name}, "
                f"in {slow} of {canary.timed_calls} streams"
            )
    return None


@dataclass(eq=False)
class PolicyGuard:
    """Compares the calls under a guarded version with the baseline from before it."""

    _live: LivePolicy
    _editor: PolicyEditor
    _timeline: Timeline
    _given_up: int = 0

    async def check(self) -> None:
        live = self._live.current
        guard = live.record.guard if live.record else None
        # The last calls of the watch take a moment to reach Redis.
        if guard is None or clock.now() > guard.until + 2 or live.version == self._given_up:
            return
        after = await self._timeline.under(live.version)
        goal = live.policy.lanes.interactive.ttft_p95
        reason = harm(guard.baseline, health_of(after), goal)
        for lane in guard.canaries:
            if fault := canary_harm(*sides_of(after, lane), guard.baseline, goal):
                reason = f"the {lane} lane's canary {fault}"
        if reason:
            edit = Edit("guard", "guard", reason, if_version=live.version)
            try:
                await self._editor.roll_back(0, edit)
            except RouterError as error:
                if isinstance(error, StoreUnavailable):
                    raise
                # Another replica was first, or going back would undo a removal of access.
                self._given_up = live.version
                log.warning(
                    "policy_not_rolled_back", version=live.version, reason=reason, cause=str(error)
                )
            else:
                log.warning("policy_rolled_back", version=live.version, reason=reason)
