"""The one scheduler: a pure state machine that the router and the simulator both drive.

Events go in, and the actions that come out must be carried out in order.
"""

from collections.abc import Mapping, Sequence

from crossdock_policies.deadlines.active import Jobs
from crossdock_policies.deadlines.demand import Forecast, JobDemand, JobPlan
from crossdock_policies.deadlines.leasing import wanted_lines
from crossdock_policies.fleet.fleet import EndpointStatus, Fleet
from crossdock_policies.fleet.groups import Endpoint, Group
from crossdock_policies.fleet.reach import Route, Routes
from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.scheduler import admission
from crossdock_policies.scheduler.budgets import TokenLimits
from crossdock_policies.scheduler.claim import Claim
from crossdock_policies.scheduler.fairness import FairQueue, Flow
from crossdock_policies.scheduler.placement import Placement
from crossdock_policies.scheduler.running import note_first_token, note_success, occupy, vacate
from crossdock_policies.scheduler.snapshot import (
    Snapshot,
    endpoints_for_callers,
    slot_demand,
    take_snapshot,
)
from crossdock_policies.work import Abort, Action, Refuse, Start, Work


class Scheduler:
    def __init__(self, policy: Policy, now: float) -> None:
        self._lanes = policy.lanes
        self._fleet = Fleet(policy)
        self._routes = Routes(policy, self._fleet)
        self._placement = Placement(policy)
        self._limits = TokenLimits(policy, now)
        self._jobs = Jobs(self._fleet, self._routes, self._limits)
        self._chat, self._batch = FairQueue(policy), FairQueue(policy)
        self._queues: dict[Lane, FairQueue] = {"interactive": self._chat, "batch": self._batch}
        self._claims: dict[Work, Claim] = {}
        self._tended_at = now

    # Events of work.

    def arrived(self, work: Work, now: float) -> Sequence[Action]:
        actions: list[Action] = []
        if work in self._claims:
            actions += self.finished(work, now, ok=False)
        route = self._routes.find((work.lane, work.model, work.needs, work.pool, work.eval))
        claim = self._claims[work] = Claim(work, now)
        if work.job is not None:
            self._jobs.catch_up(now)
            self._wait(claim, route, now, actions)
        elif work.lane == "batch":
            self._admit(claim, route, now, actions)
        elif self._limits.budgets and (exceeded := self._limits.exceeded(work.tenant, now)):
            self._refuse(Refuse(work, "token_limit", *exceeded), actions)
        elif endpoint := self._placement.for_call(claim, route, now):
            if self._start(claim, endpoint, now, actions):
                self._dispatch(now, actions)
        else:
            self._admit(claim, route, now, actions)
        return actions

    def first_token(self, work: Work, now: float) -> None:
        claim = self._claims.get(work)
        if claim is not None and claim.endpoint is not None and claim.first_token_at is None:
            note_first_token(claim, claim.endpoint, self._lanes.interactive, now)

    def finished(
        self,
        work: Work,
        now: float,
        prompt_tokens: int = 0,
        completion_tokens: int = 0,
        ok: bool = True,
    ) -> Sequence[Action]:
        """Running or waiting work has ended. Work that is not held is ignored."""
        claim = self._claims.pop(work, None)
        if claim is None:
            return ()
        endpoint = claim.endpoint
        if endpoint is None:
            self._queues[work.lane].remove(claim)
            return ()
        tokens = prompt_tokens + completion_tokens
        if ok and tokens:
            lane = self._lanes.interactive
            note_success(claim, endpoint, lane, prompt_tokens, completion_tokens, now)
            if work.job is not None and (job := self._jobs.active.get(work.job)):
                seconds = max(0.0, now - claim.started_at)
                job.record(work.part, endpoint.pool, seconds, completion_tokens)
        vacate(claim, endpoint)
        if claim.charged and tokens:
            self._queues[work.lane].settle(claim, tokens)
        if self._limits.budgets:
            self._limits.settle(claim, tokens, now)
        if not self._chat.flows and not self._batch.flows:
            return ()
        return self._dispatch(now, [], endpoint.group)

    # Events of jobs.

    def job_changed(self, demand: JobDemand, now: float) -> Sequence[Action]:
        if not self._jobs.update(demand, now):
            return ()
        for flow in self._flows_of(demand.id):
            flow.job = self._jobs.active[demand.id]
        return self._dispatch(now, [])

    def job_removed(self, job_id: str, now: float) -> Sequence[Action]:
        """Drops the job's waiting lines. Its running lines hold their slots until they finish."""
        self._jobs.remove(job_id)
        self._batch.forget_job(job_id)
        for flow in self._flows_of(job_id):
            for claim in list(flow.claims):
                self.finished(claim.work, now)
        return ()

    # Events of the fleet and the policy.

    def set_policy(self, policy: Policy, now: float) -> Sequence[Action]:
        self._placement = Placement(policy)  # first, because a plug-in may fail to load
        self._lanes = policy.lanes
        self._routes.policy = policy
        for part in (self._fleet, self._limits, self._chat, self._batch):
            part.set_policy(policy)
        return self._fleet_changed(now)

    def endpoint_changed(self, status: EndpointStatus, now: float) -> Sequence[Action]:
        self._fleet.update(status)
        return self._fleet_changed(now)

    def endpoint_removed(self, pool: str, url: str, now: float) -> Sequence[Action]:
        self._fleet.remove(pool, url)
        return self._fleet_changed(now)

    def set_shares(
        self, shares: Mapping[tuple[str, str], int] | None, now: float
    ) -> Sequence[Action]:
        """This replica's slots on each endpoint: none where it is left out, all with None."""
        self._fleet.set_shares(shares)
        actions: list[Action] = []
        for endpoint in self._fleet.endpoints.values():
            while endpoint.up and endpoint.running > endpoint.limit and endpoint.preemptible:
                self._preempt(self._placement.victim_on(endpoint), now, actions)
        return self._dispatch(now, actions)

    def set_tenant_usage(
        self, usage: Mapping[str, tuple[int, int]], now: float
    ) -> Sequence[Action]:
        self._limits.set_usage(usage, now)
        return self._dispatch(now, [])

    def tick(self, now: float) -> Sequence[Action]:
        actions: list[Action] = []
        if abs(now - self._tended_at) >= 1:
            self._tend(now, actions)
        self._jobs.tick(now)
        for queue in self._queues.values():
            for claim in queue.expired(now):
                limit = self._limits.exceeded(claim.work.tenant, now)
                self._refuse(admission.timed_out(claim, limit and limit[0], now), actions)
        return self._dispatch(now, actions)

    # Queries.

    def wanted_lines(self, now: float) -> list[tuple[str, int, int]]:
        """The job, part and number of the lines to lease next, best first."""
        self._jobs.catch_up(now)
        jobs = self._jobs.active.values()
        return wanted_lines(jobs, self._routes, self._batch, self._limits, now)

    def check_job(self, demand: JobDemand, now: float) -> JobPlan:
        return self._jobs.check(demand, now)

    def forecasts(self, now: float) -> dict[str, Forecast]:
        return {name: outlook.forecast for name, outlook in self._jobs.plan(now).outlooks.items()}

    def needed_endpoints(self, now: float) -> dict[str, float]:
        for_jobs = self._jobs.plan(now).needed_endpoints
        for_callers = endpoints_for_callers(self._fleet, self._queues)
        return {pool: needed + for_jobs.get(pool, 0.0) for pool, needed in for_callers.items()}

    def demand(self) -> dict[tuple[str, str], tuple[int, int]]:
        """Interactive demand is the peak since the last call, so that short calls are seen."""
        return slot_demand(self._fleet, self._routes, self._queues, self._jobs.active.values())

    def models(self) -> dict[str, list[str]]:
        """Each model that a lane can reach, with its pools."""
        return self._routes.models(self._lanes.used_pools())

    def snapshot(self, now: float) -> Snapshot:
        return take_snapshot(self._fleet, self._queues, self._placement.plugins.errors)

    # Transitions.

    def _admit(self, claim: Claim, route: Route, now: float, actions: list[Action]) -> None:
        """Spill, queue or refuse a caller."""
        work, queue = claim.work, self._queues[claim.work.lane]
        if refusal := admission.hopeless(work, route, self._placement.plugins):
            self._refuse(refusal, actions)
            return
        lane = self._lanes.batch if work.lane == "batch" else self._lanes.interactive
        patience = admission.patience(work, lane)
        claim.expires_at = now + patience
        wait = None if work.lane == "batch" else admission.predict_wait(claim, route, queue, now)
        self._wait(claim, route, now, actions)
        if claim.flow is None:
            return
        if wait is not None and wait > patience:
            cause = f"the wait for a slot would be about {wait:.1f} s"
            self._refuse(admission.overloaded(work, cause, wait - patience), actions)
        elif queue.callers > lane.max_queue:
            loser = queue.crowding_out(work.tenant) or claim
            cause = f"{queue.callers - 1} calls are already waiting"
            self._refuse(admission.overloaded(loser.work, cause, wait), actions)

    def _wait(self, claim: Claim, route: Route, now: float, actions: list[Action]) -> None:
        flow = self._queues[claim.work.lane].add(claim, route, self._jobs.of(claim.work))
        # Otherwise the work ahead of it has already found no room.
        if len(flow.claims) == 1 or claim.work.lane == "interactive":
            self._advance(flow, now, actions)

    def _dispatch(
        self, now: float, actions: list[Action], freed: Group | None = None
    ) -> list[Action]:
        """Start all the waiting work that can start; with `freed`, only what that group serves."""
        if self._batch.lines:
            self._jobs.catch_up(now)
        for queue in self._queues.values():
            stuck: set[Flow] = set()
            while queue.flows:
                for flow in queue.in_order():
                    if flow in stuck or (freed is not None and freed not in flow.route.groups):
                        continue
                    if self._advance(flow, now, actions):
                        break
                    stuck.add(flow)
                else:
                    break
                if freed is not None and not freed.free:
                    return actions
        return actions

    def _advance(self, flow: Flow, now: float, actions: list[Action]) -> bool:
        """Start the first work of `flow` if it can start."""
        claim, placement = flow.head, self._placement
        if claim.work.lane == "interactive":
            endpoint = placement.for_call(claim, flow.route, now)
            endpoint = endpoint or placement.for_spill(claim, flow.route, now)
        elif (flow.job and flow.job.demand.paused) or self._limits.exceeded(flow.tenant, now):
            return False
        else:
            endpoint = placement.for_batch(claim, flow.route, flow.job, now)
            if endpoint is None and flow.job and placement.plugins.filters:
                flow.claims.move_to_end(claim)  # a filter may treat the next line differently
        if endpoint is None:
            return False
        queue = self._queues[claim.work.lane]
        queue.remove(claim)
        queue.charge(claim)
        self._start(claim, endpoint, now, actions, placement.protects(claim, flow.job, endpoint))
        return True

    def _start(
        self,
        claim: Claim,
        endpoint: Endpoint,
        now: float,
        actions: list[Action],
        protect: bool = False,
    ) -> bool:
        """Returns whether other work was preempted to make room."""
        preempted = False
        while endpoint.running >= endpoint.limit and endpoint.preemptible:
            self._preempt(self._placement.victim_on(endpoint), now, actions)
            preempted = True
        occupy(claim, endpoint, now, protect)
        if self._limits.budgets:
            self._limits.reserve(claim)
        actions.append(Start(claim.work, endpoint, claim.via))
        return preempted

    def _preempt(self, claim: Claim, now: float, actions: list[Action]) -> None:
        work = claim.work
        if claim.endpoint is not None:
            vacate(claim, claim.endpoint)
        self._batch.settle(claim, 0)
        self._limits.settle(claim, 0, now)
        work.preemptions += 1
        claim.expires_at += max(0.0, now - claim.started_at)  # running was not waiting
        route = self._routes.find((work.lane, work.model, work.needs, work.pool, work.eval))
        self._batch.add(claim, route, self._jobs.of(work))
        actions.append(Abort(work))

    def _refuse(self, refusal: Refuse, actions: list[Action]) -> None:
        self._queues[refusal.work.lane].remove(self._claims.pop(refusal.work))
        actions.append(refusal)

    def _fleet_changed(self, now: float) -> list[Action]:
        actions: list[Action] = []
        reshaped = self._routes.refresh()
        self._jobs.outdate()
        plugins = self._placement.plugins
        for flow in [*self._chat.flows.values(), *self._batch.flows.values()]:
            if reshaped:
                flow.route = self._routes.find(flow.route.key)
            while flow.job is None and flow.claims:
                refusal = admission.hopeless(flow.head.work, flow.route, plugins)
                if refusal is None:
                    break
                self._refuse(refusal, actions)
        return self._dispatch(now, actions)

    def _tend(self, now: float, actions: list[Action]) -> None:
        elapsed, self._tended_at = min(abs(now - self._tended_at), 60.0), now
        self._fleet.forget_drained()
        for pool in self._fleet.pools.values():
            pool.throttle.relax(elapsed, now)
            pool.note_spare()
            if pool.throttle.must_shed:
                pool.throttle.must_shed = False
                while pool.preemptible and pool.batch > pool.batch_allowance():
                    self._preempt(next(reversed(pool.preemptible)), now, actions)

    def _flows_of(self, job_id: str) -> list[Flow]:
        return [f for f in self._batch.flows.values() if f.job and f.job.demand.id == job_id]
