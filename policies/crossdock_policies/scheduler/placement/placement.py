"""Walks the tiers for some work: when a call spills or preempts, and when a line may pay."""

import math
from itertools import islice
from typing import get_args

import msgspec

from crossdock_policies import tuning
from crossdock_policies.claim import Claim
from crossdock_policies.fleet.endpoints import EndpointState
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.pools import Group
from crossdock_policies.fleet.reach import Reach, Tier
from crossdock_policies.fleet.speed import Speed
from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.scheduler.placement.canary import CanaryDraw
from crossdock_policies.scheduler.placement.chain import Chain, passes
from crossdock_policies.scheduler.placement.filters import (
    CanFinishStream,
    Check,
    FitsKvCache,
    NotFailedBefore,
    NotStalled,
)
from crossdock_policies.scheduler.placement.tiers import fastest_first, in_order
from crossdock_policies.scheduler.preemption import has_slots_for

_ONE_CALL = Claim(lane="interactive", model="")


class Placement:
    """Chooses an endpoint for a claim under one policy."""

    preempts = True
    """The simulator's baselines turn this off."""

    def __init__(self, policy: Policy, fleet: Fleet) -> None:
        self.chain = Chain(policy, fleet)
        self._goal = policy.lanes.interactive.ttft_p95
        self._max_preemptions = policy.lanes.batch.max_preemptions
        self._retrying = self.chain.unindexed_filters
        self._returning = [c for c in self._retrying if not isinstance(c, NotFailedBefore)]
        self._filters = [c for c in self._returning if not isinstance(c, CanFinishStream)]
        self._for_new_calls = [c for c in self._filters if not isinstance(c, FitsKvCache)]
        canaries = ((lane, policy.lanes.canary_of(lane)) for lane in get_args(Lane))
        self.canaries = {lane: CanaryDraw(canary) for lane, canary in canaries if canary}
        self._sizes, self._not_stalled = fleet.prompt_sizes, NotStalled(fleet)

    def for_canary(self, claim: Claim, now: float) -> EndpointState | None:
        """Nothing waits for the canary: what it cannot take now goes the usual way."""
        reach = self.chain.reach(
            msgspec.structs.replace(claim, pool=self.canaries[claim.lane].pool)
        )
        if not reach.groups or reach.contexts[-1].tokens < self._sizes.needed(claim):
            return None
        if claim.lane == "batch":
            return self.for_batch(claim, reach, now)
        return self.for_call(claim, reach, now)

    def for_call(self, claim: Claim, reach: Reach, now: float) -> EndpointState | None:
        """The endpoint for interactive work. It may be full, if preemption can free a slot."""
        tiers = in_order(reach)
        filters = self._filters_for(claim, tiers)
        for tier in tiers:
            if tier.own and (own := self._with_slot(claim, tier.groups, filters)):
                break
        else:
            own = _without_share(claim, tiers, filters)
        if own is not None and own.stalled:
            filters = [*filters, self._not_stalled]
            others = (self._with_slot(claim, tier.groups, filters) for tier in tiers)
            return next(filter(None, others), own)
        if own is None or tiers[-1].own or (goal := claim.ttft_p95 or self._goal) is None:
            return own
        speed = own.group.pool.speed(claim.model)
        predicted = speed.ttft.at(own.load.prefill_tokens + claim.prompt_tokens)
        if (
            predicted is None
            or predicted + speed.ttft.margin() <= goal
            or _needs_sample(speed, tuning.STALE_TTFT_SECONDS, now)
        ):
            return own
        return self._spill_if_faster(claim, tiers, predicted, now) or own

    def for_spill(self, claim: Claim, reach: Reach, now: float) -> EndpointState | None:
        """The endpoint for interactive work that found its own pools full."""
        waited = now - claim.arrived_at
        # A call that has outwaited its prediction is expected to wait as long again.
        remaining = max(claim.own_first_token_at - now, waited)
        if (goal := claim.ttft_p95 or self._goal) is None or _own_pools_stall(reach):
            remaining = math.inf
        elif waited + remaining <= goal:
            return None
        return self._spill_if_faster(claim, in_order(reach), remaining, now)

    def for_batch(self, claim: Claim, reach: Reach, now: float) -> EndpointState | None:
        tiers = _affordable(claim, reach, now) if reach.has_metered else reach.tiers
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
        for tier in tiers:
            groups = [
                group
                for group in tier.groups
                if group.with_free_slots.free and group.pool.admits_batch(group.must_protect(claim))
            ]
            if groups and (endpoint := self.chain.best(claim, groups, filters)):
                return endpoint
        return None

    def has_batch_room(self, group: Group) -> bool:
        return group.pool.admits_batch()

    def should_move(self, claim: Claim, is_late: bool, now: float) -> bool:
        """Whether running work should resume elsewhere: off a draining pool, or on a faster one."""
        reach = self.chain.reach(claim)
        slot = claim.slot
        assert slot is not None
        if slot.endpoint.draining:
            return any(endpoint.can_take_over(slot) for endpoint in reach.endpoints())
        pace = slot.speed.line_pace.value
        if not is_late or claim.wants_speed or not pace:  # it moves only once
            return False
        claim.wants_speed = True
        there = self.for_batch(claim, reach, now)
        faster = there and there.group.pool.speed(claim.model).line_pace.value
        claim.wants_speed = bool(
            there and there.can_take_over(slot) and faster and faster < pace * tuning.FASTER_BELOW
        )
        return claim.wants_speed

    def often_restarted(self, claim: Claim) -> bool:
        return claim.restarts >= self._max_preemptions

    def protects(self, claim: Claim, endpoint: EndpointState) -> bool:
        """Whether batch work is left to run.

        A line that is longer than the gaps in chat, and restarts each time, would never end. So
        each backfill endpoint protects one such line, if it has slots to spare.
        """
        return endpoint.group.must_protect(claim) or (
            claim.job is not None
            and self.often_restarted(claim)
            and not (endpoint.group.pool.serves_batch or endpoint.load.protected)
            and endpoint.limit * tuning.GUEST_SHARE >= 1
        )

    def _with_slot(
        self, claim: Claim, groups: list[Group], filters: list[Check]
    ) -> EndpointState | None:
        """An endpoint with a free slot, or else the one with the fewest calls that can free one."""
        if (best := self.chain.best(claim, groups, filters)) or not self.preempts:
            return best
        able = (
            endpoint
            for group in groups
            if group.pool.load.batch and group.pool.yields_to_chat
            for endpoint in group.members.values()
            if endpoint.load.batch
            and endpoint.limit
            and has_slots_for(_ONE_CALL, endpoint)
            and passes(filters, claim, endpoint)
        )
        candidates = islice(able, tuning.MAX_CANDIDATES)
        return min(candidates, key=lambda endpoint: endpoint.load.interactive, default=None)

    def _spill_if_faster(
        self, claim: Claim, tiers: list[Tier], own_seconds: float, now: float
    ) -> EndpointState | None:
        filters = self._filters_for(claim, tiers)
        if any(tier.own and _is_up(tier) for tier in tiers):
            filters = [*filters, self._not_stalled]
        for tier in tiers:
            if not tier.own and (endpoint := self._with_slot(claim, tier.groups, filters)):
                speed = endpoint.group.pool.speed(claim.model)
                predicted = speed.ttft.at(endpoint.load.prefill_tokens + claim.prompt_tokens)
                if predicted is None:  # It is tried, until a call there shows that it is slower.
                    predicted = _longest_wait(endpoint, now)
                if predicted < own_seconds or _needs_sample(speed, tuning.IDLE_SECONDS, now):
                    return endpoint
        return None

    def _filters_for(self, claim: Claim, tiers: list[Tier]) -> list[Check]:
        """If no other endpoint could serve it, work goes back to where it failed."""
        if not (claim.avoid or claim.bound_to):
            return self._filters if claim.lane == "batch" else self._for_new_calls
        has_another = claim.only_elsewhere or any(
            endpoint.limit and passes(self._retrying, claim, endpoint)
            for tier in tiers
            for group in tier.groups
            for endpoint in group.members.values()
        )
        return self._retrying if has_another else self._returning


