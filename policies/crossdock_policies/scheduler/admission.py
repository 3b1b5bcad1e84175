"""Whether a caller who found no slot may wait for one."""

import math

from crossdock_policies import tuning
from crossdock_policies.claim import Claim, Refuse
from crossdock_policies.fleet.endpoints import first_to_end
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.policy.durations import format_duration
from crossdock_policies.policy.schema import BatchLane, InteractiveLane
from crossdock_policies.scheduler.fairness import FairQueue
from crossdock_policies.scheduler.flow import Flow
from crossdock_policies.scheduler.placement.chain import Chain, last_to_drop
from crossdock_policies.scheduler.placement.filters import can_finish_stream
from crossdock_policies.suggest import list_names

_MAX_RETRY_AFTER_SECONDS = 120.0  # the OpenAI SDK ignores a longer Retry-After


def queue_timeout(claim: Claim, lane: InteractiveLane | BatchLane, now: float) -> float:
    """The seconds that a caller may wait for a slot from now. A retry does not reset them."""
    if claim.kept_tokens:
        return max(lane.max_wait, (claim.lane == "batch" and claim.max_wait) or 0.0)
    left = lane.max_wait - claim.waited
    if claim.max_wait is None:
        return left
    assert claim.first_arrived_at is not None
    stated = claim.max_wait - (now - claim.first_arrived_at)
    return stated if claim.lane == "batch" else min(stated, left)


def may_wait_longer(claim: Claim) -> bool:
    """A batch call's partial answer is not lost to a queue, as long as it could be resumed."""
    has_partial_answer = claim.kept_tokens or claim.preemptions > claim.restarts
    if claim.lane != "batch" or claim.flow is None or not has_partial_answer:
        return False
    return any(e.up and can_finish_stream(claim, e) for e in claim.flow.reach.endpoints())


def hopeless(claim: Claim, reach: Reach, chain: Chain, now: float) -> Refuse | None:
    """Returns the refusal for a call that no wait could help, or else None."""
    if refusal := reach.refusal or reach.likely_refusal:
        return Refuse(claim, *refusal)
    if claim.only_elsewhere and all(e.url in claim.avoid for e in reach.endpoints() if e.up):
        return Refuse(claim, "unavailable", "every healthy endpoint has failed this call")
    if claim.bound_to and (members := reach.endpoints()):
        # An endpoint that is down, or not identified yet, may still turn out to be able.
        known = all(e.up and claim.model in e.weights for e in members)
        if known and not any(can_finish_stream(claim, e) for e in members):
            return Refuse(claim, "unavailable", "no endpoint can resume this answer")
    if not any(group.up for group in reach.groups):
        outage = first_to_end(filter(None, (pool.outage(claim) for pool in reach.pools)))
        back_in_time = outage is None or outage.until < claim.expires_at
        if claim.lane == "batch" or claim.revision or (claim.kept_tokens and back_in_time):
            return None
        pools = list_names(pool.name for pool in reach.pools)
        message = f"no healthy endpoint serves {claim.model[:200]!r}; pools tried: {pools}"
        if outage is None:
            return Refuse(claim, "unavailable", message, 1.0)
        return Refuse(claim, "unavailable", f"{message}; {outage.cause}", outage.until - now)
    if chain.work_filters:
        usable = [e for e in reach.endpoints() if e.up or claim.lane == "batch"]
        if verdict := last_to_drop(chain.work_filters, claim, usable):
            return Refuse(claim, *verdict[0].refusal(claim, {e.pool: e for e in verdict[1]}))
    return None


def hopeless_in(flow: Flow, chain: Chain, now: float) -> list[Refuse]:
    refusals = []
    for claim in flow.claims:
        if refusal := hopeless(claim, flow.reach, chain, now):
            refusals.append(refusal)
        elif not claim.kept_tokens:  # if a new call may wait, so may the rest
            break
    return refusals


def predict_wait(claim: Claim, reach: Reach, queue: FairQueue, now: float) -> float | None:
    """Seconds until an interactive call gets a slot. Also notes when its own pools would answer."""
    own_rate = other_rate = first_token = 0.0
    trusted = True
    for group in reach.groups:
        if not group.slots:
            continue
        speed = group.pool.speed(claim.model)
        trusted &= speed.call_seconds.below >= tuning.CALLS_TO_TRUST
        # Batch work that is still there could not be preempted, and may stay for long.
        slots = group.slots * max(0.0, 1 - group.pool.load.batch / group.pool.slots)
        trusted &= slots > 0
        if seconds := speed.call_seconds.value:
            if group.pool in reach.own_pools:
                own_rate += slots / seconds
                usual = speed.ttft.at(claim.prompt_tokens) or 0.0
                first_token = max(first_token, usual + speed.ttft.margin())
            else:
                other_rate += slots / seconds
    waiting: dict[str, int] = {}
    for flow in queue.flows.values():
        if flow.reach.groups == reach.groups:
            waiting[flow.tenant] = waiting.get(flow.tenant, 0) + len(flow.claims)
    # Tenants take turns, so a long queue of someone else's is not all ahead of this call.
    turn = waiting.pop(claim.tenant, 0) + 1
    position = turn + sum(min(turn, count) for count in waiting.values())
    if own_rate and not claim.avoid:
        unlucky = position + tuning.P95_DEVIATIONS * position**0.5
        claim.own_first_token_at = now + unlucky / own_rate + first_token
    return position / (own_rate + other_rate) if trusted and own_rate + other_rate else None


def overloaded(claim: Claim, cause: str, wait: float | None) -> Refuse:
    retry_after = min(
        _MAX_RETRY_AFTER_SECONDS, math.ceil(wait or (1 if claim.lane == "interactive" else 30))
    )
    return Refuse(claim, "overloaded", f"the {claim.lane} lane is overloaded: {cause}", retry_after)


def timed_out(claim: Claim, cause: str | None, now: float) -> Refuse:
    message = f"waited {format_duration(round(now - claim.arrived_at, 1))} in the {claim.lane} lane"
    cause = cause or (claim.flow.reach.missing_revision if claim.flow else None)
    if cause is None:
        up = claim.flow is not None and any(group.up for group in claim.flow.reach.groups)
        cause = "no slot came free" if up else "no endpoint was healthy"
    return Refuse(
        claim, "timeout", f"{message}: {cause}", 1.0 if claim.lane == "interactive" else 30.0
    )
