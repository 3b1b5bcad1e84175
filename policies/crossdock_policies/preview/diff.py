"""What a policy edit would do: in words, and to recent traffic."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from crossdock_policies.fleet.affinity import token_blocks
from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.policy.schema import Policy, Profile
from crossdock_policies.preview.endpoints import endpoints_under
from crossdock_policies.sim.fit import profile_from_calls
from crossdock_policies.sim.recorded import RecordedCall
from crossdock_policies.sim.replay import Replay
from crossdock_policies.sim.results import CallOutcome, Record, percentile
from crossdock_policies.sim.traces import BLOCK_TOKENS, TraceCall
from crossdock_policies.sim.workload import Workload


class Move(msgspec.Struct, frozen=True):
    """The number of calls that an edit would move from one lane and pool to another."""

    source: str
    """A lane and pool such as `interactive/gpu`, or a refusal such as `refused: unknown_model`."""
    target: str
    calls: int


class Effect(msgspec.Struct, frozen=True):
    """Simulated figures of one policy."""

    usd: float | None
    """The whole fleet's bill for the recorded period; None if a pool has no price."""
    usd_of_calls: float | None
    """The part of the bill that the calls' slot time and tokens account for."""
    first_token_p50: float | None
    first_token_p95: float | None
    """The percentiles of TTFT count only interactive calls."""
    call_seconds_p95: float | None
    """The p95 time from arrival to end, over all calls."""
    refused: int


class ChangeReplay(msgspec.Struct, frozen=True):
    """The result of replaying recent calls under the old and the new policy."""

    calls: int
    seconds: float
    moved: int
    moves: list[Move]
    before: Effect
    after: Effect


def replay_change(
    old: Policy, new: Policy, calls: Sequence[RecordedCall], endpoints: Sequence[EndpointStatus]
) -> ChangeReplay:
    """Simulate `calls` under both policies. It takes about 0.2 ms of CPU for each call."""
    calls = sorted(calls, key=lambda call: call.at)
    measured = {
        name: profile
        for name in old.pools
        if (profile := profile_from_calls([call for call in calls if call.pool == name]))
    }
    policies = [_with_profiles(policy, old, measured) for policy in (old, new)]
    before, after = records = [_replay(calls, policy, old, endpoints) for policy in policies]
    before.seconds = after.seconds = max(before.seconds, after.seconds)  # bill the same period
    pairs = zip(map(_place, before.calls), map(_place, after.calls), strict=True)
    moves = Counter(pair for pair in pairs if pair[0] != pair[1])
    return ChangeReplay(
        len(calls),
        before.seconds,
        moves.total(),
        [Move(*pair, count) for pair, count in moves.most_common()],
        *map(_effect, records, policies),
    )


def _with_profiles(policy: Policy, old: Policy, measured: dict[str, Profile]) -> Policy:
    changes = {
        name: {"profile": measured[name]}
        for name, pool in policy.pools.items()
        if pool.profile is None and name in measured and pool.chip == old.pools[name].chip
    }
    return policy.with_pools(changes)


def _replay(
    calls: Sequence[RecordedCall], policy: Policy, old: Policy, live: Sequence[EndpointStatus]
) -> Record:
    trace = []
    for call in calls:
        facts = call.facts
        if facts.model not in old.aliases:  # its name has been through the old aliases already
            facts = msgspec.structs.replace(
                facts, model=policy.aliases.get(facts.model, facts.model)
            )
        sizes = facts.prompt_tokens, call.completion_tokens
        prefix = tuple(token_blocks(call.prefix, BLOCK_TOKENS))
        trace.append(
            TraceCall(call.at - calls[0].at, *sizes, prefix, facts, call.needs, call.pool_pin)
        )
    endpoints = endpoints_under(policy, old, live, like_peers=True)
    return Replay(policy, Workload(trace, (), trace[-1].at if trace else 0.0), endpoints).run()


def _place(call: CallOutcome) -> str:
    return f"refused: {call.refusal}" if call.refusal else f"{call.lane}/{call.pool}"


def _effect(record: Record, policy: Policy) -> Effect:
    result = record.summary(policy)
    used = None
    if result.usd is not None:
        used = 0.0
        for pool in result.pools:
            used += (pool.usd or 0.0) * (1 if policy.pools[pool.name].metered else pool.slot_use)
    seconds = sorted(call.seconds for call in record.calls if call.seconds is not None)
    waits = result.first_token_p50, result.first_token_p95
    return Effect(result.usd, used, *waits, percentile(seconds, 0.95), result.refused)
