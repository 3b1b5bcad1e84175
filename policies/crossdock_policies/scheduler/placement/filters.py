"""Where work may run. A new filter is a class here, and an entry in `built_in_filters`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Literal

from crossdock_policies import tuning
from crossdock_policies.classify import narrowed
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.pools import EndpointState
from crossdock_policies.policy.schema import Policy
from crossdock_policies.suggest import list_names
from crossdock_policies.work import Reason, Work

Dropped = Mapping[str, EndpointState]
"""By pool, one endpoint that a filter has dropped."""


def allowed_pools(work: Work, policy: Policy) -> frozenset[str] | None:
    tenant = policy.tenants.get(work.tenant)
    return narrowed(work.allowed, tenant.pools if tenant else None)


def own_pools(work: Work, policy: Policy) -> list[str]:
    """For work that may use none of its lane's own pools, the lane's others take their place."""
    if work.pool is not None:
        return [work.pool]
    own, others = policy.lanes.pools_of(work.lane)
    allowed = allowed_pools(work, policy)
    return own if allowed is None or not allowed.isdisjoint(own) else others


class Check(ABC):
    """A filter, with the words that explain it. `allows` is that of a plug-in."""

    name: str
    about: str
    reads: Literal["kind", "work", "moment"] = "kind"
    """What its answer depends on, which says how long the answer can be kept.

    kind: only the fields of `Reach.kind`, and the endpoint's group. work: any field of the work.
    moment: things that waiting may change, so its "no" refuses nobody.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    @abstractmethod
    def allows(self, work: Work, endpoint: EndpointState) -> bool: ...

    def why_not(self, work: Work, endpoint: EndpointState) -> str:
        return f"dropped by the filter {self.name}"

    def refusal(self, work: Work, dropped: Dropped) -> tuple[Reason, str]:
        """What the caller is told when this filter drops the last pools."""
        return "unavailable", f"the filter {self.name} allows this request on no endpoint"


class LanePools(Check):
    name, about = "lane", "is one of the lane's pools"

    def allows(self, work: Work, endpoint: EndpointState) -> bool:
        canary = self._fleet.lanes.canary_of(work.lane)
        pinned_to_canary = canary is not None and canary.pool == work.pool == endpoint.pool
        return pinned_to_canary or endpoint.pool in self._fleet.lanes.used_pools(work.lane)

    def why_not(self, work: Work, endpoint: EndpointState) -> str:
        if (canary := self._fleet.lanes.canary_of(work.lane)) and canary.pool == endpoint.pool:
            return f"the canary: it gets {canary.share * 100:g}% of the work that it can take"
        return f"not a pool of the {work.lane} lane"


class Pin(Check):
    name, about = "pin", "is the pool that the request names, if it names one"

    def allows(self, work: Work, endpoint: EndpointState) -> bool:
        return work.pool in (None, endpoint.pool)

    def why_not(self, work: Work, endpoint: EndpointState) -> str:
        return f"the request is pinned to {work.pool!r}"

    def refusal(self, work: Work, dropped: Dropped) -> tuple[Reason, str]:
        message = f"the {work.lane} lane has no pool {str(work.pool)[:80]!r}"
        return "unknown_pool", f"{message}; its pools: {list_names(dropped)}"


class Allowed(Check):
    name, about = "allowed", "is in a pool that the tenant and the matching rules allow"

    def allows(self, work: Work, endpoint: EndpointState) -> bool:
        pools = allowed_pools(work, self._fleet.policy)
        return pools is None or endpoint.pool in pools

    def why_not(self, work: Work, endpoint: EndpointState) -> str:
        by_rule = work.allowed is not None and endpoint.pool not in work.allowed
        return f"{'a rule' if by_rule else f'tenant {work.tenant}'} does not allow it"

    def refusal(self, work: Work, dropped: Dropped) -> tuple[Reason, str]:
        pools = list_names(allowed_pools(work, self._fleet.policy) or ())
        message = f"the policy does not let this request run in {_where(work)}"
        return "not_allowed", f"{message}; the pools that it allows: {pools}"


class TenantsModel(Check):
    name, about = "tenant", "is asked for a model that the tenant may use"

    def allows(self, work: Work, endpoint: EndpointState) -> bool:
        models = self._fleet.policy.models_of(work.tenant)
        return models is None or work.model in models

    def why_not(self, work: Work, endpoint: EndpointState) -> str:
        models = list_names(self._fleet.policy.models_of(work.tenant) or ())
        return f"tenant {work.tenant} may not use {work.model[:200]!r}; its models: {models}"

    def refusal(self, work: Work, dropped: Dropped) -> tuple[Reason, str]:
        return "not_allowed", self.why_not(work, next(iter(dropped.values())))


