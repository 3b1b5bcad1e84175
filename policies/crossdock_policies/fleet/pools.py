"""Pools, their endpoints, and who holds each slot."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from crossdock_policies import tuning
from crossdock_policies.claim import Claim
from crossdock_policies.fleet.affinity import PrefixIndex
from crossdock_policies.fleet.load import LoadIndex
from crossdock_policies.fleet.speed import Speed, effort
from crossdock_policies.fleet.throttle import Throttle
from crossdock_policies.policy.schema import Pool
from crossdock_policies.weights import Weights


class Outage(NamedTuple):
    cause: str
    until: float
    """When the endpoint is next tested."""


def first_to_end(outages: Iterable[Outage]) -> Outage | None:
    return min(outages, key=lambda outage: outage.until, default=None)


class Slot(msgspec.Struct, eq=False):
    claim: Claim
    endpoint: EndpointState
    started_at: float
    running_at_start: int
    tokens_to_read: int
    """Its prompt, and the prompts that the endpoint had yet to read when it started."""
    beside_batch: bool
    resumable: bool
    """Whether the attempt is to keep its tokens, so that a cut loses none."""
    first_token_at: float | None = None
    more: tuple[Slot, ...] = ()
    """For the work's other sequences."""

    @property
    def pace(self) -> float:
        """Seconds for each unit of `effort`."""
        measured = self.endpoint.group.pool.speed(self.claim.model).line_pace.value
        return measured or tuning.ASSUMED_TOKEN_SECONDS

    def probably_cached(self, now: float) -> int:
        """The tokens that it holds in the engine's cache."""
        return self.claim.prompt_tokens + self.claim.kept_tokens + self.probably_written(now)

    def probably_written(self, now: float) -> int:
        """By the time that the work has run."""
        claim = self.claim
        each = max(0.0, (now - self.started_at) / self.pace - effort(claim.prompt_tokens, 0))
        return (
            int(each if claim.max_tokens is None else min(each, claim.max_tokens)) * claim.sequences
        )


