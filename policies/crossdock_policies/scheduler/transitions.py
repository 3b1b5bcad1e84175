"""How work passes between waiting and running. Each step appends the actions that it needs."""

import math
from collections.abc import Iterable, Mapping

from crossdock_policies.deadlines.active import ActiveJobs
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.pools import EndpointState, Group, Slot
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.policy.schema import Lane
from crossdock_policies.scheduler.budgets import Budgets
from crossdock_policies.scheduler.claim import Claim, Flow
from crossdock_policies.scheduler.fairness import FairQueue
from crossdock_policies.scheduler.placement.placement import Placement
from crossdock_policies.scheduler.waiting_runs import review_run
from crossdock_policies.work import Abort, Action, Start, Via, Work


class Transitions:
    def __init__(
        self,
        fleet: Fleet,
        placement: Placement,
        jobs: ActiveJobs,
        budgets: Budgets,
        queues: Mapping[Lane, FairQueue],
        claims: Mapping[Work, Claim],
    ) -> None:
        self.placement = placement
        self._fleet, self._runs = fleet, fleet.runs
        self._jobs, self._budgets = jobs, budgets
        self._queues, self._batch = queues, queues["batch"]
        self._claims = claims

    def start_on_canary(self, claim: Claim, now: float, actions: list[Action]) -> bool:
        work, job = claim.work, self._jobs.of(claim.work)
        endpoint = self.placement.for_canary(claim, job, now)
        if endpoint is None or not fits(work, endpoint):
            return False
        if (job and job.demand.paused) or self._budgets.exceeded(work.tenant, now):
            return False
        self._queues[work.lane].charge(claim, job)
        if self.start(claim, endpoint, now, actions, via="canary"):
            self.dispatch(now, actions)
        return True

    def refile(self, claims: Iterable[Claim]) -> bool:
        """Moves waiting work whose size, as now known, fits other pools. Says whether any moved."""
        moved = False
        for claim in claims:
            work, reach = claim.work, self.placement.chain.reach(claim.work)
            if claim.flow and reach.key != claim.flow.reach.key:
                queue, moved = self._queues[work.lane], True
                queue.remove(claim)
                queue.add(claim, reach, self._jobs.of(work), self._runs.of(work))
        return moved

    def wait(self, claim: Claim, reach: Reach, now: float, actions: list[Action]) -> None:
        flow = self._queues[claim.work.lane].add(
            claim, reach, self._jobs.of(claim.work), self._runs.of(claim.work)
        )
        # Otherwise the work ahead of it has already found no room.
        if len(flow.claims) == 1 or claim.work.lane == "interactive":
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
        if claim.work.lane == "interactive":
            endpoint = placement.for_call(claim, flow.reach, now)
            endpoint = endpoint or placement.for_spill(claim, flow.reach, now)
        elif (flow.job and flow.job.demand.paused) or self._budgets.exceeded(flow.tenant, now):
            claim.keep(None)
            return False
        else:
            if claim.work.run:
                review_run(claim, flow.reach, self._fleet, now)
            endpoint = placement.for_batch(claim, flow.reach, flow.job, now)
            if endpoint is None and flow.job and placement.chain.work_filters:
                flow.claims.move_to_end(claim)  # a filter may treat the next line differently
        if endpoint is not None and claim.work.sequences > 1 and not fits(claim.work, endpoint):
            claim.keep(endpoint)  # or smaller work would take each slot as it came free
            return False
        if endpoint is None:
            return False
        self.start_waiting(claim, endpoint, now, actions)
        return True

    def start_waiting(
        self, claim: Claim, endpoint: EndpointState, now: float, actions: list[Action]
    ) -> None:
        queue = self._queues[claim.work.lane]
        queue.remove(claim)
        queue.charge(claim, self._jobs.of(claim.work))
        self.start(claim, endpoint, now, actions, self.placement.protects(claim.work, endpoint))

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
        preempted, more = False, claim.work.sequences > 1 and endpoint.slots_for(claim.work) - 1
        while endpoint.running + more >= endpoint.limit and endpoint.preemptible:
            self.preempt(self.placement.victim(endpoint.preemptible, now), now, actions)
            preempted = True
        work, pool = claim.work, endpoint.group.pool
        claim.slot = endpoint.occupy(work, now, protect)
        if work.run or work.lane == "batch":
            self._runs.started(work, endpoint, now)
        if self._budgets.limited:
            self._budgets.reserve(claim)
        work.has_started = True
        if via is None and work.lane == "batch":
            via = "own" if pool.serves_batch or work.eval else "backfill"
        elif via is None:
            via = "own" if pool.name in self._fleet.lanes.interactive.pools else "spill"
        actions.append(Start(work, endpoint, via))
        return preempted

    def preempt(self, slot: Slot, now: float, actions: list[Action]) -> None:
        work, claim = slot.work, self._claims[slot.work]
        slot.endpoint.vacate(claim.slot or slot)  # with the work's other slots
        claim.slot = None
        self._runs.stopped(work, slot.endpoint)
        if run := self._runs.of(work):  # it may go wherever there is room now
            self._runs.leave(run)
        self._batch.settle(claim, 0)
        self._budgets.settle(claim, 0, 0, now)
        work.preemptions += 1
        ran = max(0.0, now - slot.started_at)
        if slot.endpoint.group.can_resume(work) and slot.first_token_at is not None:
            claim.kept_seconds += ran
            claim.expires_at = math.inf
        else:
            work.restarts += 1
            claim.expires_at += ran  # running was not waiting
        self._batch.add(claim, self.placement.chain.reach(work), self._jobs.of(work), run)
        actions.append(Abort(work))


def fits(work: Work, endpoint: EndpointState) -> bool:
    staying = endpoint.running - (len(endpoint.preemptible) if work.lane == "interactive" else 0)
    return staying + endpoint.slots_for(work) <= max(1, endpoint.limit)
