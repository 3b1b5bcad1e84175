"""A lane's waiting work, and whose turn it is."""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping

from crossdock_policies import tuning
from crossdock_policies.claim import Claim, Priority, expected_output, priority
from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.fleet.pools import Group
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.policy.schema import Policy
from crossdock_policies.scheduler.flow import Flow, FlowKey, flow_key


class FairShares:
    """Start-time fair queueing: whoever has been served least goes next."""

    def __init__(self) -> None:
        self._served: dict[str, float] = {}
        self._running: dict[str, float] = {}
        """Estimates for running work. They stay out of `_floor`, which can never fall."""
        self._floor = 0.0
        """The virtual time. An idle tenant or job starts here, so it cannot save up credit."""

    def served(self, name: str) -> float:
        return max(self._served.get(name, 0.0), self._floor) + self._running.get(name, 0.0)

    def charge(self, name: str, estimate: float) -> None:
        before = self._served[name] = max(self._served.get(name, 0.0), self._floor)
        self._running[name] = self._running.get(name, 0.0) + estimate
        self._floor = max(self._floor, before - estimate)

    def settle(self, name: str, estimate: float, cost: float) -> None:
        if name in self._running:
            self._running[name] = max(0.0, self._running[name] - estimate)
            self._served[name] += cost

    def forget(self, name: str) -> None:
        self._served.pop(name, None)
        self._running.pop(name, None)


