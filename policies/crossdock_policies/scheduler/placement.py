"""Picks the endpoint for one piece of work: filter, score, pick."""

import math
from collections.abc import Callable
from itertools import islice

from crossdock_policies.deadlines.demand import Job
from crossdock_policies.fleet.groups import Endpoint, Group
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.fleet.reach import Route
from crossdock_policies.policy.schema import Policy
from crossdock_policies.scheduler.claim import Claim
from crossdock_policies.scheduler.plugin_chain import PluginChain
from crossdock_policies.work import Work

Accepts = Callable[[Endpoint], bool] | None

_MOST_SCORED = 32
_MOST_COMPARED = 4
_OWN_STALE_SECONDS = 2.0
"""After this long with no sample, a call goes to a slow own pool to see if it has recovered."""
_SPILL_STALE_SECONDS = 30.0
_AVOID_SECONDS = 30.0
_SLOTS_PER_PROTECTED_LINE = 16
_QUEUED_TOKENS_PER_CACHED = 4
"""A cached token is worth waiting behind this many, since it also saves everyone's time."""


class Placement:
    def __init__(self, policy: Policy) -> None:
        self.plugins = PluginChain(policy.plugins)
        self._goal = policy.lanes.interactive.ttft_p95
        self._max_load = policy.affinity.max_load if policy.affinity.enabled else 0.0
        self._max_preemptions = policy.lanes.batch.max_preemptions

    def for_call(self, claim: Claim, route: Route, now: float) -> Endpoint | None:
        """For interactive work. A full endpoint is returned when preemption can make room on it."""
        work = claim.work
        accepts = None
        if work.avoid or self.plugins.active:
            accepts = self._acceptor(claim, route.groups, now)
        own = self._pick(route.own, work, accepts) or self._make_room(route.own, accepts)
        if own is None:
            own = self._first_with_room(_metered(route, route.own_pools), work, accepts)
            own = own or self._overdraw(route, accepts)
        if own is None or not route.other_pools or self._goal is None:
            return own
        speed = own.group.pool.speed(work.model)
        predicted = speed.first_token.at(own.unread_tokens + work.prompt_tokens)
        if predicted is None or predicted + speed.first_token.margin() <= self._goal:
            return own
        if abs(now - speed.first_token_at) > _OWN_STALE_SECONDS:
            speed.first_token_at = now
            return own
        return self._spill_if_faster(claim, route, predicted, now) or own

    def for_spill(self, claim: Claim, route: Route, now: float) -> Endpoint | None:
        """For interactive work that found its own pools full."""
        if not route.other_pools:
            return None
        waited = now - claim.arrived_at
        # A call that has outwaited its prediction is expected to wait as long again.
        remaining = max(claim.own_first_token_at - now, waited)
        if self._goal is None:
            remaining = math.inf
        elif waited + remaining <= self._goal:
            return None
        return self._spill_if_faster(claim, route, remaining, now)

    def for_batch(self, claim: Claim, route: Route, job: Job | None, now: float) -> Endpoint | None:
        work = claim.work
        own, other = route.own, route.other
        hired = self.hired(claim, route, job, now) if route.metered else []
        if work.preemptions >= self._max_preemptions:
            safe = [g for g in own + hired if g.slots and _is_safe(g.pool)]
            if safe:
                own, other, hired = (
                    [g for g in own if g in safe],
                    [],
                    [g for g in hired if g in safe],
                )
        accepts = None
        if work.avoid or self.plugins.active:
            accepts = self._acceptor(claim, own + other + hired, now)
        firm = work.eval or work.stream
        for tier in (own, other, *([group] for group in hired)):
            groups = [group for group in tier if group.free and group.pool.admits_batch(firm)]
            if groups and (endpoint := self._pick(groups, work, accepts)):
                return endpoint
        return None

    def hired(self, claim: Claim, route: Route, job: Job | None, now: float) -> list[Group]:
        """The groups that cost money and that this batch work may use, cheapest first."""
        pools = route.own_pools + route.other_pools
        if job is not None and job.metered_pools is not None:
            allowed = job.metered_pools.get(claim.work.part, ())
            planned = _metered(route, [pool for pool in pools if pool.name in allowed])
            if planned or not all(pool.metered for pool in pools):
                return planned
        if now - claim.arrived_at > claim.expires_at - now:  # half of its patience is gone
            return _metered(route, pools)
        if any(group.up for group in route.own + route.other):
            return []
        groups = [group for group in _metered(route, pools) if group.up]
        return [group for group in groups if group.pool is groups[0].pool]

    def protects(self, claim: Claim, job: Job | None, endpoint: Endpoint) -> bool:
        """A few lines that keep being preempted, and have no safe pool, may run to their end."""
        if job is None or claim.work.preemptions < self._max_preemptions:
            return False
        pool = endpoint.group.pool
        return not pool.serves_batch and pool.firm < pool.slots // _SLOTS_PER_PROTECTED_LINE

    def victim_on(self, endpoint: Endpoint) -> Claim:
        """The work that loses least by being preempted, sparing what has suffered often."""
        for claim in reversed(endpoint.preemptible):
            if claim.work.preemptions < self._max_preemptions:
                return claim
        return min(reversed(endpoint.preemptible), key=lambda claim: claim.work.preemptions)

    def _pick(self, groups: list[Group], work: Work, accepts: Accepts) -> Endpoint | None:
        if accepts is not None:
            return self._score(groups, work, accepts)
        best = None
        for group in groups:
            if not group.free:
                continue
            if work.prefix and (warm := self._warm(group, work)):
                return warm
            if best is None or group.free * best.slots > best.free * group.slots:
                best = group
        if best is None:
            return None
        endpoint = best.least_loaded()
        if endpoint.unread_tokens and best.up > 1:
            # Prompts that are still being read delay a first token more than decoding does.
            most = endpoint.running * 1.25 + 1
            for rival in islice(best.with_room(), 1, _MOST_COMPARED):
                if rival.unread_tokens < endpoint.unread_tokens and rival.running <= most:
                    endpoint = rival
        return endpoint

    def _warm(self, group: Group, work: Work) -> Endpoint | None:
        """The endpoint that has seen this prompt's prefix, if its load is within the bound."""
        if group.up < 2 or not self._max_load:
            return None
        endpoint, matched = group.prefixes.find(work.prefix)
        if endpoint is None or endpoint.group is not group or not endpoint.up:
            return None
        if endpoint.unread_tokens:
            behind = endpoint.unread_tokens - group.least_loaded().unread_tokens
            if behind > matched * work.prompt_tokens * _QUEUED_TOKENS_PER_CACHED:
                return None
        bound = self._max_load * ((group.slots - group.free) / group.up + 1)
        return endpoint if endpoint.running < min(bound, endpoint.limit) else None

    def _score(
        self, groups: list[Group], work: Work, accepts: Callable[[Endpoint], bool]
    ) -> Endpoint | None:
        scores: dict[Endpoint, float] = {}
        for group in groups:
            if group.free:
                scores |= dict.fromkeys(islice(filter(accepts, group.with_room()), _MOST_SCORED), 0)
                if (warm := self._warm(group, work)) and accepts(warm):
                    scores[warm] = 1.0
        for endpoint in scores:
            scores[endpoint] += (
                self.plugins.score(work, endpoint) - endpoint.running / endpoint.limit
            )
        return max(scores, key=scores.__getitem__, default=None)

    def _make_room(self, groups: list[Group], accepts: Accepts) -> Endpoint | None:
        """The endpoint of the newest preemptible work."""
        fresh: tuple[float, Endpoint] | None = None
        worn = None
        for group in groups:
            for claim in reversed(group.pool.preemptible):
                endpoint = claim.endpoint
                if (
                    endpoint is None
                    or endpoint.group is not group
                    or not endpoint.up
                    or endpoint.running - len(endpoint.preemptible) >= endpoint.limit
                    or (accepts is not None and not accepts(endpoint))
                ):
                    continue
                if claim.work.preemptions >= self._max_preemptions:
                    worn = worn or endpoint
                    continue
                if fresh is None or claim.started_at > fresh[0]:
                    fresh = (claim.started_at, endpoint)
                break
        return fresh[1] if fresh else worn

    def _first_with_room(
        self, groups: list[Group], work: Work, accepts: Accepts
    ) -> Endpoint | None:
        for group in groups:
            if endpoint := self._pick([group], work, accepts) or self._make_room([group], accepts):
                return endpoint
        return None

    def _overdraw(self, route: Route, accepts: Accepts) -> Endpoint | None:
        """A replica with no share of a pool may still run one interactive call there."""
        for group in route.groups:
            if group.up and not group.slots and group.pool in route.own_pools:
                members = group.members.values()
                if not any(endpoint.interactive for endpoint in members):
                    usable = (e for e in members if e.up and (accepts is None or accepts(e)))
                    if endpoint := next(usable, None):
                        return endpoint
        return None

    def _spill_if_faster(
        self, claim: Claim, route: Route, own_seconds: float, now: float
    ) -> Endpoint | None:
        work = claim.work
        accepts = None
        if work.avoid or self.plugins.active:
            accepts = self._acceptor(claim, route.groups, now)
        for group in route.other + _metered(route, route.other_pools):
            if endpoint := self._first_with_room([group], work, accepts):
                speed = group.pool.speed(work.model)
                predicted = speed.first_token.at(endpoint.unread_tokens + work.prompt_tokens)
                if predicted is None or predicted < own_seconds:
                    return endpoint
                if abs(now - speed.first_token_at) > _SPILL_STALE_SECONDS:
                    speed.first_token_at = now
                    return endpoint
        return None

    def _acceptor(self, claim: Claim, groups: list[Group], now: float) -> Accepts:
        work, allows = claim.work, self.plugins.allows
        avoid = work.avoid if now - claim.arrived_at < _AVOID_SECONDS else frozenset()
        if avoid and not any(
            endpoint.up and endpoint.limit and endpoint.url not in avoid and allows(work, endpoint)
            for group in groups
            for endpoint in group.members.values()
        ):
            avoid = frozenset()
        return lambda endpoint: endpoint.url not in avoid and allows(work, endpoint)


def _metered(route: Route, pools: list[PoolState]) -> list[Group]:
    groups = [group for group in route.metered if group.pool in pools]
    if len(groups) > 1:
        groups.sort(key=lambda group: group.pool.cost_rank(route.key[1]))
    return groups


def _is_safe(pool: PoolState) -> bool:
    return pool.serves_batch and not pool.serves_chat
