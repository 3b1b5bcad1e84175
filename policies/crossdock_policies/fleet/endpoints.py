"""One endpoint as the scheduler sees it: the work that holds its slots, and the load of that."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec

from crossdock_policies import tuning
from crossdock_policies.claim import Claim, expected_output
from crossdock_policies.fleet.speed import Speed, effort
from crossdock_policies.weights import Weights

if TYPE_CHECKING:
    from crossdock_policies.fleet.pools import Group


ModelInLane = tuple[str, str]
Drain = Literal["operator", "scale_down", "terminating"]
"""Why an endpoint gets no new work."""


class Outage(NamedTuple):
    """Why an endpoint is ejected for one model, in one lane or in both."""

    cause: str
    until: float
    """When the endpoint is next probed."""


def first_to_end(outages: Iterable[Outage]) -> Outage | None:
    return min(outages, key=lambda outage: outage.until, default=None)


class Slot(msgspec.Struct, eq=False):
    """One attempt's hold on an endpoint."""

    claim: Claim
    endpoint: EndpointState
    speed: Speed
    """The measurements of its model on its pool."""
    size: int
    """The endpoint's slots that it takes: one for each sequence."""
    started_at: float
    running_at_start: int
    prefill_tokens: int
    """Its prompt, and the prompts that the endpoint had yet to prefill when it started."""
    beside_batch: bool
    resumable: bool
    """Whether the attempt keeps its tokens, so that a cut loses none."""
    protected: bool
    """Batch work that would be harmed by preemption, and is left to run."""
    line_tokens: int = 0
    """The KV cache that batch work outside an agent's run is expected to fill."""
    uncached_tokens: float = 0.0
    """For a call of an agent's run, the part of its prompt that is expected to need prefill."""
    first_token_at: float | None = None

    @property
    def can_be_cut(self) -> bool:
        """A protected stream may still restart until its caller has had a token."""
        claim = self.claim
        return claim.lane == "batch" and (
            not self.protected or (claim.stream and not claim.eval and self.first_token_at is None)
        )

    @property
    def pace(self) -> float:
        """Seconds for each unit of `effort`."""
        return self.speed.line_pace.value or tuning.ASSUMED_TOKEN_SECONDS

    def estimated_kv_tokens(self, now: float) -> int:
        return self.claim.prompt_tokens + self.claim.kept_tokens + self.estimated_output(now)

    def estimated_output(self, now: float) -> int:
        """The tokens that it has generated, judging by the time that it has run."""
        claim = self.claim
        each = max(0.0, (now - self.started_at) / self.pace - effort(claim.prompt_tokens, 0))
        limit = math.inf if claim.max_tokens is None else claim.max_tokens
        return int(min(each, limit)) * claim.sequences


class Load(msgspec.Struct):
    """Sums over slots. Only `count` changes them, and a property test adds them up anew."""

    interactive: int = 0
    batch: int = 0
    protected: int = 0
    """The part of `batch` that is left to run."""
    call_tokens: int = 0
    """The prompts of interactive work."""
    line_tokens: int = 0
    prefill_tokens: int = 0
    """The prompts of streams that have had no first token yet."""

    def count(self, slot: Slot, sign: int, total: Load) -> None:
        """Adds or takes away a slot, here and in the `total` of the endpoint's pool."""
        claim, size = slot.claim, sign * slot.size
        prompt_tokens = sign * claim.prompt_tokens
        if claim.lane == "interactive":
            self.interactive += size
            total.interactive += size
            self.call_tokens += prompt_tokens
            total.call_tokens += prompt_tokens
        else:
            self.batch += size
            total.batch += size
            if slot.protected:
                self.protected += size
                total.protected += size
            if line_tokens := sign * slot.line_tokens:
                self.line_tokens += line_tokens
                total.line_tokens += line_tokens
        if claim.stream and slot.first_token_at is None:
            self.prefill_tokens += prompt_tokens
            total.prefill_tokens += prompt_tokens


