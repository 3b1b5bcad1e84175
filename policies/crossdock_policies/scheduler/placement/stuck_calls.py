"""Calls that have a slot, but wait in the engine because batch work fills its cache.

An engine's priority only orders its queue, so nothing there makes room for them. Each would also
count as slow, and cut the allowance of the whole pool.
"""

from crossdock_policies import tuning
from crossdock_policies.fleet.pools import EndpointState, Slot


def has_stuck_call(endpoint: EndpointState, lanes_goal: float | None, now: float) -> bool:
    if not (endpoint.unread_tokens and endpoint.preemptible and endpoint.cache_tokens):
        return False
    return any(_is_stuck(call, lanes_goal, now) for call in endpoint.interactive)


def _is_stuck(call: Slot, lanes_goal: float | None, now: float) -> bool:
    claim, endpoint = call.claim, call.endpoint
    goal = claim.ttft_p95 or lanes_goal
    if goal is None or not claim.stream or call.first_token_at is not None:
        return False
    reading = endpoint.group.pool.speed(claim.model).quiet_first_token.at(call.tokens_to_read)
    patience = max(goal * tuning.STUCK_ABOVE, (reading or 0.0) * tuning.STUCK_READS)
    return now - max(call.started_at, endpoint.had_room_at) > patience
