"""Pools as the scheduler sees them, and their groups of interchangeable endpoints."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from crossdock_policies import capacity, tuning
from crossdock_policies.claim import Claim
from crossdock_policies.fleet.affinity import PrefixIndex
from crossdock_policies.fleet.endpoints import (
    EndpointState,
    Load,
    ModelInLane,
    Outage,
    Slot,
    first_to_end,
)
from crossdock_policies.fleet.load import LoadIndex
from crossdock_policies.fleet.speed import Ratio, Speed
from crossdock_policies.fleet.throttle import Throttle
from crossdock_policies.policy.schema import Pool


class Group:
    """A pool's endpoints that have the same models, features, contexts and weight versions."""

    def __init__(
        self,
        pool: PoolState,
        models: frozenset[str] | None,
        features: frozenset[str],
        out_for: frozenset[ModelInLane],
        contexts: frozenset[tuple[str, int]],
        versions: frozenset[tuple[str, str | None]] = frozenset(),
    ) -> None:
        self.kind = models, features, out_for, contexts, versions
        self._contexts, self._versions = dict(contexts), dict(versions)
        self.pool = pool
        self.models = models
        self.features = features
        self.out_for = out_for
        """The models and lanes that these endpoints should serve, but fail to."""
        self.members: dict[str, EndpointState] = {}
        self.up = self.slots = 0
        self.with_free_slots: LoadIndex[EndpointState] = LoadIndex()
        self.prefixes: PrefixIndex[EndpointState] = PrefixIndex()

    def context(self, model: str) -> int | None:
        return self.pool.settings.context or self._contexts.get(model)

    def has_revision(self, claim: Claim) -> bool:
        revision = self.pool.settings.revision or self._versions.get(claim.model)
        return claim.revision in (None, revision)

    def can_resume(self, claim: Claim) -> bool:
        if claim.revision and not self.pool.settings.revision:
            return False  # An attempt that is cut never says which weight version wrote it.
        return not claim.resumes_with.isdisjoint(self.features)

    def must_protect(self, claim: Claim) -> bool:
        """An eval or a stream cannot restart, so it must be resumed or else left to run."""
        return claim.lane == "batch" and (claim.eval or claim.stream) and not self.can_resume(claim)

    def add(self, endpoint: EndpointState, up: bool, limit: int) -> None:
        endpoint.group, endpoint.up, endpoint.limit = self, up, limit
        self.members[endpoint.url] = endpoint
        if up:
            for total in (self, self.pool):
                total.up += 1
                total.slots += limit
            self.with_free_slots.add(endpoint, endpoint.running, limit)

    def remove(self, endpoint: EndpointState) -> None:
        del self.members[endpoint.url]
        if endpoint.up:
            for total in (self, self.pool):
                total.up -= 1
                total.slots -= endpoint.limit
            self.with_free_slots.remove(endpoint, endpoint.running, endpoint.limit)
        endpoint.up = False


class PoolState:
    """A pool's endpoints, load and measured speeds."""

    def __init__(self, name: str, settings: Pool) -> None:
        self.name = name
        self.settings = settings
        self.serves_chat = self.serves_batch = False
        """Whether it is one of that lane's own pools, or for chat its canary."""
        self.groups: dict[tuple[object, ...], Group] = {}
        self.up = self.slots = 0
        """The totals of its groups."""
        self.load = Load()
        self.calls_of: defaultdict[str, int] = defaultdict(int)
        """The interactive slots of each tenant."""
        self.recent_callers: dict[str, float] = {}
        """Each tenant that has called lately, with the seconds for which that still counts."""
        self.throttle = Throttle()
        self.deadline_at_risk = False
        self._spare = Ratio()
        self.speeds: dict[str, Speed] = {}

    def may_have(self, revision: str | None) -> bool:
        return revision is None or self.settings.revision in (None, revision)

    @property
    def metered(self) -> bool:
        return self.settings.metered

    @property
    def spare(self) -> float:
        """The share of its slots that batch work could use lately."""
        return 1.0 if self._spare.value is None else self._spare.value

    @property
    def yields_to_chat(self) -> bool:
        """Whether calls preempt batch work here. A spilled call does not, in a batch pool."""
        return self.serves_chat or not self.serves_batch

    def endpoints(self) -> Iterator[EndpointState]:
        return (endpoint for group in self.groups.values() for endpoint in group.members.values())

    def running_work(self) -> Iterator[Slot]:
        return (slot for endpoint in self.endpoints() for slot in endpoint.slots)

    def count_call(self, tenant: str, slots: int) -> None:
        self.calls_of[tenant] += slots
        self.recent_callers[tenant] = tuning.IDLE_SECONDS

    @property
    def models(self) -> frozenset[str] | None:
        """The models that it serves, or None until the policy or an endpoint has said."""
        known = [group.models for group in self.groups.values() if group.models is not None]
        if self.settings.models is None and not known:
            return None
        return frozenset(self.settings.models or ()).union(*known)

    def outage(self, kind: Claim) -> Outage | None:
        """The outage that may end first, among the endpoints that are ejected for such work."""
        key = kind.model, kind.lane
        groups = (group for group in self.groups.values() if key in group.out_for)
        outages = (e.outages[key] for group in groups for e in group.members.values())
        return first_to_end(outages)

    def speed(self, model: str) -> Speed:
        speed = self.speeds.get(model)
        if speed is None:
            if len(self.speeds) >= capacity.MAX_TABLE_ENTRIES:
                self.speeds.clear()
            speed = self.speeds[model] = Speed()
        return speed

    def batch_allowance(self, protected: bool = False) -> int:
        """The max slots that batch work, or `protected` batch work, may hold here now."""
        slots, calls = self.slots, self.load.interactive
        if not self.serves_chat:
            return math.ceil(max(self.throttle.fraction, tuning.GUEST_SHARE) * slots)
        free = slots - calls - int(math.sqrt(calls) * tuning.HEADROOM_DEVIATIONS)
        allowed = max(0, min(free, int(self.throttle.fraction * slots + 0.5)))
        if allowed < slots and (self.serves_batch or not calls):
            allowed = max(allowed, min(self.up, slots))
        if not protected:
            return allowed
        share = 1 - tuning.MINORITY_SHARE if self.serves_batch else tuning.MINORITY_SHARE
        return min(allowed, max(1, int(slots * share)))

    def admits_batch(self, protected: bool = False) -> bool:
        if not self.serves_chat:
            return self.throttle.fraction == 1 or self.load.batch < self.batch_allowance()
        return self.load.batch < self.batch_allowance() and (
            not protected or self.load.protected < self.batch_allowance(protected)
        )

    def note_second(self, now: float) -> None:
        self.throttle.reset_if_idle(now)
        self.recent_callers = {
            name: left if self.calls_of[name] else left - 1
            for name, left in self.recent_callers.items()
            if left > 0
        }
        if slots := self.slots:
            spare = min(slots - self.load.interactive, self.batch_allowance())
            self._spare.add(max(0, spare) / slots)

    def marginal_cost(self, model: str) -> float | None:
        """The dollars that a million more tokens would cost, or None when that is not known."""
        if not self.metered:
            return 0.0
        speed = self.speeds.get(model) or Speed()
        if (price := self.settings.usd_per_million_tokens) is not None:
            output = speed.output_share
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
