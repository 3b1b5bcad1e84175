"""Running batch work that should give up its slot, though no call needs it.

Each function yields one choice at a time, which the scheduler carries out before the next.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from crossdock_policies import tuning
from crossdock_policies.claim import Claim
from crossdock_policies.deadlines.active import ActiveJobs
from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.deadlines.leasing import usable_groups
from crossdock_policies.fleet.pools import Slot
from crossdock_policies.scheduler.budgets import Budgets
from crossdock_policies.scheduler.fairness import FairQueue
from crossdock_policies.scheduler.flow import Flow
from crossdock_policies.scheduler.placement.chain import passes
from crossdock_policies.scheduler.placement.placement import Placement


def better_elsewhere(
    claims: Iterable[Claim],
    jobs: ActiveJobs,
    queue: FairQueue,
    placement: Placement,
    now: float,
) -> Iterator[tuple[Claim, Slot]]:
    """Work on draining endpoints, and a late job's last lines on a slow pool, oldest first."""
    waiting = {job_id for job_id, _ in queue.lines()}
    ending = {
        job
        for name, job in jobs.active.items()
        if name not in waiting and not any(part.lines_unleased for part in job.demand.parts)
    }
    for claim in list(claims):
        slot = claim.slot
        if slot is None or not slot.resumable:
            continue
        job = jobs.state_of(claim.job)
        job = job if job in ending else None
        if job and job.longest_line:
            job.longest_line = max(job.longest_line, claim.kept_seconds + now - slot.started_at)
        late = job if job and job.urgent and slot.first_token_at is not None else None
        may_move = late or slot.endpoint.draining
        if may_move and placement.should_move(claim, placement.chain.reach(claim), late, now):
            yield claim, slot


def slots_for_jobs_at_risk(
    jobs: ActiveJobs,
    queue: FairQueue,
    placement: Placement,
    budgets: Budgets,
    now: float,
) -> Iterator[tuple[Claim, Slot]]:
    """A waiting line of a job at risk, and the slot of a less urgent job's line that it takes."""
    pressed = [
        (flow.job, flow)
        for flow in queue.flows.values()
        if flow.job and flow.job.at_risk_since is not None and not flow.job.demand.paused
    ]
    pressed.sort(key=lambda pair: pair[0].demand.deadline)
    looked_at: Counter[str] = Counter()
    for job, flow in pressed:
        looked_at[flow.tenant] += 1
        if looked_at[flow.tenant] > tuning.MOST_FLOWS_TAKING_SLOTS or not flow.claims:
            continue
        claim = flow.head
        if claim.sequences > 1 or placement.often_restarted(claim):
            continue
        if not any(_less_urgent(other, job) for other in jobs.active.values()):
            continue
        groups = usable_groups(job, claim.part, flow.reach)
        running = [s for group in groups for s in group.pool.batch if s.endpoint.group is group]
        takable = [slot for slot in running if _gives_way(slot, jobs.state_of(slot.claim.job), job)]
        if not takable:
            continue
        held = Counter(slot.claim.tenant for slot in running)
        shares = queue.slot_shares(held, groups)
        takable.sort(key=lambda slot: placement.loss(slot, now))
        for slot in takable:
            if not flow.claims or budgets.exceeded(flow.tenant, now):
                break
            owner = slot.claim.tenant
            fair = owner == flow.tenant or (
                held[owner] - 1 >= shares[owner] and held[flow.tenant] < shares[flow.tenant]
            )
            if fair and _could_use(flow, slot, placement):
                held[owner] -= 1
                held[flow.tenant] += 1
                yield flow.head, slot


def _less_urgent(other: JobState, job: JobState) -> bool:
    return not other.urgent or other.demand.deadline > job.demand.deadline


def _gives_way(slot: Slot, owner: JobState | None, job: JobState) -> bool:
    """A line that started after `job` came at risk had a fair start, and keeps it."""
    return (
        owner is not None
        and _less_urgent(owner, job)
        and slot.claim.sequences == 1
        and slot.resumable
        and slot.first_token_at is not None
        and job.at_risk_since is not None
        and slot.started_at <= job.at_risk_since
    )


def _could_use(flow: Flow, slot: Slot, placement: Placement) -> bool:
    claim, endpoint = flow.head, slot.endpoint
    pool = endpoint.group.pool
    return (
        endpoint.up
        and endpoint.running <= endpoint.limit
        and len(pool.batch) <= pool.batch_allowance()
        and (not _must_be_left_to_run(claim, slot) or not pool.serves_chat or _may_hold(slot))
        and passes(placement.chain.unindexed_filters, claim, endpoint)
    )


def _must_be_left_to_run(claim: Claim, slot: Slot) -> bool:
    return (claim.eval or claim.stream) and not slot.endpoint.group.can_resume(claim)


def _may_hold(slot: Slot) -> bool:
    pool = slot.endpoint.group.pool
    return len(pool.unpreemptible) < pool.batch_allowance(unpreemptible=True)
