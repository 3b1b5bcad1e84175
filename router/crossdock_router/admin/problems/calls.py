"""What is wrong with the calls of the last minute."""

import time
from collections import Counter, deque
from collections.abc import Iterator

from crossdock.v1.admin_pb2 import Problem
from crossdock_policies.suggest import list_names
from crossdock_router.telemetry.timeline import Health

WINDOW_SECONDS = 60
_OUR_FAULTS = {"internal", "engine_failed", "unavailable", "queue_timeout", "overloaded"}
_FAILING_SHARE = 0.02
_MIN_CALLS_FOR_P95 = 20
_MIN_GIVING_UP = 2

Outcomes = Counter[tuple[str, str]]


class FailingCalls:
    """Finds a high failure rate in this replica's own counts, so it works without Redis."""

    def __init__(self) -> None:
        self._totals: deque[tuple[float, Outcomes]] = deque([(time.monotonic(), Counter())])

    def problems(self, totals: Outcomes) -> Iterator[Problem]:
        now = time.monotonic()
        if now - self._totals[-1][0] >= 1:
            self._totals.append((now, totals))
        while self._totals[0][0] < now - WINDOW_SECONDS:
            self._totals.popleft()
        recent, causes, tenants = totals - self._totals[0][1], Counter[str](), set()
        for (tenant, outcome), count in recent.items():
            if outcome in _OUR_FAULTS:
                causes[outcome] += count
                tenants.add(tenant)
        if causes.total() > _FAILING_SHARE * recent.total():
            named = tenants - {""}
            yield Problem(
                kind="calls_failing",
                severity="critical",
                summary=f"{causes.total():,} of {recent.total():,} calls failed in the last minute",
                cause=", ".join(f"{count:,} {code}" for code, count in causes.most_common()),
                affects=f"Callers of {list_names(named)}"
                if named
                else "Interactive and batch callers",
                next_step="Run `crossdock calls --failed` for the attempts, "
                "and `crossdock policy history` for a recent edit.",
            )


def slow_calls(health: Health, goal: float | None) -> Iterator[Problem]:
    p95 = health.first_token_p95
    if goal and p95 and p95 > goal and health.timed_calls >= _MIN_CALLS_FOR_P95:
        yield Problem(
            kind="first_token_slow",
            severity="warning",
            summary="Chat misses its first-token goal",
            cause=f"The last minute's p95 is about {p95:.2g} s, against a goal of {goal:g} s",
            affects=f"At least one in twenty of {health.timed_calls:,} interactive streams",
            next_step="`crossdock calls` shows queue times. "
            "If calls wait for slots, add endpoints or a spill pool.",
        )


def callers_giving_up(health: Health) -> Iterator[Problem]:
    if health.gave_up >= _MIN_GIVING_UP and health.gave_up > _FAILING_SHARE * health.calls:
        yield Problem(
            kind="callers_give_up",
            severity="critical",
            summary=f"{health.gave_up:,} callers gave up before a first token in the last minute",
            cause="They waited for a second or more, had no output, and hung up",
            affects=f"{health.gave_up:,} of {health.calls:,} calls",
            next_step="`crossdock calls` shows whether they waited in the queue or on an engine.",
        )
