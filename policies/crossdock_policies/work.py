"""What the scheduler is given, and what it answers."""

from typing import Literal, Protocol

import msgspec

from crossdock_policies import tuning
from crossdock_policies.policy.schema import Lane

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


class Work(msgspec.Struct, kw_only=True, eq=False):
    """One call or one job line."""

    lane: Lane
    model: str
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
    too_long_for: frozenset[int | str] = frozenset()
    """The contexts that an engine found too small for it, or the pool where that is unknown."""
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
    waited: float = 0.0
    """The seconds that earlier attempts spent in the queue."""
    sequences: int = 1
    """`n` times the number of prompts. Each takes a slot."""
    avoid: frozenset[str] = frozenset()
    """URLs that already failed this work."""
    has_started: bool = False
    preemptions: int = 0
    """Counted up by the scheduler, as is the next."""
    restarts: int = 0
    """The preemptions after which it was no further on."""
    resumable: bool = False
    """Batch work whose answer is kept when it is stopped on an endpoint that has `resume`."""
    kept_tokens: int = 0
    """The partial answer that it will go on from."""
    last_url: str | None = None
    """Where that answer, or its run's context, is probably still cached."""


class Destination(Protocol):
    @property
    def pool(self) -> str: ...
    @property
    def url(self) -> str: ...


class Start(msgspec.Struct):
    work: Work
    endpoint: Destination
    via: Via


class Abort(msgspec.Struct):
    """The work was preempted. Its slot is free and it is queued again; a later Start follows."""

    work: Work


class Refuse(msgspec.Struct):
    work: Work
    reason: Reason
    message: str
    retry_after: float | None = None


Action = Start | Abort | Refuse


def expected_output(max_tokens: float | None) -> float:
    if max_tokens is None or max_tokens > tuning.USUAL_OUTPUT_TOKENS:
        return tuning.USUAL_OUTPUT_TOKENS
    return max_tokens if max_tokens > 0 else 0