class FairQueue:
    """One lane's queue. Tenants take turns by weight, and each tenant's work by priority."""

    def __init__(self, policy: Policy) -> None:
        self.flows: dict[FlowKey, Flow] = {}
        self._tenants = FairShares()
        self._jobs: dict[str, FairShares] = defaultdict(FairShares)
        self._starts: Counter[str] = Counter()
        self._next_expiry = math.inf
        self.set_policy(policy)

    def set_policy(self, policy: Policy) -> None:
        self._weight_of = policy.weight_of
        self._max_preemptions = policy.lanes.batch.max_preemptions

    def add(self, claim: Claim, reach: Reach) -> Flow:
        key = flow_key(claim, reach, claim.restarts >= self._max_preemptions)
        flow = self.flows.get(key)
        if flow is None:
            flow = self.flows[key] = Flow(key, reach, claim.tenant, key.job, OrderedDict())
        flow.claims[claim] = None
        if claim.preemptions or claim.kept_tokens:  # it has waited its turn once already
            flow.claims.move_to_end(claim, last=False)
        claim.flow = flow
        if claim.expires_at < self._next_expiry:
            self._next_expiry = claim.expires_at
        return flow

    def remove(self, claim: Claim) -> None:
        flow, claim.flow = claim.flow, None
        if flow is not None:
            claim.gather_slots_on(None)
            del flow.claims[claim]
            if not flow.claims:
                del self.flows[flow.key]

    def in_order(self) -> list[Flow]:
        flows = list(self.flows.values())
        if len(flows) > 1:
            flows.sort(key=self._place_of)
        return flows

    def _place_of(self, flow: Flow) -> tuple[float, ...]:
        claim = flow.head
        level = priority(claim)
        is_fair_start = (self._starts[flow.tenant] + 1) % tuning.FAIR_START_EVERY == 0
        if is_fair_start and level < Priority.BATCH_CALL:
            level = Priority.JOB
        return *self._rank(flow.tenant, level, flow.job), claim.arrived_at

    def rank_job(self, job: JobState, by_deadline: bool) -> tuple[float, ...]:
        """Lower goes first. With `by_deadline`, urgent jobs go first within their tenant."""
        level = Priority.URGENT_JOB if by_deadline and job.urgent else Priority.JOB
        return self._rank(job.demand.tenant, level, job)

    def _rank(self, tenant: str, level: Priority, job: JobState | None) -> tuple[float, ...]:
        # A fallback starts so late that the jobs on it have no turns to spare for each other.
        is_due = job and (level == Priority.URGENT_JOB or job.is_on_fallback)
        deadline = job.demand.deadline if job and is_due else 0.0
        served = self._jobs[tenant].served(job.demand.id) if job else 0.0
        return self._tenants.served(tenant), level, deadline, served

    def charge(self, claim: Claim) -> None:
        """Counts a start by its estimated tokens. `settle` corrects the count."""
        job = claim.job_state
        self._starts[claim.tenant] += 1
        claim.charged = 1 + claim.prompt_tokens + expected_output(claim.max_tokens)
        claim.charged_weight = self._weight_of(claim.tenant, bool(job and job.urgent))
        self._tenants.charge(claim.tenant, claim.charged / claim.charged_weight)
        if job is not None:
            self._jobs[claim.tenant].charge(job.demand.id, claim.charged)

    def settle(self, claim: Claim, tokens: float) -> None:
        estimate, claim.charged, weight = claim.charged, 0.0, claim.charged_weight
        self._tenants.settle(claim.tenant, estimate / weight, tokens / weight)
        if job := claim.job_state:
            self._jobs[claim.tenant].settle(job.demand.id, estimate, tokens)

    def forget_job(self, job: JobState) -> None:
        self._jobs[job.demand.tenant].forget(job.demand.id)

    def extend(self, claim: Claim, expires_at: float) -> None:
        claim.expires_at, self._next_expiry = expires_at, min(self._next_expiry, expires_at)

    def expired(self, now: float) -> list[Claim]:
        if now < self._next_expiry:
            return []
        claims = [c for flow in self.flows.values() if flow.job is None for c in flow.claims]
        later = (claim.expires_at for claim in claims if claim.expires_at > now)
        self._next_expiry = min(later, default=math.inf)
        return [claim for claim in claims if claim.expires_at <= now]

    def callers(self) -> Counter[str]:
        """The number of waiting calls of each tenant."""
        counts: Counter[str] = Counter()
        for flow in self.flows.values():
            if flow.job is None:
                counts[flow.tenant] += len(flow.claims)
        return counts

    def lines(self, free_to_move: bool = False) -> dict[tuple[str, int], int]:
        """The waiting lines by job and part. With `free_to_move`, those tied to no endpoint."""
        counts: dict[tuple[str, int], int] = {}
        for flow in self.flows.values():
            if flow.job is not None:
                part = flow.job.demand.id, flow.head.part
                tied = free_to_move and flow.key.run and flow.key.run.endpoint
                counts[part] = counts.get(part, 0) + (0 if tied else len(flow.claims))
        return counts

    def unadmitted_runs(self) -> int:
        """The waiting calls of agent runs that no endpoint has admitted."""
        heads = ((flow, flow.head.run_state) for flow in self.flows.values() if flow.job is None)
        return sum(len(flow.claims) for flow, run in heads if run and run.endpoint is None)

    def slot_shares(self, held: Mapping[str, int], groups: list[Group]) -> dict[str, int]:
        """The slots due to each tenant that holds or awaits some in these groups, rounded up."""
        waiting = [f for f in self.flows.values() if any(g in groups for g in f.reach.groups)]
        urgent = {flow.tenant for flow in waiting if flow.job and flow.job.urgent}
        names = (*held, *(flow.tenant for flow in waiting))
        weights = {name: self._weight_of(name, name in urgent) for name in names}
        each = sum(held.values()) / sum(weights.values())
        return {name: math.ceil(weight * each - 1e-9) for name, weight in weights.items()}

    def crowding_out(self, tenant: str) -> Claim | None:
        """Returns the call to drop from a full queue so that `tenant` may wait.

        That is the newest call of the tenant that is furthest over its share.
        """
        counts, weight = self.callers(), self._weight_of
        hog = max(counts, key=lambda name: counts[name] / weight(name), default=tenant)
        mine = (counts[tenant] + 1) / weight(tenant)
        if hog == tenant or (counts[hog] - 1) / weight(hog) < mine:
            return None
        flows = (flow for flow in self.flows.values() if flow.job is None and flow.tenant == hog)
        return max((next(reversed(flow.claims)) for flow in flows), key=lambda c: c.arrived_at)
