"""One request on its way through the router, and what happened to it."""

import time
from collections.abc import Mapping

import msgspec

from crossdock_policies.classify import Decision
from crossdock_policies.facts import Facts
from crossdock_policies.work import Work
from crossdock_router.calls.hints import Hints
from crossdock_router.fleet.endpoint import Attempt


class EngineRequest(msgspec.Struct, gc=False):
    """What goes to an engine, for a call or for a job's line."""

    id: str
    route: str
    body: bytes
    labels: Mapping[str, str]
    per_prompt: int = 1
    wants_usage: bool = False
    # Edits that every engine gets, made in one pass with those for the chosen one.
    edits: dict[str, object] = {}
    # Fields that the answer can do without, if an engine does not take them.
    additions: dict[str, object] = {}
    trace_headers: str = ""
    attempts: list[Attempt] = []


class Call(msgspec.Struct, gc=False):
    """An edge fills in the first five fields, and the gateway the rest."""

    id: str
    route: str
    body: bytes
    headers: dict[str, str]
    hints: Hints
    at: float = msgspec.field(default_factory=time.time)
    policy_version: int = 0
    facts: Facts | None = None
    decision: Decision | None = None
    work: Work | None = None
    attempts: list[Attempt] = []
    outcome: str = "cancelled"

    @property
    def queue_seconds(self) -> float:
        return sum([attempt.queue_seconds for attempt in self.attempts])
