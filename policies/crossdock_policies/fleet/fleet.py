"""Keeps pools and endpoints in step with the policy, the probes and this replica's shares."""

import math
from collections.abc import Iterable, Mapping

import msgspec

from crossdock_backends.dialects import ENGINE_FEATURES, with_changes
from crossdock_policies.fleet.endpoints import Drain, EndpointState, Load, ModelInLane, Outage
from crossdock_policies.fleet.pools import Group, PoolState
from crossdock_policies.fleet.prompt_sizes import PromptSizes
from crossdock_policies.fleet.runs import Runs
from crossdock_policies.fleet.shares import HANDOVER
from crossdock_policies.policy.schema import Policy
from crossdock_policies.tuning import DEFAULT_TIMINGS, SchedulerTimings
from crossdock_policies.weights import Weights


class EndpointStatus(msgspec.Struct, frozen=True):
    """What probes have learned of an endpoint."""

    pool: str
    url: str
    healthy: bool
    models: frozenset[str] | None
    """The models that it lists, or None until it has answered."""
    features: frozenset[str]
    draining: Drain | None = None
    outages: Mapping[ModelInLane, Outage] = {}
    """The models and lanes for which it is ejected."""
    suspect: bool = False
    """It is being probed after a failure."""
    share: float = 1.0
    """The part of its slots that it may use while it comes back."""
    cache_tokens: int | None = None
    contexts: Mapping[str, int] = {}
    """The context length of each model, if the engine reports it."""
    weights: Mapping[str, Weights] = {}
    """The weights of each model, once a probe has identified them."""
    stalled: bool = False
    """It gives no output, and has not answered a probe. It may be hung, or in a long prefill."""


class Fleet:
    """All pools and endpoints."""

    def __init__(self, policy: Policy, timings: SchedulerTimings = DEFAULT_TIMINGS) -> None:
        self.timings = timings
        self.pools: dict[str, PoolState] = {}
        """The policy's pools."""
        self.endpoints: dict[tuple[str, str], EndpointState] = {}
        """Includes removed endpoints until their work has ended."""
        self.regrouped = False
        """Set whenever a group appears or goes, which outdates every reach."""
        self.runs = Runs(lambda tenant: self.policy.weight_of(tenant))
        self.prompt_sizes = PromptSizes()
        self._retired: dict[str, PoolState] = {}
        self._leaving: set[tuple[str, str]] = set()
        self._statuses: dict[tuple[str, str], EndpointStatus] = {}
        self._shares: Mapping[tuple[str, str], int] | None = None
        self.set_policy(policy)

    def set_policy(self, policy: Policy) -> None:
        # A pool that comes back, as on a rollback, must still count the work that it is draining.
        known = self._retired | self.pools
        self.pools, self.lanes, self.policy = {}, policy.lanes, policy
        canary = policy.lanes.interactive.canary
        chat_pools = policy.lanes.interactive.pools + (
            [canary.pool] if canary and canary.share else []
        )
        for name, settings in policy.pools.items():
            pool = self.pools[name] = known.pop(name, PoolState(name, settings))
            pool.settings = settings
            pool.serves_chat = name in chat_pools
            pool.serves_batch = name in policy.lanes.batch.pools
        self._retired = {name: p for name, p in known.items() if p.load != Load()}
        self.regrouped = True
        for key in list(self._statuses):
            self._refresh(key)

    @property
    def has_replicas(self) -> bool:
        return self._shares is not None

    def update(self, status: EndpointStatus) -> None:
        self._statuses[status.pool, status.url] = status
        self._refresh((status.pool, status.url))

    def remove(self, pool: str, url: str) -> None:
        self._statuses.pop((pool, url), None)
        self._refresh((pool, url))

    def set_shares(self, shares: Mapping[tuple[str, str], int] | None) -> None:
        self._shares = None if shares is None else dict(shares)
        for key, endpoint in self.endpoints.items():
            endpoint.awaits_handover = shares is not None and shares.get(key) == HANDOVER
            if key not in self._leaving and self._limit(key) != endpoint.limit:
                self._refresh(key)

    def forget_drained(self) -> None:
        for key in [key for key in self._leaving if not self.endpoints[key].running]:
            self._leaving.remove(key)
            del self.endpoints[key]

    def models(self, pools: Iterable[str], tenant: str) -> dict[str, list[str]]:
        """Returns the models that the tenant may use in these pools, each with its pools."""
        served: dict[str, list[str]] = {}
        allowed = self.policy.models_of(tenant)
        for name in self.visible_pools(pools, tenant):
            for model in sorted(self.pools[name].models or ()):
                if allowed is None or model in allowed:
                    served.setdefault(model, []).append(name)
        return served

    def visible_pools(self, pools: Iterable[str], tenant: str) -> list[str]:
        own = self.policy.tenants[tenant].pools if tenant in self.policy.tenants else None
        return [name for name in pools if own is None or name in own]

    def samples(self, name: str) -> list[EndpointState]:
        """One endpoint of each group. For a pool with none, one such as the policy describes."""
        pool = self.pools[name]
        if not pool.groups:
            settings = pool.settings
            features = with_changes(ENGINE_FEATURES, settings.features)
            if "engine" in settings.model_fields_set:
                features = settings.features_with(settings.engine)
            return [EndpointState(Group(pool, pool.models, features, frozenset(), frozenset()), "")]
        return [next(iter(group.members.values())) for group in pool.groups.values()]

    def _limit(self, key: tuple[str, str]) -> int:
        most = math.ceil(self.pools[key[0]].settings.max_concurrency * self._statuses[key].share)
        return most if self._shares is None else max(0, min(most, self._shares.get(key, 0)))

    def _refresh(self, key: tuple[str, str]) -> None:
        status, pool = self._statuses.get(key), self.pools.get(key[0])
        endpoint = self.endpoints.get(key)
        former = endpoint.group if endpoint and key not in self._leaving else None
        if endpoint and former:
            former.remove(endpoint)
        if status and pool:
            listed = pool.settings.models
            models = status.models if listed is None else frozenset(listed)
            versions = ((model, each.named_version) for model, each in status.weights.items())
            kind = (
                models,
                status.features,
                frozenset(status.outages),
                frozenset(status.contexts.items()),
                frozenset(pair for pair in versions if pair[1]),
            )
            if kind not in pool.groups:
                pool.groups[kind] = Group(pool, *kind)
                self.regrouped = True
            endpoint = self.endpoints[key] = endpoint or EndpointState(
                pool.groups[kind], status.url
            )
            endpoint.outages, endpoint.stalled = status.outages, status.stalled
            endpoint.suspect = status.suspect or status.stalled
            sizes = filter(None, (status.cache_tokens, pool.settings.cache_tokens))
            endpoint.cache_tokens = min(sizes, default=None)
            endpoint.draining, endpoint.weights = status.draining, status.weights
            up = status.healthy and not status.draining
            pool.groups[kind].add(endpoint, up, self._limit(key))
            self._leaving.discard(key)
        elif endpoint and endpoint.running:
            self._leaving.add(key)
        else:
            self._leaving.discard(key)
            self.endpoints.pop(key, None)
        if former and not former.members:
            del former.pool.groups[former.kind]
            self.regrouped = True