class EndpointState:
    """An endpoint's health, and this replica's work on it."""

    def __init__(self, group: Group, url: str) -> None:
        self.group = group
        self.pool = group.pool.name
        self.url = url
        self.up = False
        """It is healthy and not draining."""
        self.suspect = self.stalled = False
        self.draining: Drain | None = None
        self.outages: Mapping[ModelInLane, Outage] = {}
        self.weights: Mapping[str, Weights] = {}
        self.cache_tokens: int | None = None
        self.awaits_handover = False
        """This replica has no slot here only because another has yet to give one up."""
        self.gathering_for: Claim | None = None
        """A request of several sequences, for which freed slots are kept."""
        self.slots: dict[Slot, None] = {}
        """The work that runs here, oldest first."""
        self.load = Load()
        self.limit = self.peak_interactive = 0
        self.prefill_moved_at = -math.inf
        """When it last gave a first token, or KV cache was freed for calls that wait inside it."""
        self._uncounted_kv_tokens: float | None = None

    @property
    def running(self) -> int:
        return self.load.interactive + self.load.batch

    @property
    def features(self) -> frozenset[str]:
        return self.group.features

    @property
    def replica_share(self) -> float:
        return self.limit / self.group.pool.settings.max_concurrency

    @property
    def kv_tokens(self) -> float | None:
        """The engine's gauge of its KV cache, with what has started and ended since the reading."""
        if self._uncounted_kv_tokens is None:
            return None
        return self._uncounted_kv_tokens + self.load.call_tokens + self.load.line_tokens

    def note_kv_usage(self, share: float | None) -> None:
        self._uncounted_kv_tokens = None
        if share is not None and self.cache_tokens is not None:
            counted = self.load.call_tokens + self.load.line_tokens
            self._uncounted_kv_tokens = share * self.cache_tokens - counted

    def can_take_over(self, slot: Slot) -> bool:
        """Whether the work in `slot`, on another endpoint, could resume here."""
        claim, ours = slot.claim, self.weights.get(slot.claim.model)
        theirs = slot.endpoint.weights.get(claim.model)
        same_model = ours == theirs or (ours is not None and ours.same_model(theirs))
        return self.up and same_model and not claim.eval and self.group.can_resume(claim)

    def slots_for(self, claim: Claim) -> int:
        return 1 if claim.sequences == 1 else max(1, min(claim.sequences, self.limit))

    def line_tokens_for(self, claim: Claim) -> int:
        """The KV cache that batch work will need here, apart from a prefix that it shares."""
        # Reasoning lines write many times the usual answer.
        seen = self.group.pool.speed(claim.model).line_output.value if claim.job else None
        seen = min(seen or 0.0, claim.max_tokens or math.inf)
        output = max(claim.kept_tokens, seen, expected_output(claim.max_tokens)) * claim.sequences
        return claim.prompt_tokens - claim.shared_tokens + int(output)

    def occupy(self, claim: Claim, now: float, protected: bool, resumable: bool) -> Slot:
        load, group = self.load, self.group
        slot = Slot(
            claim,
            self,
            group.pool.speed(claim.model),
            self.slots_for(claim),
            now,
            load.interactive + load.batch + 1,
            load.prefill_tokens + claim.prompt_tokens,
            load.batch > 0,
            resumable,
            protected,
        )
        if claim.lane == "batch" and (claim.job or not claim.run) and self.cache_tokens:
            slot.line_tokens = self.line_tokens_for(claim)
        if claim.prefix and group.up > 1:
            group.prefixes.record(claim.prefix, self)
        self.slots[slot] = None
        self._count(slot, 1)
        if load.interactive > self.peak_interactive:
            self.peak_interactive = load.interactive
        return slot

    def vacate(self, slot: Slot) -> None:
        del self.slots[slot]
        self._count(slot, -1)

    def note_first_token(self, slot: Slot, now: float) -> None:
        slot.first_token_at = self.prefill_moved_at = now
        if slot.claim.stream:
            for load in (self.load, self.group.pool.load):
                load.prefill_tokens -= slot.claim.prompt_tokens

    def protect(self, slot: Slot) -> None:
        self._count(slot, -1)
        slot.protected = True
        self._count(slot, 1)

    def _count(self, slot: Slot, sign: int) -> None:
        load, pool, change = self.load, self.group.pool, sign * slot.size
        if self.up:
            before = load.interactive + load.batch
            self.group.with_free_slots.move(self, before, before + change, self.limit)
        load.count(slot, sign, pool.load)
        if slot.claim.lane == "interactive":
            pool.count_call(slot.claim.tenant, change)
