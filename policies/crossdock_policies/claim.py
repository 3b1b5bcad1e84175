"""A request's place in the scheduler, and the actions that the scheduler answers with."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import TYPE_CHECKING, Literal

import msgspec

from crossdock_policies import tuning
from crossdock_policies.policy.schema import Lane
from crossdock_policies.weights import Weights

if TYPE_CHECKING:
    from crossdock_policies.deadlines.demand import JobState
    from crossdock_policies.fleet.endpoints import EndpointState, Slot
    from crossdock_policies.fleet.runs import Run
    from crossdock_policies.scheduler.flow import Flow

Via = Literal["own", "spill", "backfill", "canary"]
Reason = Literal[
    "unknown_model",
    "unknown_pool",
    "missing_feature",
    "not_allowed",
    "unavailable",
    "overloaded",
    "timeout",
    "token_limit",
]


class Priority(IntEnum):
    """The order in which one tenant's work gets slots. A lower level goes first."""

    INTERACTIVE = 0
    ADMITTED_RUN = 1
    """The next call of an agent whose context is in an endpoint's KV cache."""
    URGENT_JOB = 2
    """A line of a job whose deadline needs it to go first."""
    EVICTED_RUN = 3
    """A call of an agent that has lost its place in the KV cache."""
    BATCH_CALL = 4
    JOB = 5


class Claim(msgspec.Struct, kw_only=True, eq=False):
    """The scheduler's record of one call or job line, from its arrival to its end.

    The driver fills in the first group of fields. After that only the scheduler writes to a claim.
    """

    lane: Lane
    model: str
    rule: str = ""
    """The rule or signal that chose the lane."""
    tenant: str = ""
    needs: frozenset[str] = frozenset()
    pool: str | None = None
    """A pin to one of the lane's pools."""
    revision: str | None = None
    """The only weights that may answer: a pool's `revision`, or an engine's weight version."""
    allowed: frozenset[str] | None = None
    """The only pools that the matching rules allow."""
    eval: bool = False
    stream: bool = False
    prompt_tokens: int = 0
    longest_prompt: int | None = None
    """For a request with several prompts, the tokens of the longest, which must fit a context."""
    max_tokens: int | None = None
    ttft_p95: float | None = None
    """This goal and `tpot_p95` come from a matching rule, and replace the lane's."""
    tpot_p95: float | None = None
    prefix: tuple[int, ...] = ()
    """Chained hashes of the prompt's blocks."""
    run: str | None = None
    """Work of one tenant with the same name repeats a long prefix."""
    shared_tokens: int = 0
    """For a job line, the length of the prefix that its run shares."""
    job: str | None = None
    lone_line: bool = False
    """The job is one call that runs in the background, and is booked as a call."""
    lines: int = 1
    """The number of job lines, which is above one if they go to the engine in one request."""
    part: int = 0
    """An index into the job's `parts`."""
    max_wait: float | None = None
    """The caller's stated deadline, in seconds from its arrival."""
    sequences: int = 1
    """`n` times the number of prompts. Each takes a slot."""
    resumes_with: frozenset[str] = frozenset()
    """An endpoint with any of these features can resume the answer after a cut."""

    # Set on arrival.
    job_state: JobState | None = None
    run_state: Run | None = None

    # What earlier attempts have left behind.
    too_long_for: frozenset[int | str] = frozenset()
    """The contexts that an engine found too small for it, or the pool where that is unknown."""
    avoid: frozenset[str] = frozenset()
    """The URLs of the endpoints that have failed it."""
    only_elsewhere: bool = False
    """The claim may not return to the endpoints in `avoid`, even if there is no other."""
    first_arrived_at: float | None = None
    waited: float = 0.0
    """The seconds that it has spent in the queue."""
    has_started: bool = False
    preemptions: int = 0
    restarts: int = 0
    """The number of preemptions after which it had to start from its first token."""
    kept_tokens: int = 0
    """The length of the partial answer that it will resume from."""
    kept_seconds: float = 0.0
    """How long it ran before the preemptions that it was resumed after."""
    last_url: str | None = None
    """Where the partial answer, or its run's context, is probably still cached."""
    bound_to: Weights | None = None
    """The model that wrote what the caller has had. No other model may finish the answer."""

    # While it waits.
    arrived_at: float = 0.0
    flow: Flow | None = None
    expires_at: float = math.inf
    own_first_token_at: float = math.inf
    """When the lane's own pools are predicted to answer; it decides whether to spill."""
    wants_speed: bool = False
    """It is one of a late job's last lines, so the fastest pool is tried first."""
    gathering_on: EndpointState | None = None
    """The endpoint that keeps freed slots for it until there are enough for all its sequences."""

    # While it runs.
    slot: Slot | None = None
    via: Via = "own"
    charged: float = 0.0
    """The estimate, in tokens, that its tenant's fair share was charged."""
    charged_weight: float = 1.0
    reserved: float = 0.0
    """The estimate held against its tenant's token limits."""
    reserved_usd: float = 0.0

    def gather_slots_on(self, endpoint: EndpointState | None) -> None:
        if self.gathering_on is not None and self.gathering_on.gathering_for is self:
            self.gathering_on.gathering_for = None
        self.gathering_on = endpoint
        if endpoint is not None:
            endpoint.gathering_for = self


def priority(claim: Claim) -> Priority:
    if claim.lane == "interactive":
        return Priority.INTERACTIVE
    if claim.job_state is not None:
        return Priority.URGENT_JOB if claim.job_state.urgent else Priority.JOB
    if (run := claim.run_state) and (run.endpoint or run.was_evicted):
        return Priority.ADMITTED_RUN if run.endpoint else Priority.EVICTED_RUN
    return Priority.BATCH_CALL


class Progress(msgspec.Struct, frozen=True):
    """What an attempt that was cut has left for the next one."""

    tokens: int = 0
    url: str | None = None
    bound_to: Weights | None = None
    """Set if the caller has had part of the answer, which therefore cannot restart."""
    resumes_with: frozenset[str] | None = None
    """With `bound_to`: the features that can resume this particular answer."""


class Start(msgspec.Struct):
    """The work has a slot, and must now be sent to the endpoint."""

    claim: Claim
    endpoint: EndpointState
    via: Via


class Abort(msgspec.Struct):
    """The work was preempted. Its slot is free and it is queued again; a later Start follows."""

    claim: Claim
    resumable: bool
    """Whether the attempt was to keep its tokens."""


class Refuse(msgspec.Struct):
    """The call will not run, and the scheduler has forgotten it."""

    claim: Claim
    reason: Reason
    message: str
    retry_after: float | None = None


Action = Start | Abort | Refuse


def expected_output(max_tokens: float | None) -> float:
    if max_tokens is None or max_tokens > tuning.USUAL_OUTPUT_TOKENS:
        return tuning.USUAL_OUTPUT_TOKENS
    return max_tokens if max_tokens > 0 else 0
