"""A lane's waiting work, and whose turn it is."""

import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping

from crossdock_policies import tuning
from crossdock_policies.claim import Claim, expected_output
from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.deadlines.rivals import weight_of
from crossdock_policies.fleet.pools import Group
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.fleet.runs import Run
from crossdock_policies.policy.schema import Policy
from crossdock_policies.scheduler.flow import Flow


class FairShares:
    """Start-time fair queueing: whoever has been served least goes next."""

    __slots__ = ("_floor", "_running", "_served", "_usual_cost")

    def __init__(self) -> None:
        self._served: dict[str | None, float] = {}
        self._running: dict[str | None, float] = {}
        """Estimates. They stay out of the floor, which could not come down if they proved high."""
        self._floor = self._usual_cost = 0.0

    def served(self, name: str | None) -> float:
        return max(self._served.get(name, 0.0), self._floor) + self._running.get(name, 0.0)

    def charge(self, name: str | None, estimate: float) -> None:
        before = self._served[name] = max(self._served.get(name, 0.0), self._floor)
        self._running[name] = self._running.get(name, 0.0) + estimate
        self._usual_cost += (estimate - self._usual_cost) * 0.1
        self._floor = max(self._floor, before - tuning.CREDIT_STARTS * self._usual_cost)

    def settle(self, name: str | None, estimate: float, cost: float) -> None:
        if name in self._running:
            self._running[name] = max(0.0, self._running[name] - estimate)
            self._served[name] += cost

    def forget(self, name: str) -> None:
        self._served.pop(name, None)
        self._running.pop(name, None)


class FairQueue:
    def __init__(self, policy: Policy) -> None:
        self.flows: dict[Hashable, Flow] = {}
        self._tenants = FairShares()
        self._jobs: dict[str, FairShares] = {}
        self._starts: Counter[str] = Counter()
        self._next_expiry = math.inf
        self.set_policy(policy)

    def set_policy(self, policy: Policy) -> None:
        self._policy = policy
        self._weights = {name: tenant.weight for name, tenant in policy.tenants.items()}
        self._max_preemptions = policy.lanes.batch.max_preemptions

    def add(self, claim: Claim, reach: Reach, job: JobState | None, run: Run | None) -> Flow:
        run = run if run and (run.home or run.gave_way or run.of_lines) else None
        often_restarted = claim.restarts >= self._max_preemptions
        kind = (reach.key, claim.ttft_p95, claim.sequences > 1, claim.resumes_with)
        key: tuple[object, ...] = (
            kind,
            claim.tenant,
            job and job.demand.id,
            claim.part,
            claim.stream,
            (claim.avoid, claim.only_elsewhere, claim.bound_to),
            often_restarted,
        )
        key += (run, claim.run is None, claim.bound_to and claim.eval and claim.last_url)
        flow = self.flows.get(key)
        if flow is None:
            flow = self.flows[key] = Flow(key, reach, claim.tenant, job, run, OrderedDict())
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
            claim.keep(None)
            del flow.claims[claim]
            if not flow.claims:
                del self.flows[flow.key]

    def in_order(self) -> list[Flow]:
        """Tenants by fair share. In each: admitted runs, jobs at risk, callers, other jobs."""
        flows = list(self.flows.values())
        if len(flows) > 1:
            flows.sort(key=self._place_of)
        return flows

    def _place_of(self, flow: Flow) -> tuple[float, ...]:
        by_deadline = (self._starts[flow.tenant] + 1) % tuning.FAIR_START_EVERY != 0
        served, kind, *rest = self.rank(flow.tenant, flow.job, by_deadline)
        if flow.job is None and flow.run:  # a fair start treats it as a job, so that none starves
            kind = 2 if not by_deadline else -1 if flow.run.home else 0.5
        return served, kind, *rest, flow.head.arrived_at

    def rank(self, tenant: str, job: JobState | None, by_deadline: bool) -> tuple[float, ...]:
        """Lower goes first. With `by_deadline`, deadlines at risk count within the tenant."""
        turn = self._tenants.served(tenant)
        if job is None:
            return turn, 1, 0, 0
        shares = self._jobs.get(tenant)
        served = shares.served(job.demand.id) if shares else 0
        if by_deadline and job.urgent:
            return turn, 0, job.demand.deadline, served
        return turn, 2, 0, served

    def charge(self, claim: Claim, job: JobState | None) -> None:
        """Count a start by its estimated tokens. `settle` corrects the count."""
        self._starts[claim.tenant] += 1
        claim.charged = 1 + claim.prompt_tokens + expected_output(claim.max_tokens)
        claim.charged_weight = weight_of(self._policy, claim.tenant, bool(job and job.urgent))
        self._tenants.charge(claim.tenant, claim.charged / claim.charged_weight)
        if job is not None:
            if claim.tenant not in self._jobs:
                self._jobs[claim.tenant] = FairShares()
            claim.charged_job = job.demand.id
            self._jobs[claim.tenant].charge(claim.charged_job, claim.charged)

    def settle(self, claim: Claim, tokens: float) -> None:
        estimate, claim.charged, weight = claim.charged, 0.0, claim.charged_weight
        self._tenants.settle(claim.tenant, estimate / weight, tokens / weight)
        if claim.charged_job is not None:
            self._jobs[claim.tenant].settle(claim.charged_job, estimate, tokens)

    def forget_job(self, job: JobState) -> None:
        if shares := self._jobs.get(job.demand.tenant):
            shares.forget(job.demand.id)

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
        """How many of each tenant wait."""
        counts: Counter[str] = Counter()
        for flow in self.flows.values():
            if flow.job is None:
                counts[flow.tenant] += len(flow.claims)
        return counts

    def lines(self, free_to_move: bool = False) -> dict[tuple[str, int], int]:
        """How many of each job and part wait. Those tied to one endpoint can fill no other."""
        counts: dict[tuple[str, int], int] = {}
        for flow in self.flows.values():
            if flow.job is not None:
                part = flow.job.demand.id, flow.head.part
                tied = free_to_move and flow.run and flow.run.home
                counts[part] = counts.get(part, 0) + (0 if tied else len(flow.claims))
        return counts

    def slot_shares(self, held: Mapping[str, int], groups: list[Group]) -> dict[str, int]:
        """The slots due to each tenant that holds or awaits some in these groups, rounded up."""
        waiting = [f for f in self.flows.values() if any(g in groups for g in f.reach.groups)]
        urgent = {flow.tenant for flow in waiting if flow.job and flow.job.urgent}
        names = (*held, *(flow.tenant for flow in waiting))
        weights = {name: weight_of(self._policy, name, name in urgent) for name in names}
        each = sum(held.values()) / sum(weights.values())
        return {name: math.ceil(weight * each - 1e-9) for name, weight in weights.items()}

    def crowding_out(self, tenant: str) -> Claim | None:
        """In a full queue, the newest call of a tenant who holds more of it than `tenant` does."""
        counts = self.callers()
        weight = self._weights.get
        hog = max(counts, key=lambda name: counts[name] / weight(name, 1.0), default=tenant)
        mine = (counts[tenant] + 1) / weight(tenant, 1.0)
        if hog == tenant or (counts[hog] - 1) / weight(hog, 1.0) < mine:
            return None
        flows = (flow for flow in self.flows.values() if flow.job is None and flow.tenant == hog)
        return max((next(reversed(flow.claims)) for flow in flows), key=lambda c: c.arrived_at)