class EndpointState:
    def __init__(self, group: Group, url: str) -> None:
        self.group = group
        self.pool = group.pool.name
        self.url = url
        self.up = False
        """Healthy and not draining."""
        self.suspect = self.draining = False
        self.outages: Mapping[str, Outage] = {}
        self.weights: Mapping[str, Weights] = {}
        self.cache_tokens: int | None = None
        self.awaits_handover = False
        """This replica has no slot here only because another has yet to give one up."""
        self.kept_for: Claim | None = None
        """Work of several sequences, for which slots are being saved up."""
        self.limit = self.running = self.peak_interactive = 0
        self.call_tokens = 0
        """The prompts of interactive work."""
        self.unread_tokens = 0
        """The prompts of streams that have had no first token yet."""
        self.had_room_at = -math.inf
        """When it last gave a first token, or batch work left its cache to stuck calls."""
        self.interactive: set[Slot] = set()
        self.preemptible: dict[Slot, None] = {}
        """Oldest first."""

    @property
    def features(self) -> frozenset[str]:
        return self.group.features

    @property
    def replica_share(self) -> float:
        return self.limit / self.group.pool.settings.max_concurrency

    def can_take_over(self, slot: Slot) -> bool:
        """Whether the work in `slot`, on another endpoint, could resume here."""
        claim, ours = slot.claim, self.weights.get(slot.claim.model)
        theirs = slot.endpoint.weights.get(claim.model)
        same_model = ours == theirs or (ours is not None and ours.same_model(theirs))
        return self.up and same_model and not claim.eval and self.group.can_resume(claim)

    def slots_for(self, claim: Claim) -> int:
        return max(1, min(claim.sequences, self.limit))

    def occupy(self, claim: Claim, now: float, protected: bool, resumable: bool) -> Slot:
        """`protected` batch work is not preemptible where it otherwise would be."""
        to_read = self.unread_tokens + claim.prompt_tokens
        beside_batch = self.running > len(self.interactive)
        slot = Slot(claim, self, now, self.running + 1, to_read, beside_batch, resumable)
        if claim.stream:
            self.unread_tokens = to_read
        if claim.prefix and self.group.up > 1:
            self.group.prefixes.record(claim.prefix, self)
        self._take(slot, protected)
        if claim.sequences > 1:
            slot.more = tuple(
                msgspec.structs.replace(slot) for _ in range(self.slots_for(claim) - 1)
            )
            for other in slot.more:
                self._take(other, protected)
        if claim.lane == "batch":
            self.hold_if_needed(slot)
        return slot

    def note_first_token(self, slot: Slot, now: float) -> None:
        slot.first_token_at = self.had_room_at = now
        if slot.claim.stream:
            self.unread_tokens -= slot.claim.prompt_tokens
        if slot.claim.lane == "batch":
            self.hold_if_needed(slot)

    def hold_if_needed(self, slot: Slot) -> None:
        """An eval, or a stream whose caller has had bytes, must be resumed or else left to run."""
        claim, pool = slot.claim, self.group.pool
        if (claim.eval or claim.stream) and not self.group.can_resume(claim):
            for each in (slot, *slot.more):
                pool.unpreemptible.add(each)
                if each in self.preemptible and (claim.eval or slot.first_token_at is not None):
                    del self.preemptible[each], pool.preemptible[each]

    def vacate(self, slot: Slot) -> None:
        if slot.claim.stream and slot.first_token_at is None:
            self.unread_tokens -= slot.claim.prompt_tokens
        self._give_back(slot)
        for other in slot.more:
            self._give_back(other)

    def _take(self, slot: Slot, protected: bool) -> None:
        claim, pool = slot.claim, self.group.pool
        if claim.lane == "interactive":
            pool.interactive.add(slot)
            self.interactive.add(slot)
            self.call_tokens += claim.prompt_tokens
            pool.calls_of[claim.tenant] += 1
            pool.recent_callers[claim.tenant] = tuning.RECENT_CALLER_SECONDS
            if len(self.interactive) > self.peak_interactive:
                self.peak_interactive = len(self.interactive)
        else:
            pool.batch.add(slot)
            if protected:
                pool.unpreemptible.add(slot)
            elif pool.serves_chat or not pool.serves_batch:
                pool.preemptible[slot] = self.preemptible[slot] = None
        self._set_running(self.running + 1)

    def _give_back(self, slot: Slot) -> None:
        pool = self.group.pool
        if slot.claim.lane == "interactive":
            pool.interactive.remove(slot)
            self.interactive.remove(slot)
            self.call_tokens -= slot.claim.prompt_tokens
            pool.calls_of[slot.claim.tenant] -= 1
        else:
            pool.batch.remove(slot)
            pool.unpreemptible.discard(slot)
            if slot in self.preemptible:
                del self.preemptible[slot], pool.preemptible[slot]
        self._set_running(self.running - 1)

    def _set_running(self, running: int) -> None:
        if self.up:
            self.group.with_room.move(self, self.running, running, self.limit)
        self.running = running


class Group:
    """A pool's endpoints that serve the same models with the same features and contexts."""

    def __init__(
        self,
        pool: PoolState,
        models: frozenset[str] | None,
        features: frozenset[str],
        out_for: frozenset[str],
        contexts: frozenset[tuple[str, int]],
    ) -> None:
        self.kind = models, features, out_for, contexts
        self._contexts = dict(contexts)
        self.pool = pool
        self.models = models
        self.features = features
        self.out_for = out_for
        """Models that these endpoints should serve, but fail to."""
        self.members: dict[str, EndpointState] = {}
        self.up = self.slots = 0
        self.with_room: LoadIndex[EndpointState] = LoadIndex()
        self.prefixes: PrefixIndex[EndpointState] = PrefixIndex()

    def context(self, model: str) -> int | None:
        return self.pool.settings.context or self._contexts.get(model)

    def can_resume(self, claim: Claim) -> bool:
        return not claim.resumes_with.isdisjoint(self.features)

    def add(self, endpoint: EndpointState, up: bool, limit: int) -> None:
        endpoint.group, endpoint.up, endpoint.limit = self, up, limit
        self.members[endpoint.url] = endpoint
        if up:
            self.up += 1
            self.slots += limit
            self.with_room.add(endpoint, endpoint.running, limit)

    def remove(self, endpoint: EndpointState) -> None:
        del self.members[endpoint.url]
        if endpoint.up:
            self.up -= 1
            self.slots -= endpoint.limit
            self.with_room.remove(endpoint, endpoint.running, endpoint.limit)
        endpoint.up = False


