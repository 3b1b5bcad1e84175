"""How work passes between waiting and running. Each step appends the actions that it needs."""

from collections.abc import Iterable, Mapping

from crossdock_policies import tuning
from crossdock_policies.claim import Abort, Action, Claim, Priority, Start, Via
from crossdock_policies.deadlines.active import ActiveJobs
from crossdock_policies.fleet.endpoints import EndpointState, Slot
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.pools import Group, PoolState
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.fleet.speed import effort
from crossdock_policies.policy.schema import Lane
from crossdock_policies.scheduler.budgets import Budgets
from crossdock_policies.scheduler.fairness import FairQueue
from crossdock_policies.scheduler.flow import Flow
from crossdock_policies.scheduler.placement.placement import Placement
from crossdock_policies.scheduler.preemption import has_slots_for, reclaim
from crossdock_policies.scheduler.waiting_runs import review_run


class Transitions:
    """Starts, queues and preempts claims."""

    def __init__(
        self,
        fleet: Fleet,
        placement: Placement,
        jobs: ActiveJobs,
        budgets: Budgets,
        queues: Mapping[Lane, FairQueue],
    ) -> None:
        self.placement = placement
        self._fleet, self._runs = fleet, fleet.runs
        self._jobs, self._budgets = jobs, budgets
        self._queues, self._batch = queues, queues["batch"]

    def start_on_canary(self, claim: Claim, now: float, actions: list[Action]) -> bool:
        job, endpoint = claim.job_state, self.placement.for_canary(claim, now)
        if endpoint is None or not has_slots_for(claim, endpoint):
            return False
        if (job and job.demand.paused) or self._budgets.exceeded(claim.tenant, now):
            return False
        self._queues[claim.lane].charge(claim)
        if self.start(claim, endpoint, now, actions, via="canary"):
            self.dispatch(now, actions)
        return True

    def refile(self, claims: Iterable[Claim]) -> bool:
        """Moves waiting work whose size, as now known, fits other pools. Says whether any moved."""
        moved = False
        for claim in claims:
            reach = self.placement.chain.reach(claim)
            if claim.flow and reach.key != claim.flow.reach.key:
                queue, moved = self._queues[claim.lane], True
                queue.remove(claim)
                queue.add(claim, reach)
        return moved

    def wait(self, claim: Claim, reach: Reach, now: float, actions: list[Action]) -> None:
        flow = self._queues[claim.lane].add(claim, reach)
        # Otherwise the work ahead of it has already found no slot.
        if len(flow.claims) == 1 or claim.lane == "interactive":
            self.advance(flow, now, actions)

    def dispatch(
        self, now: float, actions: list[Action], freed: Group | None = None
    ) -> list[Action]:
        """Start all the waiting work that can start; with `freed`, only what that group serves."""
        if self._batch.flows:
            self._jobs.catch_up(now)
        for queue in self._queues.values():
            stuck: set[Flow] = set()
            while queue.flows:
                if freed and queue is self._batch and not self.placement.has_batch_room(freed):
                    break  # this saves trying every waiting run in turn
                for flow in queue.in_order():
                    if flow in stuck or (freed is not None and freed not in flow.reach.groups):
                        continue
                    if self.advance(flow, now, actions):
                        break
                    stuck.add(flow)
                else:
                    break
                if freed is not None and not freed.with_free_slots.free:
                    return actions
        return actions

    def advance(self, flow: Flow, now: float, actions: list[Action]) -> bool:
        """Start the first work of `flow` if it can start. False if nothing has changed."""
        claim, placement = flow.head, self.placement
        if len(flow.reach.contexts) > 1 and self.refile([claim]):
            return True
        if claim.lane == "interactive":
            endpoint = placement.for_call(claim, flow.reach, now)
            endpoint = endpoint or placement.for_spill(claim, flow.reach, now)
        elif (flow.job and flow.job.demand.paused) or self._budgets.exceeded(flow.tenant, now):
            claim.gather_slots_on(None)
            return False
        else:
            if claim.run:
                review_run(claim, flow.reach, self._fleet, now)
            endpoint = placement.for_batch(claim, flow.reach, now)
            if endpoint is None and flow.job and placement.chain.work_filters:
                flow.claims.move_to_end(claim)  # a filter may treat the next line differently
        if endpoint is not None and claim.sequences > 1 and not has_slots_for(claim, endpoint):
            claim.gather_slots_on(endpoint)  # or smaller work would take each slot as it came free
            return False
        if endpoint is None:
            return False
        self.start_waiting(claim, endpoint, now, actions)
        return True

    def start_waiting(
        self, claim: Claim, endpoint: EndpointState, now: float, actions: list[Action]
    ) -> None:
        queue = self._queues[claim.lane]
        queue.remove(claim)
        queue.charge(claim)
        self.start(claim, endpoint, now, actions)

    def start(
        self,
        claim: Claim,
        endpoint: EndpointState,
        now: float,
        actions: list[Action],
        via: Via | None = None,
    ) -> bool:
        """Returns whether other work was preempted to free its slots."""
        pool, victims = endpoint.group.pool, []
        if (missing := endpoint.running + endpoint.slots_for(claim) - endpoint.limit) > 0:
            victims = reclaim(endpoint, missing, 0, Priority.INTERACTIVE, now)
            self.preempt(victims, now, actions)
        protected = claim.lane == "batch" and self.placement.protects(claim, endpoint)
        resumable = endpoint.group.can_resume(claim) and not self._is_short(claim, pool)
        claim.slot = endpoint.occupy(claim, now, protected, resumable)
        if claim.run_state:
            self._runs.started(claim, claim.run_state, endpoint, now)
        if self._budgets.limited:
            self._budgets.reserve(claim)
        claim.has_started, claim.waited = True, claim.waited + now - claim.arrived_at
        if via is None and claim.lane == "batch":
            via = "own" if pool.serves_batch or claim.eval else "backfill"
        elif via is None:
            via = "own" if pool.name in self._fleet.lanes.interactive.pools else "spill"
        claim.via = via
        actions.append(Start(claim, endpoint, via))
        return bool(victims)

    def _is_short(self, claim: Claim, pool: PoolState) -> bool:
        """Whether the work is better sent whole, and restarted if it is cut."""
        if claim.stream or claim.has_started or claim.kept_tokens:
            return False  # it was cut once, so it may well be longer than predicted
        short_seconds = self._fleet.timings.short_seconds
        if claim.max_tokens is not None:
            pace = pool.speed(claim.model).line_pace.value or tuning.ASSUMED_TOKEN_SECONDS
            if pace * effort(claim.prompt_tokens, claim.max_tokens) <= short_seconds:
                return True
        job = claim.job_state
        return job is not None and job.has_short_lines(claim.part, pool, short_seconds)

    def preempt(self, slots: Iterable[Slot], now: float, actions: list[Action]) -> None:
        for slot in slots:
            claim = slot.claim
            slot.endpoint.vacate(slot)
            claim.slot = None
            if claim.run_state:  # it may go wherever a slot is free now
                self._runs.leave(claim.run_state)
            self._batch.settle(claim, 0)
            self._budgets.settle(claim, 0, 0, now)
            claim.preemptions += 1
            ran = max(0.0, now - slot.started_at)
            if slot.resumable and slot.first_token_at is not None:
                claim.kept_seconds += ran
                claim.expires_at = max(claim.expires_at, now + self._fleet.lanes.batch.max_wait)
            else:
                claim.restarts += 1
                claim.expires_at += ran  # running was not waiting
            claim.job_state = self._jobs.of(claim)
            self._batch.add(claim, self.placement.chain.reach(claim))
            actions.append(Abort(claim, slot.resumable))
