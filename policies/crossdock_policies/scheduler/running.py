"""The books of running work: who holds which slot, and what each call shows about speed."""

from crossdock_policies.fleet.groups import Endpoint
from crossdock_policies.fleet.pools import PoolState
from crossdock_policies.policy.schema import InteractiveLane
from crossdock_policies.scheduler.backfill import first_token_limit, token_limit
from crossdock_policies.scheduler.claim import Claim


def occupy(claim: Claim, endpoint: Endpoint, now: float, protect: bool) -> None:
    """With `protect`, batch work is not preemptible where it otherwise would be."""
    work, group = claim.work, endpoint.group
    pool = group.pool
    claim.endpoint, claim.started_at = endpoint, now
    claim.running_at_start = endpoint.running + 1
    claim.tokens_to_read = endpoint.unread_tokens + work.prompt_tokens
    if work.stream:
        endpoint.unread_tokens = claim.tokens_to_read
    if work.lane == "interactive":
        claim.via = "own" if pool.serves_chat else "spill"
        claim.beside_batch = endpoint.running > endpoint.interactive
        pool.interactive += 1
        endpoint.interactive += 1
        if endpoint.interactive > endpoint.peak_interactive:
            endpoint.peak_interactive = endpoint.interactive
    else:
        claim.via = "own" if pool.serves_batch or work.eval else "backfill"
        pool.batch += 1
        pool.lines += work.job is not None
        claim.firm = work.eval or work.stream or protect
        pool.firm += claim.firm
        if not (work.eval or protect) and (pool.serves_chat or not pool.serves_batch):
            pool.preemptible[claim] = endpoint.preemptible[claim] = None
    group.set_load(endpoint, endpoint.running + 1)
    if work.prefix and group.up > 1:
        group.prefixes.record(work.prefix, endpoint)


def vacate(claim: Claim, endpoint: Endpoint) -> None:
    work, pool = claim.work, endpoint.group.pool
    if work.stream and claim.first_token_at is None:
        endpoint.unread_tokens -= work.prompt_tokens
    if work.lane == "interactive":
        pool.interactive -= 1
        endpoint.interactive -= 1
    else:
        pool.batch -= 1
        pool.lines -= work.job is not None
        pool.firm -= claim.firm
        pool.preemptible.pop(claim, None)
        endpoint.preemptible.pop(claim, None)
    endpoint.group.set_load(endpoint, endpoint.running - 1)
    claim.endpoint = claim.first_token_at = None


def note_first_token(claim: Claim, endpoint: Endpoint, lane: InteractiveLane, now: float) -> None:
    work, pool = claim.work, endpoint.group.pool
    claim.first_token_at = now
    if work.stream:
        endpoint.unread_tokens -= work.prompt_tokens
    if work.lane == "batch":  # the caller has bytes now, so it is never preempted
        pool.preemptible.pop(claim, None)
        endpoint.preemptible.pop(claim, None)
        return
    seconds = now - claim.started_at
    if seconds < 0:
        return
    speed = pool.speed(work.model)
    speed.first_token.add(claim.tokens_to_read, seconds)
    speed.first_token_at = now
    if claim.beside_batch or pool.throttle.fraction < 1:
        # The wait for a slot counts too: batch work that slows decoding makes chat fill the slots.
        limit = first_token_limit(lane, speed, claim.tokens_to_read)
        waited = now - claim.arrived_at if pool.serves_chat else seconds
        _judge(claim, pool, waited > limit, now)
    if not claim.beside_batch:
        speed.quiet_first_token.add(claim.tokens_to_read, seconds)


def note_success(
    claim: Claim,
    endpoint: Endpoint,
    lane: InteractiveLane,
    prompt_tokens: int,
    output_tokens: int,
    now: float,
) -> None:
    seconds = now - claim.started_at
    if seconds < 0:
        return
    pool = endpoint.group.pool
    speed = pool.speed(claim.work.model)
    sharing = (claim.running_at_start + endpoint.running) / 2
    if 0 < endpoint.limit < pool.settings.max_concurrency:  # other replicas load it as we do
        sharing *= pool.settings.max_concurrency / endpoint.limit
    speed.record(prompt_tokens, output_tokens, seconds, sharing)
    if claim.work.lane == "batch":
        return
    speed.call_seconds.add(seconds)
    if claim.first_token_at is None:  # only the total time is known
        if claim.beside_batch or pool.throttle.fraction < 1:
            limit = token_limit(lane, speed, pool.hurried) * max(1, output_tokens)
            reading = first_token_limit(lane, speed, claim.tokens_to_read)
            limit += reading if reading < float("inf") else limit
            _judge(claim, pool, seconds > limit, now)
        if not claim.beside_batch and output_tokens:
            speed.quiet_token_seconds.add(seconds, output_tokens)
    elif output_tokens > 1:
        decoding = max(0.0, now - claim.first_token_at)
        if not claim.beside_batch:
            if endpoint.running == endpoint.interactive:
                speed.quiet_token_seconds.add(decoding, output_tokens - 1)
        elif decoding > token_limit(lane, speed, pool.hurried) * (output_tokens - 1):
            _judge(claim, pool, True, now)


def _judge(claim: Claim, pool: PoolState, slow: bool, now: float) -> None:
    if not slow:
        pool.throttle.note_fast(now)
    elif claim.beside_batch:
        pool.throttle.note_slow(claim.started_at, pool.batch / max(1, pool.slots), now)