class EvalStaysHome(Check):
    name, about = "eval", "is one of the lane's own pools, for an eval that names none"

    def allows(self, work: Work, endpoint: EndpointState) -> bool:
        return not work.eval or endpoint.pool in own_pools(work, self._fleet.policy)

    def why_not(self, work: Work, endpoint: EndpointState) -> str:
        return "evals never spill or backfill"


class ServesModel(Check):
    name, about = "model", "serves the model"

    def allows(self, work: Work, endpoint: EndpointState) -> bool:
        group = endpoint.group
        # An endpoint that has not said what it serves is taken to be like the others in its pool.
        models = group.pool.models if group.models is None else group.models
        return models is None or work.model in models

    def why_not(self, work: Work, endpoint: EndpointState) -> str:
        served = list_names(endpoint.group.pool.models or ())
        return f"does not serve {work.model!r}; its models: {served}"

    def refusal(self, work: Work, dropped: Dropped) -> tuple[Reason, str]:
        served = list_names(self._fleet.models(dropped))
        message = f"{_where(work)} does not serve the model {work.model[:200]!r}"
        message += f"; its models: {served}"
        if elsewhere := self._fleet.models(self._fleet.pools).get(work.model):
            message += f". It is served by: {list_names(elsewhere)}"
            if work.eval and work.pool is None:
                message += ", but evals never spill or backfill"
        return "unknown_model", message


class HasFeatures(Check):
    name, about = "features", "has the features that the request needs"

    def allows(self, work: Work, endpoint: EndpointState) -> bool:
        return work.needs <= endpoint.features

    def why_not(self, work: Work, endpoint: EndpointState) -> str:
        return f"lacks the feature {list_names(work.needs - endpoint.features)}"

    def refusal(self, work: Work, dropped: Dropped) -> tuple[Reason, str]:
        causes = (
            f"{pool} lacks {list_names(work.needs - e.features)}" for pool, e in dropped.items()
        )
        message = f"{_where(work)} cannot serve this request to {work.model!r}"
        return "missing_feature", f"{message}: {'; '.join(causes)}"


class Healthy(Check):
    name, about, reads = "health", "is healthy for the model and not draining", "moment"

    def allows(self, work: Work, endpoint: EndpointState) -> bool:
        if endpoint.suspect and work.lane == "batch":  # it can wait for the test
            return False
        return endpoint.up and work.model not in endpoint.outages

    def why_not(self, work: Work, endpoint: EndpointState) -> str:
        return f"every endpoint for {work.model!r} is unhealthy or draining"


class RoomInCache(Check):
    name, about, reads = "cache", "has admitted its run, or has room in its cache", "moment"

    def allows(self, work: Work, endpoint: EndpointState) -> bool:
        if work.lane == "interactive":
            return True
        runs = self._fleet.runs
        run = runs.of(work)
        return (run is None or run.home in (None, endpoint)) and runs.fits(work, endpoint)


class NotKept(Check):
    name, about, reads = "kept", "is not saving up slots for a request of many sequences", "moment"

    def allows(self, work: Work, endpoint: EndpointState) -> bool:
        other = endpoint.kept_for
        return other is None or other is work or (other.lane, work.lane) == ("batch", "interactive")


class LeavesRoom(Check):
    name, about, reads = "room", "is not keeping its last slots for other tenants' calls", "moment"

    def allows(self, work: Work, endpoint: EndpointState) -> bool:
        pool = endpoint.group.pool
        if len(pool.recent_callers) < 2 or work.lane == "batch":
            return True
        slots, calls, own = pool.slots, len(pool.interactive), pool.calls_of[work.tenant]
        room = tuning.ROOM_DEVIATIONS * math.sqrt(calls - own + 1)
        if slots - calls > min(room, slots * tuning.MOST_ROOM):
            return True
        tenants = self._fleet.policy.tenants
        weights = {
            n: tenants[n].weight if n in tenants else 1.0
            for n in {*pool.recent_callers, work.tenant}
        }
        return own < slots * weights[work.tenant] / sum(weights.values())


class NotFailedBefore(Check):
    name, about, reads = "retry", "has not failed this request", "moment"

    def allows(self, work: Work, endpoint: EndpointState) -> bool:
        return endpoint.url not in work.avoid


def built_in_filters(fleet: Fleet) -> list[Check]:
    kinds: tuple[Callable[[Fleet], Check], ...] = (
        LanePools,
        Pin,
        TenantsModel,
        Allowed,
        EvalStaysHome,
        ServesModel,
        HasFeatures,
        RoomInCache,
        NotKept,
        *[LeavesRoom] * (len(fleet.policy.tenants) > 1),
        Healthy,
        NotFailedBefore,
    )
    return [kind(fleet) for kind in kinds]


def _where(work: Work) -> str:
    return f"the {work.lane} lane" if work.pool is None else f"pool {work.pool!r}"
