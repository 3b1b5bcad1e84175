"""Walks the tiers for some work: when a call spills or preempts, and when a line may pay."""

import math
from collections.abc import Iterator, Reversible
from itertools import islice
from typing import get_args

import msgspec

from crossdock_policies import tuning
from crossdock_policies.claim import Claim
from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.pools import EndpointState, Group, Slot
from crossdock_policies.fleet.reach import Reach, Tier
from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.scheduler.placement.canary import CanaryDraw
from crossdock_policies.scheduler.placement.chain import Chain, passes
from crossdock_policies.scheduler.placement.filters import CanFinishStream, Check, NotFailedBefore
from crossdock_policies.scheduler.placement.stuck_calls import has_stuck_call
from crossdock_policies.scheduler.placement.tiers import fastest_first, in_order


class Placement:
    def __init__(self, policy: Policy, fleet: Fleet) -> None:
        self.chain = Chain(policy, fleet)
        self._goal = policy.lanes.interactive.ttft_p95
        self._max_preemptions = policy.lanes.batch.max_preemptions
        self._retrying = self.chain.unindexed_filters
        self._returning = [c for c in self._retrying if not isinstance(c, NotFailedBefore)]
        self._filters = [c for c in self._returning if not isinstance(c, CanFinishStream)]
        canaries = ((lane, policy.lanes.canary_of(lane)) for lane in get_args(Lane))
        self.canaries = {lane: CanaryDraw(canary) for lane, canary in canaries if canary}
        self._sizes, self._runs = fleet.prompt_sizes, fleet.runs

    def for_canary(self, claim: Claim, job: JobState | None, now: float) -> EndpointState | None:
        """Nothing waits for the canary: what it cannot take now goes the usual way."""
        reach = self.chain.reach(
            msgspec.structs.replace(claim, pool=self.canaries[claim.lane].pool)
        )
        if not reach.groups or reach.contexts[-1].tokens < self._sizes.needed(claim):
            return None
        if claim.lane == "batch":
            return self.for_batch(claim, reach, job, now)
        return self.for_call(claim, reach, now)

    def for_call(self, claim: Claim, reach: Reach, now: float) -> EndpointState | None:
        """For interactive work. A full endpoint is returned when preemption can make room on it."""
        tiers = in_order(reach)
        filters = self._filters_for(claim, tiers)
        for tier in tiers:
            if tier.own and (own := self._with_room(claim, tier.groups, filters, now)):
                break
        else:
            own = _without_share(claim, tiers, filters)
        if own is None or tiers[-1].own or (goal := claim.ttft_p95 or self._goal) is None:
            return own
        speed = own.group.pool.speed(claim.model)
        predicted = speed.first_token.at(own.unread_tokens + claim.prompt_tokens)
        if predicted is None or predicted + speed.first_token.margin() <= goal:
            return own
        if abs(now - speed.first_token_at) > tuning.OWN_STALE_SECONDS:
            speed.first_token_at = now
            return own
        return self._spill_if_faster(claim, tiers, predicted, now) or own

    def for_spill(self, claim: Claim, reach: Reach, now: float) -> EndpointState | None:
        """For interactive work that found its own pools full."""
        waited = now - claim.arrived_at
        # A call that has outwaited its prediction is expected to wait as long again.
        remaining = max(claim.own_first_token_at - now, waited)
        if (goal := claim.ttft_p95 or self._goal) is None:
            remaining = math.inf
        elif waited + remaining <= goal:
            return None
        return self._spill_if_faster(claim, in_order(reach), remaining, now)

    def for_batch(
        self, claim: Claim, reach: Reach, job: JobState | None, now: float
    ) -> EndpointState | None:
        tiers = _affordable(claim, reach, job, now) if reach.has_metered else reach.tiers
        if claim.wants_speed:
            tiers = fastest_first(tiers, claim.model)
        elif self.often_restarted(claim):
            safe = [
                tier._replace(groups=groups)
                for tier in tiers
                if (groups := [group for group in tier.groups if _never_preempts(group)])
            ]
            tiers = safe or tiers
        filters = self._filters_for(claim, tiers)
        needs_hold = claim.eval or claim.stream
        for tier in tiers:
            groups = [
                group
                for group in tier.groups
                if group.with_room.free
                and group.pool.admits_batch(needs_hold and not group.can_resume(claim))
            ]
            if groups and (endpoint := self.chain.best(claim, groups, filters)):
                return endpoint
        return None

    def has_batch_room(self, group: Group) -> bool:
        return group.pool.admits_batch(unpreemptible=False)

    def should_move(self, claim: Claim, reach: Reach, job: JobState | None, now: float) -> bool:
        """Whether running work would do better to resume elsewhere. `job` is in its last lines."""
        slot = claim.slot
        assert slot is not None
        here = slot.endpoint
        if here.draining:
            others = (endpoint for group in reach.groups for endpoint in group.members.values())
            return any(endpoint.can_take_over(slot) for endpoint in others)
        pace = here.group.pool.speed(claim.model).line_pace.value
        if job is None or claim.wants_speed or not pace:  # it moves only once
            return False
        claim.wants_speed = True
        there = self.for_batch(claim, reach, job, now)
        faster = there and there.group.pool.speed(claim.model).line_pace.value
        claim.wants_speed = bool(
            there and there.can_take_over(slot) and faster and faster < pace * tuning.FASTER_BELOW
        )
        return claim.wants_speed

    def often_restarted(self, claim: Claim) -> bool:
        return claim.restarts >= self._max_preemptions

    def protects(self, claim: Claim, endpoint: EndpointState) -> bool:
        """A few lines that keep being preempted, and have no safe pool, may run to their end."""
        pool = endpoint.group.pool
        if claim.job is None or not self.often_restarted(claim) or pool.serves_batch:
            return False
        return len(pool.unpreemptible) < pool.slots // tuning.SLOTS_PER_PROTECTED_LINE

    def victim(self, slots: Reversible[Slot], now: float) -> Slot:
        """The work that loses least by being preempted."""
        return min(islice(reversed(slots), tuning.MOST_VICTIMS), key=lambda s: self.loss(s, now))

    def by_preempting(
        self, claim: Claim, groups: list[Group], filters: list[Check], now: float
    ) -> EndpointState | None:
        takable = (
            slot
            for group in groups
            for slot in reversed(group.pool.preemptible)
            if (endpoint := slot.endpoint).group is group
            and endpoint.running - len(endpoint.preemptible) < endpoint.limit
            and passes(filters, claim, endpoint)
        )
        candidates = islice(takable, tuning.MOST_VICTIMS)
        victim = min(candidates, key=lambda slot: self.loss(slot, now), default=None)
        return victim.endpoint if victim else None

    def in_the_way(self, endpoint: EndpointState, now: float) -> Iterator[Slot]:
        """Enough batch work to free the cache that stuck calls need. Preempt each as it comes."""
        if not (has_stuck_call(endpoint, self._goal, now) and self._runs.is_crowded(endpoint, now)):
            return
        endpoint.had_room_at, needed = now, endpoint.unread_tokens
        writing = [
            slot
            for slot in endpoint.preemptible
            # Work that was sent whole reports no first token.
            if slot.first_token_at is not None or not (slot.resumable or slot.claim.stream)
        ]
        for slot in sorted(writing, key=lambda slot: self.loss(slot, now)):
            if needed > 0 and slot in endpoint.preemptible:  # or it left with its siblings
                needed -= slot.probably_cached(now)
                yield slot

    def loss(self, slot: Slot, now: float) -> tuple[int, bool, float]:
        """Work that is often restarted goes last, and work that can be resumed first."""
        claim, seconds = slot.claim, now - slot.started_at
        restarts = claim.restarts if self.often_restarted(claim) else 0
        if not slot.resumable:
            return restarts, True, seconds
        speed = slot.endpoint.group.pool.speed(claim.model)
        written = seconds / (speed.line_pace.value or tuning.ASSUMED_TOKEN_SECONDS)
        return restarts, False, claim.prompt_tokens + claim.kept_tokens + written

    def _with_room(
        self, claim: Claim, groups: list[Group], filters: list[Check], now: float
    ) -> EndpointState | None:
        best = self.chain.best(claim, groups, filters)
        return best or self.by_preempting(claim, groups, filters, now)

    def _spill_if_faster(
        self, claim: Claim, tiers: list[Tier], own_seconds: float, now: float
    ) -> EndpointState | None:
        filters = self._filters_for(claim, tiers)
        for tier in tiers:
            if not tier.own and (endpoint := self._with_room(claim, tier.groups, filters, now)):
                speed = endpoint.group.pool.speed(claim.model)
                predicted = speed.first_token.at(endpoint.unread_tokens + claim.prompt_tokens)
                if predicted is None or predicted < own_seconds:
                    return endpoint
                if abs(now - speed.first_token_at) > tuning.SPILL_STALE_SECONDS:
                    speed.first_token_at = now
                    return endpoint
        return None

    def _filters_for(self, claim: Claim, tiers: list[Tier]) -> list[Check]:
        """If no other endpoint could serve it, work goes back to where it failed."""
        if not (claim.avoid or claim.bound_to):
            return self._filters
        has_another = claim.only_elsewhere or any(
            endpoint.limit and passes(self._retrying, claim, endpoint)
            for tier in tiers
            for group in tier.groups
            for endpoint in group.members.values()
        )
        return self._retrying if has_another else self._returning


