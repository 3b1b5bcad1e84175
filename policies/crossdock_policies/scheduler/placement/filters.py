"""Where work may run. A new filter is a class here, and an entry in `built_in_filters`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Literal

from crossdock_policies.claim import Claim, Reason
from crossdock_policies.classify import narrowed
from crossdock_policies.fleet.endpoints import EndpointState
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.policy.schema import Policy
from crossdock_policies.scheduler.placement.reservations import reserved
from crossdock_policies.suggest import list_names

Dropped = Mapping[str, EndpointState]
"""For each pool, one endpoint that a filter has dropped."""


def allowed_pools(claim: Claim, policy: Policy) -> frozenset[str] | None:
    tenant = policy.tenants.get(claim.tenant)
    return narrowed(claim.allowed, tenant.pools if tenant else None)


def own_pools(claim: Claim, policy: Policy) -> list[str]:
    """Returns the lane's own pools, or its other pools if the claim may use none of those."""
    if claim.pool is not None:
        return [claim.pool]
    own, others = policy.lanes.pools_of(claim.lane)
    allowed = allowed_pools(claim, policy)
    return own if allowed is None or not allowed.isdisjoint(own) else others


class Check(ABC):
    """A filter, with the words that explain it. `allows` has the signature of a plug-in's."""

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
    def allows(self, claim: Claim, endpoint: EndpointState) -> bool: ...

    def why_not(self, claim: Claim, endpoint: EndpointState) -> str:
        return f"dropped by the filter {self.name}"

    def refusal(self, claim: Claim, dropped: Dropped) -> tuple[Reason, str]:
        """What the caller is told when this filter drops the last pools."""
        return "unavailable", f"the filter {self.name} allows this request on no endpoint"


class LanePools(Check):
    """Keeps work on the pools of its lane."""

    name, about = "lane", "is one of the lane's pools"

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        canary = self._fleet.lanes.canary_of(claim.lane)
        pinned_to_canary = canary is not None and canary.pool == claim.pool == endpoint.pool
        return pinned_to_canary or endpoint.pool in self._fleet.lanes.used_pools(claim.lane)

    def why_not(self, claim: Claim, endpoint: EndpointState) -> str:
        if (canary := self._fleet.lanes.canary_of(claim.lane)) and canary.pool == endpoint.pool:
            return f"the canary: it gets {canary.share * 100:g}% of the work that it can take"
        return f"not a pool of the {claim.lane} lane"


class Pin(Check):
    """Keeps a pinned request on the pool that it names."""

    name, about = "pin", "is the pool that the request names, if it names one"

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        return claim.pool in (None, endpoint.pool)

    def why_not(self, claim: Claim, endpoint: EndpointState) -> str:
        return f"the request is pinned to {claim.pool!r}"

    def refusal(self, claim: Claim, dropped: Dropped) -> tuple[Reason, str]:
        message = f"the {claim.lane} lane has no pool {str(claim.pool)[:80]!r}"
        pools = list_names(self._fleet.visible_pools(dropped, claim.tenant))
        return "unknown_pool", f"{message}; its pools: {pools}"


class Allowed(Check):
    """Keeps work on the pools that its tenant and the matching rules allow."""

    name, about = "allowed", "is in a pool that the tenant and the matching rules allow"

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        pools = allowed_pools(claim, self._fleet.policy)
        return pools is None or endpoint.pool in pools

    def why_not(self, claim: Claim, endpoint: EndpointState) -> str:
        by_rule = claim.allowed is not None and endpoint.pool not in claim.allowed
        return f"{'a rule' if by_rule else f'tenant {claim.tenant}'} does not allow it"

    def refusal(self, claim: Claim, dropped: Dropped) -> tuple[Reason, str]:
        pools = list_names(allowed_pools(claim, self._fleet.policy) or ())
        message = f"the policy does not let this request run in {_where(claim)}"
        return "not_allowed", f"{message}; the pools that it allows: {pools}"


class TenantsModel(Check):
    """Refuses a model that the tenant may not use."""

    name, about = "tenant", "is asked for a model that the tenant may use"

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        models = self._fleet.policy.models_of(claim.tenant)
        return models is None or claim.model in models

    def why_not(self, claim: Claim, endpoint: EndpointState) -> str:
        models = list_names(self._fleet.policy.models_of(claim.tenant) or ())
        return f"tenant {claim.tenant} may not use {claim.model[:200]!r}; its models: {models}"

    def refusal(self, claim: Claim, dropped: Dropped) -> tuple[Reason, str]:
        return "not_allowed", self.why_not(claim, next(iter(dropped.values())))


