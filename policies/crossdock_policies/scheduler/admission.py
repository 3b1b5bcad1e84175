"""Whether a caller who found no slot may wait for one."""

import math

from crossdock_policies import tuning
from crossdock_policies.fleet.pools import first_to_end
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.policy.durations import format_duration
from crossdock_policies.policy.schema import BatchLane, InteractiveLane
from crossdock_policies.scheduler.claim import Claim, Flow
from crossdock_policies.scheduler.fairness import FairQueue
from crossdock_policies.scheduler.placement.chain import Chain, last_to_drop
from crossdock_policies.suggest import list_names
from crossdock_policies.work import Refuse, Work


def patience(work: Work, lane: InteractiveLane | BatchLane) -> float:
    if work.kept_tokens:  # its answer has begun, and what is written must not be lost to a queue
        return math.inf if work.lane == "batch" else lane.max_wait
    left = lane.max_wait - work.waited
    if work.max_wait is None:
        return left
    return work.max_wait if work.lane == "batch" else min(work.max_wait, left)


def hopeless(claim: Claim, reach: Reach, chain: Chain, now: float) -> Refuse | None:
    """The refusal of a caller for whom waiting makes no sense."""
    work = claim.work
    if refusal := reach.refusal or reach.likely_refusal:
        return Refuse(work, *refusal)
    members = (endpoint for group in reach.groups for endpoint in group.members.values())
    gives_up = work.avoid and not work.kept_tokens  # half an answer is worth a second try
    if gives_up and not any(e.up and e.url not in work.avoid for e in members):
        return Refuse(work, "unavailable", "every healthy endpoint has failed this call")
    if not any(group.up for group in reach.groups):
        if work.lane == "batch":
            return None
        pools = list_names(pool.name for pool in reach.pools)
        message = f"no healthy endpoint serves {work.model[:200]!r}; pools tried: {pools}"
        outage = first_to_end(filter(None, (pool.outage(work.model) for pool in reach.pools)))
        if outage is None:
            return Refuse(work, "unavailable", message, 1.0)
        if work.kept_tokens and outage.until < claim.expires_at:
            return None
        return Refuse(work, "unavailable", f"{message}; {outage.cause}", outage.until - now)
    if chain.work_filters:
        members = (endpoint for group in reach.groups for endpoint in group.members.values())
        usable = [endpoint for endpoint in members if endpoint.up or work.lane == "batch"]
        if verdict := last_to_drop(chain.work_filters, work, usable):
            return Refuse(work, *verdict[0].refusal(work, {e.pool: e for e in verdict[1]}))
    return None


def hopeless_in(flow: Flow, chain: Chain, now: float) -> list[Refuse]:
    refusals = []
    for claim in flow.claims:
        if refusal := hopeless(claim, flow.reach, chain, now):
            refusals.append(refusal)
        elif not claim.work.kept_tokens:  # if a new call may wait, so may the rest
            break
    return refusals


def predict_wait(claim: Claim, reach: Reach, queue: FairQueue, now: float) -> float | None:
    """Seconds until an interactive call gets a slot. Also notes when its own pools would answer."""
    work = claim.work
    own_rate = other_rate = first_token = 0.0
    trusted = True
    for group in reach.groups:
        if not group.slots:
            continue
        speed = group.pool.speed(work.model)
        trusted &= speed.call_seconds.below >= tuning.CALLS_TO_TRUST
        # Batch work that is still there could not be preempted, and may stay for long.
        slots = group.slots * max(0.0, 1 - len(group.pool.batch) / group.pool.slots)
        trusted &= slots > 0
        if seconds := speed.call_seconds.value:
            if group.pool in reach.own_pools:
                own_rate += slots / seconds
                usual = speed.first_token.at(work.prompt_tokens) or 0.0
                first_token = max(first_token, usual + speed.first_token.margin())
            else:
                other_rate += slots / seconds
    waiting: dict[str, int] = {}
    for flow in queue.flows.values():
        if flow.reach.groups == reach.groups:
            waiting[flow.tenant] = waiting.get(flow.tenant, 0) + len(flow.claims)
    # Tenants take turns, so a long queue of someone else's is not all ahead of this call.
    turn = waiting.pop(work.tenant, 0) + 1
    position = turn + sum(min(turn, count) for count in waiting.values())
    if own_rate and not work.avoid:
        unlucky = position + tuning.WAIT_DEVIATIONS * position**0.5
        claim.own_first_token_at = now + unlucky / own_rate + first_token
    return position / (own_rate + other_rate) if trusted and own_rate + other_rate else None


def overloaded(work: Work, cause: str, wait: float | None) -> Refuse:
    retry_after = min(
        tuning.LONGEST_RETRY_SECONDS, math.ceil(wait or (1 if work.lane == "interactive" else 30))
    )
    return Refuse(work, "overloaded", f"the {work.lane} lane is overloaded: {cause}", retry_after)


def timed_out(claim: Claim, cause: str | None, now: float) -> Refuse:
    work = claim.work
    message = f"waited {format_duration(round(now - claim.arrived_at, 1))} in the {work.lane} lane"
    if cause is None:
        up = claim.flow is not None and any(group.up for group in claim.flow.reach.groups)
        cause = "no slot came free" if up else "no endpoint was healthy"
    return Refuse(
        work, "timeout", f"{message}: {cause}", 1.0 if work.lane == "interactive" else 30.0
    )
