"""The one chain that places all work, with the indexes that make it fast."""

from collections.abc import Sequence

from crossdock_policies import capacity, tuning
from crossdock_policies.claim import Claim, Reason
from crossdock_policies.fleet.endpoints import EndpointState
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.pools import Group, PoolState
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.plugins import Filter, PluginError, Scorer, load_plugin
from crossdock_policies.policy.schema import Policy
from crossdock_policies.scheduler.placement.context import (
    context_name,
    contexts_of,
    fitting,
    not_outgrown,
)
from crossdock_policies.scheduler.placement.filters import Check, built_in_filters, own_pools
from crossdock_policies.scheduler.placement.plugged import (
    MissingPlugin,
    PluggedFilter,
    PluggedScorer,
    PluginErrors,
)
from crossdock_policies.scheduler.placement.scorers import Favouring, built_in_scorers
from crossdock_policies.scheduler.placement.tiers import build_tiers


def passes(filters: Sequence[Check], claim: Claim, endpoint: EndpointState) -> bool:
    for check in filters:  # noqa: SIM110 - a generator would cost more than the filters
        if not check.allows(claim, endpoint):
            return False
    return True


def last_to_drop(
    filters: Sequence[Check], claim: Claim, endpoints: Sequence[EndpointState]
) -> tuple[Check, Sequence[EndpointState]] | None:
    """If no endpoint passes, returns the filter that dropped the last ones, and those."""
    for check in filters:
        left = [endpoint for endpoint in endpoints if check.allows(claim, endpoint)]
        if endpoints and not left:
            return check, endpoints
        endpoints = left
    return None