def _longest_wait(endpoint: EndpointState, now: float) -> float:
    """Returns how long the oldest chat stream there has been waiting for its first token."""
    streams = (s for s in endpoint.slots if s.claim.stream and s.claim.lane == "interactive")
    return next((now - slot.started_at for slot in streams if slot.first_token_at is None), 0.0)


def _needs_sample(speed: Speed, stale_seconds: float, now: float) -> bool:
    """Lets one call at a time through to a slow pool, which may have recovered."""
    if is_stale := abs(now - speed.ttft_sampled_at) > stale_seconds:
        speed.ttft_sampled_at = now
    return is_stale


def _affordable(claim: Claim, reach: Reach, now: float) -> list[Tier]:
    """The tiers that are paid for, and then the metered ones that this batch work may use."""
    tiers = in_order(reach)
    paid = [tier for tier in tiers if not tier.metered]
    metered = tiers[len(paid) :]
    if (job := claim.job_state) and job.metered_pools is not None:
        allowed = job.metered_pools.get(claim.part, ())
        planned = [tier for tier in metered if tier.groups and tier.pools[0].name in allowed]
        waits_for_spot = any(p.settings.is_spot and p.name in allowed for p in reach.pools)
        if planned or paid or waits_for_spot:
            return paid + planned
    if now - claim.arrived_at > claim.expires_at - now:  # half of its queue timeout is gone
        return tiers
    if any(map(_is_up, paid)):
        return paid
    return paid + list(filter(_is_up, metered))[:1]


def _without_share(claim: Claim, tiers: list[Tier], filters: list[Check]) -> EndpointState | None:
    """A replica with no share of a pool may still run one interactive call there."""
    for group in (group for tier in tiers if tier.own for group in tier.groups):
        members = group.members.values()
        if not group.slots and not any(endpoint.load.interactive for endpoint in members):
            for endpoint in members:
                if not endpoint.awaits_handover and passes(filters, claim, endpoint):
                    return endpoint
    return None


def _own_pools_stall(reach: Reach) -> bool:
    own = (group for group in reach.groups if group.pool in reach.own_pools)
    return all(e.stalled or not e.up for group in own for e in group.members.values())


def _is_up(tier: Tier) -> bool:
    return any(group.up for group in tier.groups)


def _never_preempts(group: Group) -> bool:
    return group.slots > 0 and group.pool.serves_batch and not group.pool.serves_chat
