"""A request's place in the scheduler, and the actions that the scheduler answers with."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal, Protocol

import msgspec

from crossdock_policies import tuning
from crossdock_policies.policy.schema import Lane
from crossdock_policies.weights import Weights

if TYPE_CHECKING:
    from crossdock_policies.fleet.pools import EndpointState, Slot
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
    allowed: frozenset[str] | None = None
    """The pools that rules hold it to."""
    eval: bool = False
    stream: bool = False
    prompt_tokens: int = 0
    longest_prompt: int | None = None
    """What must fit a context, where that is not all of `prompt_tokens`."""
    max_tokens: int | None = None
    ttft_p95: float | None = None
    """A rule's goal, as is the next."""
    tpot_p95: float | None = None
    prefix: tuple[int, ...] = ()
    """Chained hashes of the prompt's blocks."""
    run: str | None = None
    """Work of one tenant with the same name repeats a long prefix."""
    shared_tokens: int = 0
    """The length of that prefix, for a line."""
    job: str | None = None
    lone_line: bool = False
    """The job is one call that runs in the background, and is booked as a call."""
    lines: int = 1
    """Several, where rows go to the engine together."""
    part: int = 0
    """An index into the job's `parts`."""
    max_wait: float | None = None
    """The caller's stated deadline, in seconds from its arrival."""
    sequences: int = 1
    """`n` times the number of prompts. Each takes a slot."""
    resumes_with: frozenset[str] = frozenset()
    """An endpoint with any of these features can resume the answer after a cut."""

    # What earlier attempts have left behind.
    too_long_for: frozenset[int | str] = frozenset()
    """The contexts that an engine found too small for it, or the pool where that is unknown."""
    avoid: frozenset[str] = frozenset()
    """The URLs of the endpoints that have failed it."""
    only_elsewhere: bool = False
    """It may not go back to those endpoints, even if there is no other."""
    first_arrived_at: float | None = None
    waited: float = 0.0
    """The seconds that it has spent in the queue."""
    has_started: bool = False
    preemptions: int = 0
    restarts: int = 0
    """The preemptions after which it was no further on."""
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
    """A last line of a job that is at risk, for which the fastest pool comes first."""
    kept: EndpointState | None = None
    """Where slots are being saved up for it."""

    # While it runs.
    slot: Slot | None = None
    via: Via = "own"
    charged: float = 0.0
    """The estimate, in tokens, that its tenant's fair share was charged."""
    charged_job: str | None = None
    charged_weight: float = 1.0
    reserved: float = 0.0
    """The estimate held against its tenant's token limits."""
    reserved_usd: float = 0.0

    def keep(self, endpoint: EndpointState | None) -> None:
        if self.kept is not None and self.kept.kept_for is self:
            self.kept.kept_for = None
        self.kept = endpoint
        if endpoint is not None:
            endpoint.kept_for = self


class Progress(msgspec.Struct, frozen=True):
    """What an attempt that was cut has left for the next one."""

    tokens: int = 0
    url: str | None = None
    bound_to: Weights | None = None
    """Set if the caller has had part of the answer, which therefore cannot restart."""
    resumes_with: frozenset[str] | None = None
    """With `bound_to`: the features that can resume this particular answer."""


class Destination(Protocol):
    @property
    def pool(self) -> str: ...
    @property
    def url(self) -> str: ...


class Start(msgspec.Struct):
    claim: Claim
    endpoint: Destination
    via: Via


class Abort(msgspec.Struct):
    """The work was preempted. Its slot is free and it is queued again; a later Start follows."""

    claim: Claim
    resumable: bool
    """Whether the attempt was to keep its tokens."""


class Refuse(msgspec.Struct):
    claim: Claim
    reason: Reason
    message: str
    retry_after: float | None = None


Action = Start | Abort | Refuse


def expected_output(max_tokens: float | None) -> float:
    if max_tokens is None or max_tokens > tuning.USUAL_OUTPUT_TOKENS:
        return tuning.USUAL_OUTPUT_TOKENS
    return max_tokens if max_tokens > 0 else 0