class Chain:
    """The filters and scorers of one policy."""

    def __init__(self, policy: Policy, fleet: Fleet) -> None:
        self.filters, self.scorers = built_in_filters(fleet), built_in_scorers(policy)
        self.plugin_errors = PluginErrors()
        for entry in policy.plugins:
            try:
                plugin = load_plugin(entry.name, entry.options)
            except PluginError as error:
                self.filters.append(MissingPlugin(entry, str(error), self.plugin_errors))
                continue
            if isinstance(plugin, Filter):
                self.filters.append(PluggedFilter(entry, plugin, self.plugin_errors))
            if isinstance(plugin, Scorer):
                self.scorers.append(PluggedScorer(entry, plugin, self.plugin_errors))
        self.kind_filters = [check for check in self.filters if check.reads == "kind"]
        self.work_filters = [check for check in self.filters if check.reads == "work"]
        self.unindexed_filters = [check for check in self.filters if check.reads != "kind"]
        self._load, *rest = self.scorers
        self._favouring = [scorer for scorer in rest if isinstance(scorer, Favouring)]
        self._most_beside_load = sum(s.weight for s in rest if s not in self._favouring)
        self._fleet, self._has_plugins = fleet, bool(policy.plugins)
        self._bound_tenants = {name for name, t in policy.tenants.items() if t.pools or t.models}
        self._reaches: dict[tuple[object, ...], Reach] = {}

    def reach(self, claim: Claim) -> Reach:
        """Returns the pools and endpoints that are eligible for the claim's kind and size."""
        whole = self.reach_at_any_size(claim)
        if len(whole.contexts) < 2:
            return whole
        needed = self._fleet.prompt_sizes.needed(claim)
        if needed <= whole.contexts[0].tokens and not claim.too_long_for:
            return whole
        fits = fitting(claim, needed, whole.contexts)
        if len(fits) == len(whole.contexts):
            return whole
        names = tuple([context.name for context in fits])
        if names not in whole.by_size:
            whole.by_size[names] = self._narrow(whole, names)
        return whole.by_size[names]

    def reach_at_any_size(self, claim: Claim) -> Reach:
        """Where such work could run at any size. The answer is cached until groups change."""
        tenant = claim.tenant if claim.tenant in self._bound_tenants else ""
        where = claim.pool, claim.revision, claim.allowed
        key = (claim.lane, claim.model, claim.needs, claim.eval, where, tenant)
        reach = self._reaches.get(key)
        if reach is None:
            lane, model, needs, is_eval, (pool, revision, allowed), _ = key
            kind = Claim(
                lane=lane,
                model=model,
                tenant=tenant,
                needs=needs,
                pool=pool,
                revision=revision,
                allowed=allowed,
                eval=is_eval,
            )
            reach = self._find_reach(kind)
            reach.key = key
            if reach.refusal is None and reach.likely_refusal is None:  # typos are not worth memory
                if len(self._reaches) >= capacity.MAX_TABLE_ENTRIES:
                    self._reaches.clear()
                self._reaches[key] = reach
        return reach

    def outgrow(self, claim: Claim, group: Group) -> bool:
        """Notes that an engine found the work too long. Says whether a larger context is left."""
        name = context_name(group, claim.model)
        if isinstance(name, int):
            self._fleet.prompt_sizes.learn_too_long(claim, name)
        claim.too_long_for |= {name}
        return bool(not_outgrown(claim, self.reach_at_any_size(claim).contexts))

    def forget_reaches(self) -> None:
        self._reaches.clear()

    def best(
        self, claim: Claim, groups: list[Group], filters: Sequence[Check]
    ) -> EndpointState | None:
        """The endpoint with a free slot that scores highest. A tie goes to the longest unused."""
        best, top = None, -1.0
        for group in groups:
            if not group.with_free_slots.free:
                continue
            if group.up == 1 == len(groups) and not self._has_plugins:  # no score could matter
                only = group.with_free_slots.first()
                return only if passes(filters, claim, only) else None
            for scorer in self._favouring:
                favourite = scorer.favourite(claim, group)
                allowed = favourite and passes(filters, claim, favourite)
                if favourite and allowed and (score := self.score(claim, favourite)) > top:
                    best, top = favourite, score
            scored = 0
            for endpoint in group.with_free_slots:
                # From here on, load is higher than any other scorer could make up for.
                if best and top >= self._load.score(claim, endpoint) + self._most_beside_load:
                    break
                if passes(filters, claim, endpoint):
                    if (score := self.score(claim, endpoint)) > top:
                        best, top = endpoint, score
                    if (scored := scored + 1) == tuning.MAX_CANDIDATES:
                        break
        return best

    def score(self, claim: Claim, endpoint: EndpointState) -> float:
        total = 0.0
        for scorer in self.scorers:
            total += scorer.weight * scorer.score(claim, endpoint)
        return total

    def _find_reach(self, kind: Claim) -> Reach:
        fleet = self._fleet
        groups: dict[PoolState, list[Group]] = {}
        dropped: dict[Check, dict[str, EndpointState]] = {}
        for name in dict.fromkeys([*fleet.lanes.used_pools(kind.lane), *fleet.pools]):
            samples = fleet.samples(name)
            if verdict := last_to_drop(self.kind_filters, kind, samples):
                dropped.setdefault(verdict[0], {})[name] = verdict[1][0]
            else:
                able = (e.group for e in samples if passes(self.kind_filters, kind, e))
                groups[fleet.pools[name]] = [
                    group
                    for group in able
                    if group.members and (kind.model, kind.lane) not in group.out_for
                    if group.has_revision(kind)
                ]

        def refusal() -> tuple[Reason, str]:
            last = max(dropped, key=self.filters.index)
            return last.refusal(kind, dropped[last])

        if not groups:
            return Reach(kind, refusal=refusal())
        # Work waits for its revision, so pools stay in reach even if none of them has it yet.
        groups = {p: able for p, able in groups.items() if p.may_have(kind.revision)} or groups
        known = [pool for pool in groups if pool.models is not None]
        pools = (known or list(groups))[:1] if kind.eval else list(groups)
        own_names = own_pools(kind, fleet.policy)
        own = [pool for pool in pools if pool.name in own_names]
        reach = _reach_of(kind, {pool: groups[pool] for pool in pools}, own)
        reach.likely_refusal = None if known or own else refusal()
        return reach

    @staticmethod
    def _narrow(whole: Reach, names: tuple[int | str, ...]) -> Reach:
        groups: dict[PoolState, list[Group]] = {}
        for pool in whole.pools:
            able = [group for group in whole.groups if group.pool is pool]
            kept = [group for group in able if context_name(group, whole.kind.model) in names]
            if kept or (not able and (pool.settings.context or pool.name) in names):
                groups[pool] = kept
        reach = _reach_of(whole.kind, groups, [pool for pool in whole.own_pools if pool in groups])
        reach.key, reach.contexts = (whole.key, names), whole.contexts
        reach.likely_refusal = whole.likely_refusal
        return reach


def _reach_of(kind: Claim, groups: dict[PoolState, list[Group]], own: list[PoolState]) -> Reach:
    return Reach(
        kind,
        list(groups),
        own,
        [group for able in groups.values() for group in able],
        build_tiers(kind, groups, own),
        any(pool.metered for pool in groups),
        contexts=contexts_of(groups, kind.model),
    )