class EvalStaysHome(Check):
    """Keeps an eval off spill and backfill pools."""

    name, about = "eval", "is one of the lane's own pools, for an eval that names none"

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        return not claim.eval or endpoint.pool in own_pools(claim, self._fleet.policy)

    def why_not(self, claim: Claim, endpoint: EndpointState) -> str:
        return "evals never spill or backfill"


class ServesModel(Check):
    """Drops endpoints that do not serve the model."""

    name, about = "model", "serves the model"

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        group = endpoint.group
        # An endpoint that has not said what it serves is taken to be like the others in its pool.
        models = group.pool.models if group.models is None else group.models
        return models is None or claim.model in models

    def why_not(self, claim: Claim, endpoint: EndpointState) -> str:
        served = list_names(endpoint.group.pool.models or ())
        return f"does not serve {claim.model!r}; its models: {served}"

    def refusal(self, claim: Claim, dropped: Dropped) -> tuple[Reason, str]:
        served = list_names(self._fleet.models(dropped, claim.tenant))
        message = f"{_where(claim)} does not serve the model {claim.model[:200]!r}"
        message += f"; its models: {served}"
        if elsewhere := self._fleet.models(self._fleet.pools, claim.tenant).get(claim.model):
            message += f". It is served by: {list_names(elsewhere)}"
            if claim.eval and claim.pool is None:
                message += ", but evals never spill or backfill"
        return "unknown_model", message


class HasFeatures(Check):
    """Drops endpoints that would ignore or reject one of the request's fields."""

    name, about = "features", "has the features that the request needs"

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        return claim.needs <= endpoint.features

    def why_not(self, claim: Claim, endpoint: EndpointState) -> str:
        return f"lacks the feature {list_names(claim.needs - endpoint.features)}"

    def refusal(self, claim: Claim, dropped: Dropped) -> tuple[Reason, str]:
        causes = (
            f"{pool} lacks {list_names(claim.needs - e.features)}" for pool, e in dropped.items()
        )
        message = f"{_where(claim)} cannot serve this request to {claim.model!r}"
        return "missing_feature", f"{message}: {'; '.join(causes)}"


class Healthy(Check):
    """Drops endpoints that are down, draining or ejected for the model."""

    name, about, reads = "health", "is healthy for the model and not draining", "moment"

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        if endpoint.suspect and claim.lane == "batch":  # it can wait for the probe
            return False
        return endpoint.up and not (
            endpoint.outages and (claim.model, claim.lane) in endpoint.outages
        )

    def why_not(self, claim: Claim, endpoint: EndpointState) -> str:
        return f"every endpoint for {claim.model!r} is unhealthy or draining"


class NotStalled(Check):
    """Diverts a call from a stalled endpoint. It is applied only while another could serve it."""

    name, about, reads = "stalled", "is not stalled", "moment"

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        return not endpoint.stalled


class FitsKvCache(Check):
    """Holds batch work back from an endpoint whose KV cache is full."""

    name, about, reads = "cache", "has admitted its run, or has free KV cache", "moment"

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        return claim.lane == "interactive" or self._fleet.runs.fits(claim, endpoint)


class NotReserved(Check):
    """Drops endpoints whose free slots are reserved for other work."""

    name, about, reads = "reserved", "has a slot that is not reserved for other work", "moment"

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        slots = reserved(endpoint, claim, self._fleet)
        return not slots or endpoint.running + slots < endpoint.limit


def can_finish_stream(claim: Claim, endpoint: EndpointState) -> bool:
    """Whether the endpoint could resume a stream that has begun. Other work can restart."""
    return claim.bound_to is None or (
        claim.bound_to.same_model(endpoint.weights.get(claim.model))
        and endpoint.group.can_resume(claim)
        and (endpoint.url == claim.last_url or not claim.eval)
    )


class CanFinishStream(Check):
    """Keeps a stream that was cut on the model that began it."""

    name, about, reads = "weights", "runs the model that began the stream, if one did", "moment"

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        return can_finish_stream(claim, endpoint)


class NotFailedBefore(Check):
    """Keeps a retry away from the endpoints that have failed it."""

    name, about, reads = "retry", "has not failed this request", "moment"

    def allows(self, claim: Claim, endpoint: EndpointState) -> bool:
        return endpoint.url not in claim.avoid


def built_in_filters(fleet: Fleet) -> list[Check]:
    kinds: tuple[Callable[[Fleet], Check], ...] = (
        LanePools,
        Pin,
        TenantsModel,
        Allowed,
        EvalStaysHome,
        ServesModel,
        HasFeatures,
        FitsKvCache,
        NotReserved,
        Healthy,
        CanFinishStream,
        NotFailedBefore,
    )
    return [kind(fleet) for kind in kinds]


def _where(claim: Claim) -> str:
    return f"the {claim.lane} lane" if claim.pool is None else f"pool {claim.pool!r}"
