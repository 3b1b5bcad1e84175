"""Everything that the dashboard shows, as one JSON value."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from crossdock_router.accounting.ledger import HOUR
from crossdock_router.admin.messages import plain
from crossdock_router.admin.operations import Operations
from crossdock_router.errors import StoreUnavailable
from crossdock_router.fleet.replicas import Replicas
from crossdock_router.jobs.run.dispatcher import Dispatcher
from crossdock_router.jobs.service import Jobs
from crossdock_router.jobs.views import job_message
from crossdock_router.policy.editor import PolicyEditor
from crossdock_router.policy.live import LivePolicy
from crossdock_router.policy.tenants import ANY_ADMIN
from crossdock_router.store.counters import Table, merge
from crossdock_router.telemetry.timeline import Timeline, health_of, percentile

WINDOW_SECONDS = 300
_POINT_SECONDS = 6
_FRESH_SECONDS = 1.0
_JOBS = 8
_VERSIONS = 6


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
    _live: LivePolicy
    _operations: Operations
    _replicas: Replicas
    _timeline: Timeline
    _jobs: Jobs
    _dispatcher: Dispatcher
    _editor: PolicyEditor

    def __post_init__(self) -> None:
        self._shared: tuple[float, dict[str, Any]] = (0.0, {})
        self._history: list[dict[str, Any]] = []

    async def read(self) -> dict[str, Any]:
        # Many open tabs cost Redis the same as one.
        if time.monotonic() - self._shared[0] > _FRESH_SECONDS:
            self._shared = time.monotonic(), self._shared[1]
            try:
                shared = await self._read_shared()
            except StoreUnavailable as error:
                shared = {"problem": str(error)}
            self._shared = time.monotonic(), shared
        live = self._live.current
        return self._shared[1] | {
            "now": time.time(),
            "window": WINDOW_SECONDS,
            "goal": live.policy.lanes.interactive.ttft_p95,
            "version": live.version,
            "replicas": self._replicas.count,
            "pools": plain(self._operations.pools()),
            "waiting": self._operations.queue_depths(),
        }

    async def _read_shared(self) -> dict[str, Any]:
        intervals = await self._timeline.intervals(WINDOW_SECONDS)
        points: dict[int, list[Table]] = {}
        for at, table in intervals.items():
            points.setdefault(at - at % _POINT_SECONDS, []).append(table)
        whole = merge(intervals.values())
        if not self._history or self._history[0]["version"] != self._live.current.version:
            shown = ("version", "at", "author", "source", "note", "changes")
            history = await self._editor.history(_VERSIONS)
            self._history = [{name: getattr(v, name) for name in shown} for v in history]
        return {
            "flows": _flows(whole),
            "health": health_of(whole),
            "points": [_point(at, tables) for at, tables in points.items()],
            "jobs": await self._recent_jobs(),
            "report": plain(await self._operations.report(HOUR, ["pool"])),
            "history": self._history,
        }

    async def _recent_jobs(self) -> list[dict[str, Any]]:
        """Those that are running, and then the latest to have ended."""
        latest, _ = await self._jobs.page(ANY_ADMIN, "", _JOBS)
        active = self._dispatcher.jobs.newest_batches(_JOBS)
        jobs = {job.id: job for job in (*active, *latest)}
        ordered = sorted(jobs.values(), key=lambda job: (job.end is None, job.id), reverse=True)
        return [
            plain(job_message(job, self._dispatcher.forecast(job.id))) | {"batch_json": None}
            for job in ordered[:_JOBS]
        ]
