"""Which running work gives up its slot. Every preemption for another request is chosen here."""

from collections.abc import Callable, Iterable
from heapq import nsmallest
from itertools import islice

from crossdock_policies import tuning
from crossdock_policies.claim import Claim, Priority
from crossdock_policies.fleet.endpoints import EndpointState, Slot


def reclaim(
    endpoint: EndpointState,
    slots: int,
    tokens: float,
    for_priority: Priority,
    now: float,
    is_fair: Callable[[Slot], bool] | None = None,
) -> list[Slot]:
    """The work that loses least by freeing so many slots and KV tokens. It may free fewer."""
    newest: Iterable[Slot] = filter(is_fair, _yielding(endpoint, for_priority))
    candidates = list(islice(newest, None if tokens else max(slots, tuning.MAX_CANDIDATES)))
    if tokens:  # only work that is decoding holds KV cache. Work sent whole has no first token.
        candidates = [slot for slot in candidates if not _waits_for_first_token(slot)]
    victims = []
    for slot in nsmallest(
        len(candidates) if tokens else slots, candidates, lambda s: _loss(s, now)
    ):
        if slots <= 0 and tokens <= 0:
            break
        victims.append(slot)
        slots -= slot.size
        tokens -= slot.estimated_kv_tokens(now) if tokens > 0 else 0
    return victims


def has_slots_for(claim: Claim, endpoint: EndpointState) -> bool:
    """Whether the claim could start there now, by preempting others if it is interactive."""
    missing = endpoint.running + endpoint.slots_for(claim) - max(1, endpoint.limit)
    if missing > 0 and claim.lane == "interactive" and endpoint.load.batch:
        missing -= sum(s.size for s in islice(_yielding(endpoint, Priority.INTERACTIVE), missing))
    return missing <= 0


def has_stuck_call(endpoint: EndpointState, lanes_goal: float | None, now: float) -> bool:
    """Whether a call has a slot, but waits in the engine because batch work fills its KV cache.

    An engine's priority only orders its queue, so nothing there frees the cache for such a call.
    """
    load, size, used = endpoint.load, endpoint.cache_tokens, endpoint.kv_tokens
    if not (load.prefill_tokens and load.batch and size):
        return False
    if used is not None and used + load.prefill_tokens < size * tuning.KV_FULL:
        return False
    return any(_is_stuck(slot, lanes_goal, now) for slot in endpoint.slots)


def _is_stuck(call: Slot, lanes_goal: float | None, now: float) -> bool:
    claim = call.claim
    goal = claim.ttft_p95 or lanes_goal
    if goal is None or claim.lane == "batch" or not claim.stream or call.first_token_at is not None:
        return False
    prefill_seconds = call.speed.unloaded_ttft.at(call.prefill_tokens) or 0.0
    timeout = max(goal * tuning.STUCK_ABOVE, prefill_seconds * tuning.SLOW_TTFT[0])
    return now - max(call.started_at, call.endpoint.prefill_moved_at) > timeout


def _yielding(endpoint: EndpointState, to: Priority) -> Iterable[Slot]:
    """Newest first. A call takes any slot that it may, but a job only one that loses no tokens."""
    newest = reversed(endpoint.slots)
    if to == Priority.INTERACTIVE:
        return (s for s in newest if s.can_be_cut) if endpoint.group.pool.yields_to_chat else ()
    return (s for s in newest if s.claim.job and s.resumable and s.first_token_at is not None)


def _waits_for_first_token(slot: Slot) -> bool:
    return slot.first_token_at is None and (slot.resumable or slot.claim.stream)


def _loss(slot: Slot, now: float) -> tuple[bool, int, float]:
    """Work that resumes loses only a prefill. Of other work, what has often restarted is last."""
    claim, seconds = slot.claim, now - slot.started_at
    if slot.resumable:
        return False, 0, claim.prompt_tokens + claim.kept_tokens + seconds / slot.pace
    return True, claim.restarts, seconds
