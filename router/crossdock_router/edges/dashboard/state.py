"""What the dashboard shows before its reader chooses anything, as one JSON value."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from crossdock_router.accounting.usage import TenantUsage
from crossdock_router.admin.messages import plain
from crossdock_router.admin.operations import Operations
from crossdock_router.admin.problems.watch import Problems
from crossdock_router.edges.dashboard.lookups import Lookups
from crossdock_router.edges.dashboard.recent import Json, Recent
from crossdock_router.fleet.replicas import Replicas
from crossdock_router.policy.live import LivePolicy
from crossdock_router.store import clock
from crossdock_router.store.keys import HOUR
from crossdock_router.store.totals import Table, merge
from crossdock_router.telemetry.timeline import (
    INTERVAL_SECONDS,
    Timeline,
    ended_of,
    health_of,
    percentile,
)
from crossdock_router.telemetry.traffic import Traffic

WINDOW_SECONDS = 300
_POINT_SECONDS = 6
_FRESH_SECONDS = 1.5


def _flows(table: Table) -> list[dict[str, Any]]:
    flows = []
    for field, values in sorted(table.items()):
        if field.startswith(("work ", "preempted ")):
            names = dict(zip(("kind", "lane", "via", "pool"), field.split(" ", 3), strict=True))
            flows.append(names | {"requests": values[0], "tokens": values[1]})
    return flows


def _point(at: int, tables: Sequence[Table]) -> dict[str, Any]:
    table = merge(tables)
    samples, *depths = table.get("queues", (0, 0, 0, 0))
    timed = table.get("first-token", ())
    return {
        "at": at,
        "p50": percentile(timed, 0.5),
        "p95": percentile(timed, 0.95),
        **{
            name: depth / samples if samples else None
            for name, depth in zip(("interactive", "batch", "lines"), depths, strict=True)
        },
    }


@dataclass(eq=False)
class DashboardState:
    """Builds the JSON that the dashboard polls."""

    _live: LivePolicy
    _operations: Operations
    _replicas: Replicas
    _timeline: Timeline
    _traffic: Traffic
    _problems: Problems
    _usage: TenantUsage
    _lookups: Lookups

    def __post_init__(self) -> None:
        self._recent = Recent(_FRESH_SECONDS)
        self._pools: tuple[float, list[Any]] = (0.0, [])

    @property
    def version(self) -> int:
        return self._live.current.version

    async def read(self) -> Json:
        shared = await self._recent.get(None, self._read_shared)
        interactive, batch, lines = self._operations.queue_depths()
        if time.monotonic() - self._pools[0] > _FRESH_SECONDS:
            self._pools = time.monotonic(), plain(self._operations.pools())
        known = "problem" not in shared
        own = self._replicas.states()[0].waiting
        return shared | {
            "now": clock.now(),
            "window": WINDOW_SECONDS,
            "goal": self._live.current.policy.lanes.interactive.ttft_p95,
            "version": self.version,
            "replicas": self._replicas.count if known else None,
            "problems": plain(self._problems.current),
            "pools": self._pools[1],
            # Other replicas' queues and the jobs are known only through Redis.
            "waiting": {"interactive": interactive, "batch": batch} if known else None,
            "waiting_here": own,
            "lines_left": None if shared.get("jobs") is None else lines,
            "budgets": [budget._asdict() for budget in self._usage.budgets()] if known else None,
        }

    async def _read_shared(self) -> Json:
        intervals = await self._timeline.intervals(WINDOW_SECONDS)
        points: dict[int, list[Table]] = {}
        for at, table in intervals.items():
            points.setdefault(at - at % _POINT_SECONDS, []).append(table)
        whole, lookups = merge(intervals.values()), self._lookups
        since = next((at for at, table in intervals.items() if table), clock.now())
        began = await self._traffic.began()
        return {
            "flows": _flows(whole),
            "health": health_of(whole),
            "ended": ended_of(whole),
            "since": since,
            # Counts that are older than Redis's record were written again from replicas' memory.
            "lost_at": began if began > since + 2 * INTERVAL_SECONDS else None,
            "points": [_point(at, tables) for at, tables in points.items()],
            "jobs": (await lookups.jobs(1, False)).get("jobs"),
            "report": (await lookups.spend(HOUR, "pool")).get("report"),
            "history": (await lookups.history(1, self.version)).get("history"),
        }
