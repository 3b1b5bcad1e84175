"""Running work that should give up its slot, though no new call needs it.

Each function yields one choice at a time, which the scheduler carries out before the next.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from crossdock_policies import capacity, tuning
from crossdock_policies.claim import Claim, Priority
from crossdock_policies.deadlines.active import ActiveJobs
from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.deadlines.leasing import usable_groups
from crossdock_policies.fleet.endpoints import EndpointState, Slot
from crossdock_policies.fleet.fleet import Fleet
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.fleet.reach import ReachOf
from crossdock_policies.scheduler.budgets import Budgets
from crossdock_policies.scheduler.fairness import FairQueue
from crossdock_policies.scheduler.flow import Flow
from crossdock_policies.scheduler.placement.chain import passes
from crossdock_policies.scheduler.placement.placement import Placement
from crossdock_policies.scheduler.preemption import reclaim


def better_elsewhere(
    fleet: Fleet, jobs: ActiveJobs, queue: FairQueue, placement: Placement, now: float
) -> Iterator[Slot]:
    """Work on draining endpoints, and a late job's last lines on a slow pool, oldest first."""
    waiting = {job_id for job_id, _ in queue.lines()}
    ending = {
        job
        for name, job in jobs.active.items()
        if name not in waiting and not any(part.lines_unleased for part in job.demand.parts)
    }
    endpoints = (e for e in fleet.endpoints.values() if e.draining or (ending and e.load.batch))
    slots = [
        slot
        for endpoint in endpoints
        for slot in endpoint.slots
        if slot.resumable and slot.can_be_cut
    ]
    for slot in sorted(slots, key=lambda slot: slot.started_at - slot.claim.kept_seconds):
        claim = slot.claim
        job = claim.job_state if claim.job_state in ending else None
        if job and job.longest_line:
            job.longest_line = max(job.longest_line, claim.kept_seconds + now - slot.started_at)
        is_late = bool(job and job.urgent and slot.first_token_at is not None)
        if claim.slot is slot and placement.should_move(claim, is_late, now):
            yield slot


def movable_streams(
    endpoint: EndpointState, resumes_with: Callable[[Claim], frozenset[str]], reach_of: ReachOf
) -> list[Claim]:
    """Returns the chat streams that could go on at once, in free slots of other endpoints."""
    found, taken = [], Counter[EndpointState]()
    for slot in endpoint.slots:
        claim, weights = slot.claim, endpoint.weights.get(slot.claim.model)
        if claim.lane == "batch" or claim.eval or not (claim.stream and weights):
            continue
        ways = resumes_with(claim)
        for other in reach_of(claim).endpoints():
            has_slot = other.up and other.load.interactive + taken[other] < other.limit
            is_able = ways & other.features and weights.same_model(other.weights.get(claim.model))
            if has_slot and is_able and not other.suspect:
                taken[other] += 1
                found.append(claim)
                break
    return found


def over_allowance(pool: PoolState, now: float) -> Iterator[Slot]:
    """Lines that run on long after their pool's allowance was cut, and keep chat slow."""
    if pool.load.batch <= tuning.SHED_ABOVE * pool.throttle.fraction * pool.slots:
        return
    share = pool.batch_allowance() / max(1, pool.slots)
    for endpoint in pool.endpoints():
        excess = endpoint.load.batch - int(share * endpoint.limit)
        excess = min(excess, pool.load.batch - pool.batch_allowance())
        yield from reclaim(endpoint, excess, 0, Priority.INTERACTIVE, now)


def slots_for_jobs_at_risk(
    queue: FairQueue, placement: Placement, budgets: Budgets, now: float
) -> Iterator[tuple[Claim, Slot]]:
    """A waiting line of a job at risk, and the slot of a less urgent job's line that it takes."""
    pressed = [
        (flow.job, flow)
        for flow in queue.flows.values()
        if flow.job and flow.job.at_risk_since is not None and not flow.job.demand.paused
    ]
    looked_at: Counter[str] = Counter()
    for job, flow in sorted(pressed, key=lambda pair: pair[0].demand.deadline):
        looked_at[flow.tenant] += 1
        if looked_at[flow.tenant] > capacity.MAX_JOBS_PER_TENANT or not flow.claims:
            continue
        groups = usable_groups(job, flow.head.part, flow.reach)
        endpoints = [endpoint for group in groups for endpoint in group.members.values()]
        held = Counter(
            s.claim.tenant for e in endpoints for s in e.slots if s.claim.lane == "batch"
        )
        if not held:
            continue
        is_fair = partial(_is_fair_to_take, job, held, queue.slot_shares(held, groups))
        for endpoint in endpoints:
            while (
                _could_start(flow, endpoint, placement)
                and not budgets.exceeded(flow.tenant, now)
                and (victims := reclaim(endpoint, 1, 0, Priority.URGENT_JOB, now, is_fair))
            ):
                held[victims[0].claim.tenant] -= 1
                held[flow.tenant] += 1
                yield flow.head, victims[0]


def _is_fair_to_take(job: JobState, held: Counter[str], shares: dict[str, int], slot: Slot) -> bool:
    """A line keeps its slot if it started fairly after `job` came at risk, or is more urgent."""
    owner, ours, theirs = slot.claim.job_state, job.demand.tenant, slot.claim.tenant
    return (
        owner is not None
        and (not owner.urgent or owner.demand.deadline > job.demand.deadline)
        and slot.started_at <= (job.at_risk_since or 0.0)
        and (theirs == ours or (held[theirs] > shares[theirs] and held[ours] < shares[ours]))
    )


def _could_start(flow: Flow, endpoint: EndpointState, placement: Placement) -> bool:
    """Whether the flow's next line could start on the endpoint if one slot came free."""
    if not flow.claims:
        return False
    claim, pool = flow.head, endpoint.group.pool
    is_too_risky = endpoint.group.must_protect(claim) and pool.serves_chat
    return (
        claim.sequences == 1
        and not placement.often_restarted(claim)
        and endpoint.running <= endpoint.limit
        and pool.load.batch <= pool.batch_allowance()
        and not (is_too_risky and pool.load.protected >= pool.batch_allowance(protected=True))
        and passes(placement.chain.unindexed_filters, claim, endpoint)
    )