def _affordable(claim: Claim, reach: Reach, job: JobState | None, now: float) -> list[Tier]:
    """The tiers that are paid for, and then the metered ones that this batch work may use."""
    tiers = in_order(reach)
    paid = [tier for tier in tiers if not tier.metered]
    metered = tiers[len(paid) :]
    if job is not None and job.metered_pools is not None:
        allowed = job.metered_pools.get(claim.part, ())
        planned = [tier for tier in metered if tier.groups and tier.pools[0].name in allowed]
        if planned or paid:
            return paid + planned
    if now - claim.arrived_at > claim.expires_at - now:  # half of its patience is gone
        return tiers
    if any(map(_is_up, paid)):
        return paid
    return paid + list(filter(_is_up, metered))[:1]


def _without_share(claim: Claim, tiers: list[Tier], filters: list[Check]) -> EndpointState | None:
    """A replica with no share of a pool may still run one interactive call there."""
    for group in (group for tier in tiers if tier.own for group in tier.groups):
        members = group.members.values()
        if not group.slots and not any(endpoint.interactive for endpoint in members):
            for endpoint in members:
                if not endpoint.awaits_handover and passes(filters, claim, endpoint):
                    return endpoint
    return None


def _is_up(tier: Tier) -> bool:
    return any(group.up for group in tier.groups)


def _never_preempts(group: Group) -> bool:
    return group.slots > 0 and group.pool.serves_batch and not group.pool.serves_chat