class PoolState:
    def __init__(self, name: str, settings: Pool) -> None:
        self.name = name
        self.settings = settings
        self.serves_chat = self.serves_batch = False
        """Whether it is one of that lane's own pools, or for chat its canary."""
        self.groups: dict[tuple[object, ...], Group] = {}
        self.interactive: set[Slot] = set()
        self.calls_of: defaultdict[str, int] = defaultdict(int)
        self.recent_callers: dict[str, int] = {}
        """Each tenant that has called lately, with the seconds for which that still counts."""
        self.batch: set[Slot] = set()
        self.preemptible: dict[Slot, None] = {}
        """Oldest first."""
        self.unpreemptible: set[Slot] = set()
        """Protected lines, and evals and streams that cannot be resumed."""
        self.throttle = Throttle()
        self.deadline_at_risk = False
        self.spare = 1.0
        """The part of its slots that batch work could use lately."""
        self.speeds: dict[str, Speed] = {}

    @property
    def metered(self) -> bool:
        return self.settings.metered

    @property
    def up(self) -> int:
        return sum([group.up for group in self.groups.values()])

    @property
    def slots(self) -> int:
        return sum([group.slots for group in self.groups.values()])

    @property
    def models(self) -> frozenset[str] | None:
        """None while neither the policy nor an endpoint has said."""
        known = [group.models for group in self.groups.values() if group.models is not None]
        if self.settings.models is None and not known:
            return None
        return frozenset(self.settings.models or ()).union(*known)

    def outage(self, model: str) -> Outage | None:
        """Of the endpoints that are out for the model, the one that may come back first."""
        groups = (group for group in self.groups.values() if model in group.out_for)
        outages = (e.outages[model] for group in groups for e in group.members.values())
        return first_to_end(outages)

    def speed(self, model: str) -> Speed:
        speed = self.speeds.get(model)
        if speed is None:
            if len(self.speeds) >= tuning.MOST_MODELS_MEASURED:
                self.speeds.clear()
            speed = self.speeds[model] = Speed()
        return speed

    def batch_allowance(self, unpreemptible: bool = False) -> int:
        """The most batch work that may run here now, or the most of that kind."""
        slots, calls = self.slots, len(self.interactive)
        if not self.serves_chat:
            return math.ceil(max(self.throttle.fraction, tuning.LEAST_BESIDE_SPILL) * slots)
        room = slots - calls - int(math.sqrt(calls) * tuning.HEADROOM_DEVIATIONS)
        allowed = max(0, min(room, int(self.throttle.fraction * slots + 0.5)))
        if allowed < slots and (self.serves_batch or not calls):
            allowed = max(allowed, min(self.up, slots))
        if not unpreemptible:
            return allowed
        if self.serves_batch:
            return min(allowed, max(1, int(slots * tuning.UNPREEMPTIBLE_IN_SHARED_POOL)))
        return min(allowed, max(1, int(slots * tuning.UNPREEMPTIBLE_IN_BACKFILL_POOL)))

    def admits_batch(self, unpreemptible: bool) -> bool:
        if not self.serves_chat:
            return self.throttle.fraction == 1 or len(self.batch) < self.batch_allowance()
        return len(self.batch) < self.batch_allowance() and (
            not unpreemptible or len(self.unpreemptible) < self.batch_allowance(unpreemptible)
        )

    def note_second(self) -> None:
        self.recent_callers = {
            name: left if self.calls_of[name] else left - 1
            for name, left in self.recent_callers.items()
            if left
        }
        if slots := self.slots:
            spare = max(0, min(slots - len(self.interactive), self.batch_allowance())) / slots
            self.spare += (spare - self.spare) * tuning.SPARE_SMOOTHING

    def marginal_cost(self, model: str) -> float | None:
        """The dollars that a million more tokens would cost, or None when that is not known."""
        if not self.metered:
            return 0.0
        speed = self.speeds.get(model) or Speed()
        if (price := self.settings.usd_per_million_tokens) is not None:
            output = speed.output_share.value
            output = 0.5 if output is None else output
            return price.input * (1 - output) + price.output * output
        hourly, throughput = self.settings.usd_per_endpoint_hour, speed.throughput.value
        return hourly / 3600 / throughput * 1e6 if hourly is not None and throughput else None

    def cost_rank(self, model: str) -> tuple[bool, float, float]:
        """Sorts cheapest first. A priced pool that is not measured yet is tried, to measure it."""
        cost, hourly = self.marginal_cost(model), self.settings.usd_per_endpoint_hour
        if cost is None:
            cost = math.inf if hourly is None else 0.0
        return self.metered, cost, (hourly or 0.0) if self.metered else 0.0
