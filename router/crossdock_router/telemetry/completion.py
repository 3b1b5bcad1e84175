"""The one row that a request leaves when it ends. Every count and report is folded from these."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from crossdock_backends.usage import Tokens
from crossdock_policies.policy.schema import Pool

_NOT_FAILURES = frozenset({"ok", "preempted", "cancelled", "resent"})
_UNITS = ((1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1))
_GAVE_UP_SECONDS = 1.0
"""A caller who hangs up sooner than this has changed its mind, and was not kept waiting."""


class Price(NamedTuple):
    """A pool's price, in dollars."""

    slot_second: float
    prompt_token: float
    output_token: float
    cached_token: float = 0.0
    """What a prompt token costs more if it is cached, which is not above zero as a rule."""
    is_paid_for: bool = False
    """The pool is reserved, so this is a share of a bill to which the work adds nothing."""

    @classmethod
    def of_pool(cls, pool: Pool) -> "Price | None":
        rates = [pool.price(*unit) for unit in _UNITS]
        return None if rates[0] is None else cls._make([*rates, not pool.metered])

    def of(self, seconds: float, prompt: float, output: float, cached: float) -> float:
        return seconds * self[0] + prompt * self[1] + output * self[2] + cached * self[3]


class Attempt(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """One try on one endpoint. It is stored by position, so new fields go last."""

    pool: str
    endpoint: str
    via: str
    outcome: str
    """ok, preempted, cancelled, resent (without the router's changes), or an error's kind."""
    seconds: float
    device: str = ""
    engine: str = ""
    price: Price | None = None
    started: float = 0.0
    queue_seconds: float = 0.0
    output_at: float | None = None
    """When a streamed answer gave its first token."""
    tokens: Tokens | None = None
    """The whole answer so far, with what earlier attempts wrote."""
    kept: int = 0
    """The number of output tokens that this attempt resumed from."""
    discarded: bool = False
    """The attempt's tokens are not part of the answer that the caller got."""
    message: str = ""
    """Why a call's attempt failed, with no prompt text and no secret."""
    revision: str = ""
    """The pool's `revision`, or the weight versions that wrote the answer, joined by commas."""

    def summary(self) -> dict[str, object]:
        """The fields that operators are shown."""
        shown = ("pool", "endpoint", "via", "outcome", "seconds", "message")
        return {name: getattr(self, name) for name in shown}

    @property
    def failed(self) -> bool:
        return self.outcome not in _NOT_FAILURES

    @property
    def written(self) -> int:
        return max(0, self.tokens.completion - self.kept) if self.tokens else 0

    @property
    def usd(self) -> float | None:
        if self.price is None:
            return None
        prompt = self.tokens.prompt + self.kept if self.tokens else 0
        cached = min(self.tokens.cached, prompt) if self.tokens and not self.kept else 0
        return self.price.of(self.seconds, prompt, self.written, cached)


def usd_of(attempts: Iterable[Attempt]) -> float | None:
    total = 0.0
    for attempt in attempts:
        if (usd := attempt.usd) is None:
            return None
        total += usd
    return total


def added_usd_of(attempts: Iterable[Attempt]) -> float:
    """Returns what the attempts add to the bill, which is nothing on pools that are paid for."""
    return sum([each.usd or 0.0 for each in attempts if each.price and not each.price.is_paid_for])


class Completion(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A call or job line that has ended, with no prompt text and no secret.

    Recent calls are stored by position, so new fields go last.
    """

    request_id: str
    at: float
    tenant: str
    model: str
    path: str
    labels: Mapping[str, str]
    headers: dict[str, str]
    stream: bool
    service_tier: str
    estimated_prompt_tokens: int
    max_tokens: int | None
    deadline_seconds: float | None
    lane_hint: str | None
    eval_hint: bool
    scoring: bool
    pool_pin: str | None
    needs: frozenset[str]
    prefix: tuple[int, ...]
    lane: str
    rule: str
    eval: bool
    policy_version: int
    outcome: str
    queue_seconds: float
    first_token_seconds: float | None
    seconds: float
    prompt_tokens: int
    completion_tokens: int
    attempts: list[Attempt]
    run: str = ""
    cached_tokens: int = 0
    usd: float | None = None
    resumes: int = 0
    reasoning_tokens: int = 0
    named_model: str | None = None
    job: str | None = None
    """For a line: its job's id, or an empty one if the job is a single background response."""
    lines: int = 1
    """How many of a job's lines were sent as this one request."""

    @property
    def failed(self) -> bool:
        return self.outcome != "ok" and self.outcome != "cancelled"

    @property
    def is_unanswered(self) -> bool:
        """Whether the caller hung up before any output."""
        return self.outcome == "cancelled" and all(a.output_at is None for a in self.attempts)

    @property
    def gave_up(self) -> bool:
        """Whether an interactive caller was kept waiting, and hung up before any output."""
        is_waited_for = self.lane == "interactive" and self.job is None
        return is_waited_for and self.seconds >= _GAVE_UP_SECONDS and self.is_unanswered

    @property
    def tokens(self) -> Tokens:
        return Tokens(
            self.prompt_tokens, self.completion_tokens, self.cached_tokens, self.reasoning_tokens
        )
