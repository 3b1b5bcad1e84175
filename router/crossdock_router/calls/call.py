"""One request on its way through the router, and what happened to it."""

import time
from collections.abc import Hashable, Mapping

import msgspec

from crossdock_policies.classify import Decision
from crossdock_policies.facts import Facts
from crossdock_policies.work import Work
from crossdock_router.calls.bodies import Body
from crossdock_router.calls.hints import Hints
from crossdock_router.calls.resuming.terms import can_be_assembled, terms_of_resuming
from crossdock_router.calls.resuming.transcript import Transcript
from crossdock_router.fleet.endpoint import Attempt


class EngineRequest(msgspec.Struct, gc=False):
    """What goes to an engine, for a call or for a job's line."""

    id: str
    route: str
    body: bytes
    labels: Mapping[str, str]
    named_model: str | None
    """What the body calls the model, and so what the answer must."""
    per_prompt: int = 1
    wants_usage: bool = False
    # Edits that every engine gets, made in one pass with those for the chosen one.
    edits: dict[str, object] = {}
    # Fields that the answer can do without, if an engine does not take them.
    additions: dict[str, object] = {}
    trace_headers: str = ""
    attempts: list[Attempt] = []
    transcript: Transcript | None = None
    unbooked: list[Attempt] = []
    answers_as_response: bool = False
    cache_salt: str = ""

    def keep_answer(self, work: Work, body: Body, resume: bool) -> None:
        """Keeps the answer of work that streams, and makes batch work stream, if it can."""
        terms = terms_of_resuming(body, self.route, work.sequences) if resume else None
        assembled = not work.stream and can_be_assembled(body, self.route)
        if assembled:
            usage = {} if self.route == "responses" else {"stream_options": {"include_usage": True}}
            self.additions = {"stream": True, **usage}
        if terms or assembled:
            self.transcript = Transcript(self.route, terms, assembled, work.prompt_tokens)
        # Once a caller has had part of a tool call, its slot cannot be taken back.
        work.resumable = work.lane == "batch" and bool(
            terms and not (work.stream and terms.has_tools)
        )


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
    asked: Hashable = None
    """What the caller chose that a policy may or may not be able to serve."""
    attempts: list[Attempt] = []
    outcome: str = "cancelled"
    path: str = ""  # what the caller asked for, if its edge has translated the call

    @property
    def queue_seconds(self) -> float:
        return sum([attempt.queue_seconds for attempt in self.attempts])
