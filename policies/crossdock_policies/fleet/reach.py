"""Which pools can serve a kind of work, whatever their health and load."""

from typing import Literal, NamedTuple

import msgspec

from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.groups import Group
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.suggest import list_names
from crossdock_policies.work import ENGINE_FEATURES, Reason

RouteKey = tuple[Lane, str, frozenset[str], str | None, bool]
"""Lane, model, needed features, pinned pool, and whether the work is an eval."""

_MOST_ROUTES = 4096


class Fit(NamedTuple):
    verdict: Literal["serves", "unknown", "no_model", "no_feature"]
    groups: list[Group]
    missing: frozenset[str] = frozenset()


class Route(msgspec.Struct, eq=False):
    key: RouteKey
    own_pools: list[PoolState] = []
    other_pools: list[PoolState] = []
    """Spill or backfill pools."""
    groups: list[Group] = []
    """All of the three lists below."""
    own: list[Group] = []
    other: list[Group] = []
    metered: list[Group] = []
    """Groups, own or other, where work costs money. The two lists above leave them out."""
    refusal: tuple[Reason, str] | None = None
    """Set when it is certain that no pool can serve the work."""
    doubt: tuple[Reason, str] | None = None
    """Set when only a spill or backfill pool that has never answered might serve it."""


def fit(pool: PoolState, model: str, needs: frozenset[str]) -> Fit:
    groups = list(pool.groups.values())
    listing = [group for group in groups if group.models is not None and model in group.models]
    unlisted = [group for group in groups if group.models is None]
    if not groups:  # scaled to zero, so only the policy can speak for it
        settings = pool.settings
        if settings.models is not None and model not in settings.models:
            return Fit("no_model", [])
        missing = needs - ENGINE_FEATURES - set(settings.features)
        missing |= {need for need in needs if f"-{need}" in settings.features}
        if missing:
            return Fit("no_feature", [], missing)
        return Fit("unknown" if settings.models is None else "serves", [])
    if not listing and len(unlisted) < len(groups):
        return Fit("no_model", [])
    able = [group for group in listing + unlisted if needs <= group.features]
    if not able:
        return Fit("no_feature", [], needs - (listing + unlisted)[0].features)
    return Fit("serves" if listing else "unknown", able)


class Routes:
    def __init__(self, policy: Policy, fleet: Fleet) -> None:
        self.policy = policy
        self._fleet = fleet
        self._known: dict[RouteKey, Route] = {}
        self._shape = fleet.shape

    def refresh(self) -> bool:
        """Forget the routes if the fleet has changed shape, and say whether it has."""
        if self._shape == self._fleet.shape:
            return False
        self._shape = self._fleet.shape
        self._known.clear()
        return True

    def find(self, key: RouteKey) -> Route:
        route = self._known.get(key)
        if route is None:
            route = self._build(key)
            if route.refusal is None and route.doubt is None:  # typos are not worth memory
                if len(self._known) >= _MOST_ROUTES:
                    self._known.clear()
                self._known[key] = route
        return route

    def models(self, pools: list[str]) -> dict[str, list[str]]:
        """Each model that these pools are known to serve, with the pools that do."""
        served: dict[str, list[str]] = {}
        for name in pools:
            pool = self._fleet.pools[name]
            listed = [group.models or () for group in pool.groups.values()]
            for model in sorted(set(pool.settings.models or ()).union(*listed)):
                served.setdefault(model, []).append(name)
        return served

    def _build(self, key: RouteKey) -> Route:
        lane, model, needs, pin, is_eval = key
        own, others = self.policy.lanes.pools_of(lane)
        if pin is not None:
            if pin not in own + others:
                message = f"the {lane} lane has no pool {pin[:80]!r}; its pools: "
                return Route(key, refusal=("unknown_pool", message + list_names(own + others)))
            own, others = [pin], []
        elif is_eval:
            others = []
        fits = {name: fit(self._fleet.pools[name], model, needs) for name in own + others}
        serving = [name for name in fits if fits[name].verdict == "serves"]
        possible = [name for name in fits if fits[name].verdict in ("serves", "unknown")]
        if not possible:
            return Route(key, refusal=self._refusal(key, fits))
        route = Route(key)
        if not serving and possible[0] not in own:
            route.doubt = self._refusal(key, fits)
        for name in (serving or possible)[:1] if is_eval else possible:
            pool, groups = self._fleet.pools[name], fits[name].groups
            (route.own_pools if name in own else route.other_pools).append(pool)
            route.groups += groups
            tier = route.metered if pool.metered else route.own if name in own else route.other
            tier += groups
        return route

    def _refusal(self, key: RouteKey, fits: dict[str, Fit]) -> tuple[Reason, str]:
        lane, model, _, pin, is_eval = key
        where = f"the {lane} lane" if pin is None else f"pool {pin!r}"
        if lacking := [f"{n} lacks {list_names(f.missing)}" for n, f in fits.items() if f.missing]:
            causes = "; ".join(lacking)
            return "missing_feature", f"{where} cannot serve this request to {model!r}: {causes}"
        served = list_names(self.models(list(fits)))
        message = f"{where} does not serve the model {model[:200]!r}; its models: {served}"
        if elsewhere := self.models(list(self._fleet.pools)).get(model):
            message += f". It is served by: {list_names(elsewhere)}"
            if is_eval and pin is None:
                message += ", but evals never spill or backfill"
        return "unknown_model", message
