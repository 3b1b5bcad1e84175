"""What each call shows about a pool's speed, and about the harm that batch work does there."""

import math

from crossdock_policies import tuning
from crossdock_policies.fleet.endpoints import Slot
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.fleet.speed import Speed
from crossdock_policies.policy.schema import InteractiveLane


def learn_from_first_token(
    slot: Slot, arrived_at: float, lane: InteractiveLane, now: float
) -> None:
    pool, seconds = slot.endpoint.group.pool, now - slot.started_at
    if slot.claim.lane == "batch" or seconds < 0:
        return
    speed = slot.speed
    speed.ttft.add(slot.prefill_tokens, seconds)
    speed.ttft_sampled_at = now
    if slot.beside_batch or pool.throttle.fraction < 1:
        # The wait for a slot counts too: batch work that slows decoding makes chat fill the slots.
        waited = now - arrived_at if pool.serves_chat else seconds
        _judge(slot, pool, waited > _ttft_limit(lane, speed, slot), now)
    if not slot.beside_batch:
        speed.unloaded_ttft.add(slot.prefill_tokens, seconds)


def learn_from_success(
    slot: Slot, lane: InteractiveLane, prompt_tokens: int, output_tokens: int, now: float
) -> None:
    endpoint, seconds = slot.endpoint, now - slot.started_at
    if seconds < 0:
        return
    pool = endpoint.group.pool
    speed = slot.speed
    sharing = (slot.running_at_start + endpoint.running) / 2
    if 0 < endpoint.limit < pool.settings.max_concurrency:  # other replicas load it as we do
        sharing *= pool.settings.max_concurrency / endpoint.limit
    speed.record(prompt_tokens, output_tokens, seconds, sharing)
    if slot.claim.lane == "batch":
        return
    speed.call_seconds.add(seconds)
    if slot.first_token_at is None:  # only the total time is known
        if slot.beside_batch or pool.throttle.fraction < 1:
            limit = _tpot_limit(lane, speed, slot) * max(1, output_tokens)
            ttft = _ttft_limit(lane, speed, slot)
            _judge(slot, pool, seconds > limit + (ttft if ttft < math.inf else limit), now)
        if not slot.beside_batch and output_tokens:
            speed.unloaded_tpot.add(seconds, output_tokens)
    elif output_tokens > 1:
        decoding = max(0.0, now - slot.first_token_at)
        if not slot.beside_batch:
            if not endpoint.load.batch:
                speed.unloaded_tpot.add(decoding, output_tokens - 1)
        elif decoding > _tpot_limit(lane, speed, slot) * (output_tokens - 1):
            _judge(slot, pool, True, now)


def _judge(slot: Slot, pool: PoolState, slow: bool, now: float) -> None:
    goals = slot.claim.ttft_p95, slot.claim.tpot_p95
    if not slow:
        pool.throttle.note_fast(goals, now)
    elif slot.beside_batch:
        pool.throttle.note_slow(slot.started_at, pool.load.batch / max(1, pool.slots), goals, now)


def _ttft_limit(lane: InteractiveLane, speed: Speed, slot: Slot) -> float:
    unloaded = speed.unloaded_ttft.at(slot.prefill_tokens)
    return _limit(slot.claim.ttft_p95 or lane.ttft_p95, unloaded, *tuning.SLOW_TTFT)


def _tpot_limit(lane: InteractiveLane, speed: Speed, slot: Slot) -> float:
    goal = slot.claim.tpot_p95 or lane.tpot_p95
    # Only a stated goal outranks a deadline.
    if goal is None and slot.endpoint.group.pool.deadline_at_risk:
        return math.inf
    return _limit(goal, speed.unloaded_tpot.value, *tuning.SLOW_TPOT)


def _limit(goal: float | None, unloaded: float | None, times: float, plus: float) -> float:
    """The time above which batch work is held to blame."""
    if goal is None:
        return math.inf if unloaded is None else unloaded * times + plus
    return max(goal, (unloaded or 0.0) * tuning.UNLOADED_MARGIN)
