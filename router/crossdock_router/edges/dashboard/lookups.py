"""What the dashboard's reader chooses: a page of jobs, a period's spend, a call, old versions."""

from dataclasses import dataclass
from typing import Any

import msgspec

from crossdock_router.admin.call_search import CallSearch
from crossdock_router.admin.messages import plain
from crossdock_router.admin.operations import Operations
from crossdock_router.admin.runs import by_run, summary_of
from crossdock_router.edges.dashboard.job_list import JobList
from crossdock_router.edges.dashboard.recent import Json, Recent
from crossdock_router.policy.editor import PolicyEditor
from crossdock_router.telemetry.completion import Completion
from crossdock_router.telemetry.traffic import Traffic

_ROWS = 6
_CALLS_FOR_RUNS = 2000
_CALL_FIELDS = ("request_id", "at", "tenant", "model", "lane", "rule", "outcome", "run")
_CALL_MEASURES = ("queue_seconds", "first_token_seconds", "seconds", "resumes")
_VERSION_FIELDS = ("version", "at", "author", "source", "note", "changes")


def _call(record: Completion) -> dict[str, Any]:
    attempts = [attempt.summary() for attempt in record.attempts]
    fields = {name: getattr(record, name) for name in _CALL_FIELDS + _CALL_MEASURES}
    return fields | {"attempts": attempts, "gave_up": record.gave_up}


@dataclass(eq=False)
class Lookups:
    """Answers the dashboard's queries, and caches each answer briefly."""

    _operations: Operations
    _job_list: JobList
    _editor: PolicyEditor
    _traffic: Traffic
    _search: CallSearch

    def __post_init__(self) -> None:
        self._quick, self._slow = Recent(1.5), Recent(5)

    async def jobs(self, page: int, ended_only: bool) -> Json:
        return await self._quick.get(
            (page, ended_only), lambda: self._job_list.page(page, ended_only)
        )

    async def spend(self, since: float, by: str) -> Json:
        async def read() -> Json:
            return {"report": plain(await self._operations.report(since, [by]))}

        return await self._slow.get((since // 60, by), read)

    async def calls(self, prefix: str, name: str) -> Json:
        """Returns the calls whose id starts with `prefix`, or with none the newest of a list."""

        async def read() -> Json:
            found = await (self._find(prefix) if prefix else self._traffic.newest(_ROWS, name))
            calls, began = list(map(_call, found)), await self._traffic.began()
            return {"id": prefix, "list": name, "calls": calls, "began": began}

        return await (self._slow if prefix else self._quick).get(("calls", prefix, name), read)

    async def _find(self, prefix: str) -> list[Completion]:
        found: list[Completion] = []
        async for calls in self._search.find(prefix):
            if len(found := found + calls) >= _ROWS:
                break
        return found[:_ROWS]

    async def runs(self) -> Json:
        async def read() -> Json:
            records = await self._traffic.newest(_CALLS_FOR_RUNS)
            calls = (msgspec.structs.asdict(record) for record in records if record.run)
            return {"runs": [summary_of(steps) for steps in by_run(calls)[:_ROWS]]}

        return await self._slow.get(None, read)

    async def history(self, page: int, live: int) -> Json:
        async def read() -> Json:
            versions = await self._editor.history(page * _ROWS + 1)
            shown = versions[(page - 1) * _ROWS :][:_ROWS]
            rows = [{name: getattr(v, name) for name in _VERSION_FIELDS} for v in shown]
            return {"history": rows, "more": len(versions) > page * _ROWS}

        return await self._slow.get(("history", page, live), read)
