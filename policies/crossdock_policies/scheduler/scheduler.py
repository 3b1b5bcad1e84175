"""The one scheduler: a pure state machine that the router and the simulator both drive.

Events go in, and the actions that come out must be carried out in order.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from crossdock_policies.claim import Action, Claim, Priority, Progress, Refuse
from crossdock_policies.deadlines.active import ActiveJobs
from crossdock_policies.deadlines.chat_forecast import ChatHistory, forecast_chat
from crossdock_policies.deadlines.demand import Forecast, JobDemand, JobPlan, JobState
from crossdock_policies.deadlines.leasing import wanted_lines
from crossdock_policies.deadlines.scaling import ScaleStatus, SharedScale, Shortage
from crossdock_policies.fleet.fleet import EndpointStatus, Fleet
from crossdock_policies.fleet.prefill import learn_prefill
from crossdock_policies.fleet.reach import Reach, needs_as_chat
from crossdock_policies.fleet.runs import SharedRun, agreed_endpoint
from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.scheduler import admission, moves, stalls
from crossdock_policies.scheduler.backfill import learn_from_first_token, learn_from_success
from crossdock_policies.scheduler.budgets import Budgets, Usage
from crossdock_policies.scheduler.fairness import FairQueue
from crossdock_policies.scheduler.flow import Flow
from crossdock_policies.scheduler.placement.placement import Placement
from crossdock_policies.scheduler.preemption import has_slots_for, has_stuck_call, reclaim
from crossdock_policies.scheduler.snapshot import (
    Snapshot,
    endpoints_for_callers,
    slot_demand,
    take_snapshot,
)
from crossdock_policies.scheduler.transitions import Transitions
from crossdock_policies.tuning import DEFAULT_TIMINGS, SchedulerTimings


class Scheduler:
    """Takes events with their time, and returns the actions that they call for."""

    def __init__(
        self,
        policy: Policy,
        now: float,
        placement: Callable[[Policy, Fleet], Placement] = Placement,
        timings: SchedulerTimings = DEFAULT_TIMINGS,
    ) -> None:
        self._fleet = Fleet(policy, timings)
        self._runs = self._fleet.runs
        self._make_placement = placement
        self._placement = placement(policy, self._fleet)
        self._budgets = Budgets(policy, now)
        self._jobs = ActiveJobs(self._fleet, self._reach, self._budgets.exceeded)
        self._chat, self._batch = FairQueue(policy), FairQueue(policy)
        self._queues: dict[Lane, FairQueue] = {"interactive": self._chat, "batch": self._batch}
        self._transitions = Transitions(
            self._fleet, self._placement, self._jobs, self._budgets, self._queues
        )
        self._second_at = now
        self.replica_count = 1
        """The live replicas, which divide the batch lane's `max_queue` among them."""

    # Events of work.

    def arrived(self, claim: Claim, now: float) -> Sequence[Action]:
        """A request asks for a slot, for the first time or after `failed`."""
        actions: list[Action] = []
        if claim.first_arrived_at is None:
            claim.first_arrived_at = now
        else:
            claim.expires_at = claim.own_first_token_at = math.inf
        claim.arrived_at, reach = now, self._placement.chain.reach(claim)
        if claim.job is not None:
            claim.job_state = self._jobs.of(claim)
        if claim.run:
            self._runs.arrived(claim, now)
            if self._fleet.has_replicas and not (claim.last_url or claim.job) and reach.tiers:
                members = (e for group in reach.tiers[0].groups for e in group.members.values())
                agreed = agreed_endpoint(claim.run, (e for e in members if e.up))
                claim.last_url = agreed.url if agreed else None
        draw = self._placement.canaries.get(claim.lane)
        if (
            draw
            and draw.picks(claim)
            and reach.pools
            and self._transitions.start_on_canary(claim, now, actions)
        ):
            return actions
        if claim.job is not None:
            self._jobs.catch_up(now)
            self._transitions.wait(claim, reach, now, actions)
        elif claim.lane == "batch":
            self._admit(claim, reach, now, actions)
        elif (
            self._budgets.limited
            and not claim.kept_tokens
            and (exceeded := self._budgets.exceeded(claim.tenant, now))
        ):
            self._refuse(Refuse(claim, "token_limit", *exceeded), actions)
        elif (endpoint := self._placement.for_call(claim, reach, now)) and (
            claim.sequences == 1 or has_slots_for(claim, endpoint)
        ):
            if self._transitions.start(claim, endpoint, now, actions):
                self._transitions.dispatch(now, actions)
        else:
            self._admit(claim, reach, now, actions)
        return actions

    def first_token(self, claim: Claim, now: float) -> None:
        if (slot := claim.slot) and slot.first_token_at is None:
            if claim.run_state:
                learn_prefill(slot, 1, now)
            slot.endpoint.note_first_token(slot, now)
            learn_from_first_token(slot, claim.arrived_at, self._fleet.lanes.interactive, now)

    def cannot_resume(self, claim: Claim) -> None:
        """The running attempt turns out to be one that could not be resumed after a cut."""
        claim.resumes_with = frozenset()
        if slot := claim.slot:
            slot.resumable = False
            if slot.endpoint.group.must_protect(claim):
                slot.endpoint.protect(slot)

    def progressed(self, claim: Claim, progress: Progress, now: float) -> Sequence[Action]:
        """Reports the partial answer that the next attempt will have."""
        claim.restarts += claim.kept_tokens > 0 and not progress.tokens
        if progress.tokens > claim.kept_tokens and claim.flow is None:
            claim.avoid = frozenset()  # a long answer may outlast every endpoint in turn
        claim.kept_tokens, claim.last_url = progress.tokens, progress.url or claim.last_url
        if progress.bound_to is None:
            return ()
        claim.bound_to = progress.bound_to
        claim.resumes_with = progress.resumes_with or claim.resumes_with
        if claim.flow is None:
            return ()
        # It was preempted, and has been waiting among work that any endpoint can take.
        return [*self.finished(claim, now, ok=False), *self.arrived(claim, now)]

    def too_long(self, claim: Claim) -> bool:
        """Notes that an engine found the claim too long.

        Returns whether a larger context is left.
        """
        slot = claim.slot
        return slot is None or self._placement.chain.outgrow(claim, slot.endpoint.group)

    def failed(
        self, claim: Claim, now: float, avoid: str | None, only_elsewhere: bool = False
    ) -> Sequence[Action]:
        """An attempt has failed, and the claim will arrive again. `avoid` is its endpoint's URL."""
        actions = self.finished(claim, now, ok=False)
        if avoid is not None:
            claim.avoid |= {avoid}
        claim.only_elsewhere = only_elsewhere
        return actions

    def finished(
        self,
        claim: Claim,
        now: float,
        prompt_tokens: int = 0,
        completion_tokens: int = 0,
        ok: bool = True,
    ) -> Sequence[Action]:
        """Running or waiting work has ended. Work that is not held is ignored."""
        if claim.run_state:
            self._runs.finished(claim, claim.run_state, prompt_tokens, completion_tokens, now)
        if (slot := claim.slot) is None:
            self._queues[claim.lane].remove(claim)
            return ()
        endpoint, tokens = slot.endpoint, prompt_tokens + completion_tokens
        if ok and tokens:
            lane = self._fleet.lanes.interactive
            self._fleet.prompt_sizes.learn(claim, prompt_tokens)
            kept = min(claim.kept_tokens, completion_tokens)
            learn_from_success(slot, lane, prompt_tokens + kept, completion_tokens - kept, now)
            if claim.job is not None:
                seconds = max(0.0, now - slot.started_at) + claim.kept_seconds
                pool = endpoint.group.pool
                slot.speed.line_output.add(completion_tokens)
                self._jobs.line_ended(claim, pool, seconds, prompt_tokens, completion_tokens)
        endpoint.vacate(slot)
        if claim.charged:
            self._queues[claim.lane].settle(claim, tokens or claim.charged)
        if self._budgets.limited:
            self._budgets.settle(claim, prompt_tokens, completion_tokens, now, self.replica_count)
        claim.slot = None
        if not self._chat.flows and not self._batch.flows:
            return ()
        return self._transitions.dispatch(now, [], endpoint.group)

    # Events of jobs.

    def job_changed(self, demand: JobDemand, now: float) -> Sequence[Action]:
        before = self._jobs.state_of(demand.id)
        if not self._jobs.update(demand, now):
            return ()
        self._forget_if_gone(before)
        waiting = self._waiting_lines(demand.id, before)
        for claim, _ in waiting:
            self._batch.remove(claim)
        for claim, flow in waiting:
            claim.job_state = self._jobs.of(claim)
            self._batch.add(claim, flow.reach)
        return self._transitions.dispatch(now, [])

    def job_removed(self, job_id: str, now: float) -> Sequence[Action]:
        """Drops the job's waiting lines. Its running lines hold their slots until they finish."""
        before = self._jobs.state_of(job_id)
        self._jobs.remove(job_id)
        self._forget_if_gone(before)
        for claim, _ in self._waiting_lines(job_id, before):
            self.finished(claim, now)
        return ()

    # Events of the fleet and the policy.

    def set_policy(self, policy: Policy, now: float) -> Sequence[Action]:
        self._placement = self._transitions.placement = self._make_placement(policy, self._fleet)
        for part in (self._fleet, self._budgets, self._chat, self._batch):
            part.set_policy(policy)
        return self._fleet_changed(now)

    def endpoint_changed(self, status: EndpointStatus, now: float) -> Sequence[Action]:
        self._fleet.update(status)
        actions = self._fleet_changed(now)
        if status.draining and self.work_on(status.pool, status.url):
            self._move_work(now, actions)  # a reclaimed spot node has only seconds left
        return actions

    def shortage_changed(self, pool: str, shortage: Shortage | None) -> None:
        scale = self._jobs.scaling.of(self._fleet.pools[pool])
        if scale.shortage != shortage:
            scale.shortage = shortage
            self._jobs.outdate()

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
            if endpoint.up and (excess := endpoint.running - endpoint.limit) > 0:
                victims = reclaim(endpoint, excess, 0, Priority.INTERACTIVE, now)
                self._transitions.preempt(victims, now, actions)
        return self._transitions.dispatch(now, actions)

    def kv_usage_reported(self, pool: str, url: str, share: float | None) -> None:
        """The engine's gauge says that this share of its KV cache is in use, or says nothing."""
        if endpoint := self._fleet.endpoints.get((pool, url)):
            endpoint.note_kv_usage(share)

    def adopt_runs(self, runs: Iterable[SharedRun], now: float) -> None:
        for run in runs:
            if endpoint := self._fleet.endpoints.get((run.pool, run.url)):
                self._runs.adopt(run, endpoint, now)

    def adopt_scales(self, replicas: Sequence[Mapping[str, SharedScale]], now: float) -> None:
        self._jobs.scaling.adopt(replicas, now)

    def read_scale(self, pool: str, now: float) -> ScaleStatus:
        """Returns a pool's desired replicas, and notes that an autoscaler follows the pool."""
        scale = self._jobs.scaling.of(self._fleet.pools[pool])
        if not scale.is_autoscaled(now):
            self._jobs.outdate()
        scale.note_read(now)
        self._rescale(now)
        return scale.status(now)

    def forecast_chat(self, history: ChatHistory, now: float) -> None:
        """Tells the planner what chat did on earlier days. Call it about once a minute."""
        scales = self._jobs.scaling.all()
        for scale in scales.values():
            scale.forecast, scale.chat_ahead = 0.0, []
        if history:
            forecast_chat(history, [scales[n] for n in self._fleet.lanes.interactive.pools], now)

    def set_tenant_usage(self, usage: Mapping[str, Usage], now: float) -> Sequence[Action]:
        self._budgets.set_usage(usage, now)
        return self._transitions.dispatch(now, [])

    def tick(self, now: float) -> Sequence[Action]:
        actions: list[Action] = []
        if abs(now - self._second_at) >= 1:
            self._every_second(now, actions)
        self._jobs.tick(now)
        self._runs.tick(now, self._batch.unadmitted_runs())
        for queue in self._queues.values():
            for claim in queue.expired(now):
                if admission.may_wait_longer(claim):
                    queue.extend(claim, now + self._fleet.lanes.batch.max_wait)
                    continue
                limit = self._budgets.exceeded(claim.tenant, now)
                self._refuse(admission.timed_out(claim, limit and limit[0], now), actions)
        goal = self._fleet.lanes.interactive.ttft_p95
        for endpoint in self._fleet.endpoints.values() if self._placement.preempts else ():
            if has_stuck_call(endpoint, goal, now):
                endpoint.prefill_moved_at = now
                tokens = endpoint.load.prefill_tokens
                victims = reclaim(endpoint, 0, tokens, Priority.INTERACTIVE, now)
                self._transitions.preempt(victims, now, actions)
        self._transitions.dispatch(now, actions)
        if len(self._jobs.active) > 1:
            for claim, slot in moves.slots_for_jobs_at_risk(
                self._batch, self._placement, self._budgets, now
            ):
                self._transitions.preempt([slot], now, actions)
                self._transitions.start_waiting(claim, slot.endpoint, now, actions)
        return actions

    # Queries.

    def limit_exceeded(self, tenant: str, now: float) -> tuple[str, float] | None:
        return self._budgets.exceeded(tenant, now)

    def work_on(self, pool: str, url: str) -> list[Claim]:
        endpoint = self._fleet.endpoints.get((pool, url))
        return [slot.claim for slot in endpoint.slots] if endpoint else []

    def prefill_seconds(self, pool: str, url: str, silent_since: float) -> float:
        endpoint = self._fleet.endpoints.get((pool, url))
        return stalls.prefill_seconds(endpoint, silent_since) if endpoint else 0.0

    def judge_stall(
        self, pool: str, url: str, stall: stalls.Stall, hung_seconds: float, now: float
    ) -> stalls.Verdict:
        if endpoint := self._fleet.endpoints.get((pool, url)):
            return stalls.judge(endpoint, stall, hung_seconds, self._reach, now)
        return stalls.Verdict(False, [])

    def streams_to_move(
        self, pool: str, url: str, resumes_with: Callable[[Claim], frozenset[str]]
    ) -> list[Claim]:
        endpoint = self._fleet.endpoints.get((pool, url))
        return moves.movable_streams(endpoint, resumes_with, self._reach) if endpoint else []

    def preemptible_on(self, pool: str, url: str) -> int:
        endpoint = self._fleet.endpoints.get((pool, url))
        is_lent = endpoint and endpoint.group.pool.yields_to_chat
        return endpoint.load.batch - endpoint.load.protected if endpoint and is_lent else 0

    def wanted_lines(self, now: float) -> list[tuple[str, int, int]]:
        """The job, part and number of the lines to lease next, best first."""
        self._jobs.catch_up(now)
        jobs = [
            job
            for job in self._jobs.active.values()
            if not job.demand.paused and not self._budgets.exceeded(job.demand.tenant, now)
        ]
        waiting = self._batch.lines(free_to_move=True)
        wanted = wanted_lines(jobs, self._reach, waiting, self._batch.rank_job)
        return list(self._jobs.unbundled(wanted))

    def awaited_revisions(self) -> set[tuple[str, str]]:
        """Returns each pool that work would use if it had a revision, with that revision."""
        reaches = [flow.reach for queue in self._queues.values() for flow in queue.flows.values()]
        for demand in (job.demand for job in self._jobs.active.values()):
            if demand.revision and not demand.paused:
                reaches += (self._reach(demand.kind_of(part)) for part in demand.parts)
        return {(p.name, r.kind.revision) for r in reaches if r.kind.revision for p in r.pools}

    def check_job(self, demand: JobDemand, now: float, forecast: bool = True) -> JobPlan:
        plan = self._jobs.check(demand, now, forecast)
        over_budget = self._budgets.too_little_for(demand, self._reach) if forecast else None
        return msgspec.structs.replace(plan, over_budget=over_budget)

    def forecasts(self, now: float) -> dict[str, Forecast]:
        """Returns each job's forecast, under the name that `planned_as` gives."""
        return {name: each.forecast() for name, each in self._jobs.plan(now).outlooks.items()}

    def planned_as(self, job_id: str) -> str:
        """The job's id, or the name of its bundle."""
        job = self._jobs.state_of(job_id)
        return job.demand.id if job else job_id

    def planned_jobs(self) -> dict[str, int]:
        """Returns the number of jobs that each forecast covers."""
        return self._jobs.sizes()

    def needed_endpoints(self, now: float) -> dict[str, float]:
        self._rescale(now)
        return {name: scale.needed for name, scale in self._jobs.scaling.all().items()}

    def can_rent(self, now: float) -> bool:
        return bool(self._jobs.scaling.autoscaled(now))

    def shared_scales(self, now: float) -> dict[str, SharedScale]:
        return self._jobs.scaling.shared(now)

    def demand(self) -> dict[tuple[str, str], tuple[int, int]]:
        """Interactive demand is the peak since the last call, so that short calls are seen."""
        return slot_demand(self._fleet, self._reach, self._queues, self._jobs.active.values())

    def admitted_runs(self, now: float) -> list[SharedRun]:
        return self._runs.shared(now)

    def models(self, tenant: str = "") -> dict[str, list[str]]:
        """Each model that the tenant can reach through a lane, with its pools."""
        return self._fleet.models(self._fleet.lanes.used_pools(), tenant)

    def reach(self, claim: Claim) -> Reach:
        """Where such work could run, whatever its size."""
        return self._placement.chain.reach_at_any_size(claim)

    def needs_as_chat(self, claim: Claim) -> frozenset[str] | None:
        return needs_as_chat(claim, self.reach)

    def snapshot(self, now: float) -> Snapshot:
        scales = {name: scale.status(now) for name, scale in self._jobs.scaling.all().items()}
        return take_snapshot(self._fleet, self._queues, self._placement.chain.plugin_errors, scales)

    def _reach(self, claim: Claim) -> Reach:
        return self._placement.chain.reach(claim)

    def _admit(self, claim: Claim, reach: Reach, now: float, actions: list[Action]) -> None:
        """Spill, queue or refuse a caller."""
        queue = self._queues[claim.lane]
        lane = self._fleet.lanes.batch if claim.lane == "batch" else self._fleet.lanes.interactive
        timeout = admission.queue_timeout(claim, lane, now)
        claim.expires_at = now + timeout
        if refusal := admission.hopeless(claim, reach, self._placement.chain, now):
            self._refuse(refusal, actions)
            return
        wait = None if claim.lane == "batch" else admission.predict_wait(claim, reach, queue, now)
        self._transitions.wait(claim, reach, now, actions)
        if claim.flow is None:
            return
        max_queue = math.ceil(lane.max_queue / (self.replica_count if claim.lane == "batch" else 1))
        if wait is not None and wait > timeout:
            cause = f"the wait for a slot would be about {wait:.1f} s"
            self._refuse(admission.overloaded(claim, cause, wait - timeout), actions)
        elif (callers := queue.callers().total()) > max_queue and not claim.kept_tokens:
            loser = queue.crowding_out(claim.tenant) or claim
            cause = f"{callers - 1} calls are already waiting"
            self._refuse(admission.overloaded(loser, cause, wait), actions)

    def _refuse(self, refusal: Refuse, actions: list[Action]) -> None:
        self.finished(refusal.claim, self._second_at, ok=False)
        actions.append(refusal)

    def _fleet_changed(self, now: float) -> list[Action]:
        actions: list[Action] = []
        chain = self._placement.chain
        regrouped, self._fleet.regrouped = self._fleet.regrouped, False
        if regrouped:
            chain.forget_reaches()
        self._jobs.outdate()
        for flow in [*self._chat.flows.values(), *self._batch.flows.values()]:
            reach = chain.reach(flow.head)
            if reach.key == flow.reach.key:
                flow.reach = reach
            else:
                self._transitions.refile(list(flow.claims))
        for flow in [*self._chat.flows.values(), *self._batch.flows.values()]:
            if flow.job is None:
                for refusal in admission.hopeless_in(flow, chain, now):
                    self._refuse(refusal, actions)
        return self._transitions.dispatch(now, actions)

    def _every_second(self, now: float, actions: list[Action]) -> None:
        self._second_at = now
        self._fleet.forget_drained()
        self._move_work(now, actions)
        if self._jobs.scaling.autoscaled(now):
            self._rescale(now)
        for pool in self._fleet.pools.values():
            pool.note_second(now)
            self._transitions.preempt(moves.over_allowance(pool, now), now, actions)

    def _move_work(self, now: float, actions: list[Action]) -> None:
        for slot in moves.better_elsewhere(
            self._fleet, self._jobs, self._batch, self._placement, now
        ):
            self._transitions.preempt([slot], now, actions)
            if flow := slot.claim.flow:  # at once, so that the next line sees which slots are left
                self._transitions.advance(flow, now, actions)

    def _rescale(self, now: float) -> None:
        scalable = self._jobs.scaling.autoscaled(now).keys()
        callers = endpoints_for_callers(self._fleet, self._queues, scalable)
        self._jobs.scaling.update(self._jobs.plan(now).needs, callers, now)

    def _waiting_lines(self, job_id: str, state: JobState | None) -> list[tuple[Claim, Flow]]:
        name = state.demand.id if state else job_id
        flows = (f for f in self._batch.flows.values() if f.job and f.job.demand.id == name)
        return [(c, flow) for flow in flows for c in flow.claims if c.job == job_id]

    def _forget_if_gone(self, job: JobState | None) -> None:
        if job and job.demand.id not in self._jobs.active:
            self._batch.forget_job(job)
