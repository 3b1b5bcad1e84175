"""How work passes between waiting and running. Each step appends the actions that it needs."""

from collections.abc import Iterable, Mapping

from crossdock_policies import tuning
from crossdock_policies.claim import Abort, Action, Claim, Start, Via
from crossdock_policies.deadlines.active import ActiveJobs
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.pools import EndpointState, Group, PoolState, Slot
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.fleet.speed import effort
from crossdock_policies.policy.schema import Lane
from crossdock_policies.scheduler.budgets import Budgets
from crossdock_policies.scheduler.fairness import FairQueue
from crossdock_policies.scheduler.flow import Flow
from crossdock_policies.scheduler.placement.placement import Placement
from crossdock_policies.scheduler.waiting_runs import review_run


class Transitions:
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
        job = self._jobs.of(claim)
        endpoint = self.placement.for_canary(claim, job, now)
        if endpoint is None or not fits(claim, endpoint):
            return False
        if (job and job.demand.paused) or self._budgets.exceeded(claim.tenant, now):
            return False
        self._queues[claim.lane].charge(claim, job)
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
                queue.add(claim, reach, self._jobs.of(claim), self._runs.of(claim))
        return moved

    def wait(self, claim: Claim, reach: Reach, now: float, actions: list[Action]) -> None:
        flow = self._queues[claim.lane].add(
            claim, reach, self._jobs.of(claim), self._runs.of(claim)
        )
        # Otherwise the work ahead of it has already found no room.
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
                    break  # rather than hear it from each waiting run
                for flow in queue.in_order():
                    if flow in stuck or (freed is not None and freed not in flow.reach.groups):
                        continue
                    if self.advance(flow, now, actions):
                        break
                    stuck.add(flow)
                else:
                    break
                if freed is not None and not freed.with_room.free:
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
            claim.keep(None)
            return False
        else:
            if claim.run:
                review_run(claim, flow.reach, self._fleet, now)
            endpoint = placement.for_batch(claim, flow.reach, flow.job, now)
            if endpoint is None and flow.job and placement.chain.work_filters:
                flow.claims.move_to_end(claim)  # a filter may treat the next line differently
        if endpoint is not None and claim.sequences > 1 and not fits(claim, endpoint):
            claim.keep(endpoint)  # or smaller work would take each slot as it came free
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
        queue.charge(claim, self._jobs.of(claim))
        self.start(claim, endpoint, now, actions, self.placement.protects(claim, endpoint))

    def start(
        self,
        claim: Claim,
        endpoint: EndpointState,
        now: float,
        actions: list[Action],
        protect: bool = False,
        via: Via | None = None,
    ) -> bool:
        """Returns whether other work was preempted to make room."""
        preempted, more = False, claim.sequences > 1 and endpoint.slots_for(claim) - 1
        while endpoint.running + more >= endpoint.limit and endpoint.preemptible:
            self.preempt(self.placement.victim(endpoint.preemptible, now), now, actions)
            preempted = True
        pool = endpoint.group.pool
        resumable = endpoint.group.can_resume(claim) and not self._is_short(claim, pool)
        claim.slot = endpoint.occupy(claim, now, protect, resumable)
        if claim.run or claim.lane == "batch":
            self._runs.started(claim, endpoint, now)
        if self._budgets.limited:
            self._budgets.reserve(claim)
        claim.has_started, claim.waited = True, claim.waited + now - claim.arrived_at
        if via is None and claim.lane == "batch":
            via = "own" if pool.serves_batch or claim.eval else "backfill"
        elif via is None:
            via = "own" if pool.name in self._fleet.lanes.interactive.pools else "spill"
        claim.via = via
        actions.append(Start(claim, endpoint, via))
        return preempted

    def _is_short(self, claim: Claim, pool: PoolState) -> bool:
        """Whether the work is better sent whole, and restarted if it is cut."""
        if claim.stream or claim.has_started or claim.kept_tokens:
            return False  # after one attempt, the guess has had its chance
        if claim.max_tokens is not None:
            pace = pool.speed(claim.model).line_pace.value or tuning.ASSUMED_TOKEN_SECONDS
            if pace * effort(claim.prompt_tokens, claim.max_tokens) <= tuning.SHORT_SECONDS:
                return True
        job = self._jobs.state_of(claim.job)
        return job is not None and job.has_short_lines(claim.part, pool)

    def preempt(self, slot: Slot, now: float, actions: list[Action]) -> None:
        claim = slot.claim
        slot.endpoint.vacate(claim.slot or slot)  # with the work's other slots
        claim.slot = None
        self._runs.stopped(claim, slot.endpoint)
        if run := self._runs.of(claim):  # it may go wherever there is room now
            self._runs.leave(run)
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
        self._batch.add(claim, self.placement.chain.reach(claim), self._jobs.of(claim), run)
        actions.append(Abort(claim, slot.resumable))


def fits(claim: Claim, endpoint: EndpointState) -> bool:
    staying = endpoint.running - (len(endpoint.preemptible) if claim.lane == "interactive" else 0)
    return staying + endpoint.slots_for(claim) <= max(1, endpoint.limit)
