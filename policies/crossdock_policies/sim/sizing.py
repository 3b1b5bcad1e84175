"""The search for the cheapest fleet that meets the goals.

`smallest_fleet` sizes one pool while the others stay fixed, and `search` does so beside each mix of
the others. Traces, days and advice differ in the mixes that they try, and how they judge one.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Protocol, TypeVar

import msgspec

from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.sim.baselines import Strategy
from crossdock_policies.sim.hindsight import Hindsight
from crossdock_policies.sim.profiles import profile_of
from crossdock_policies.sim.results import GOAL_SHARE, Summary
from crossdock_policies.sim.workload import Workload

Counts = dict[str, int]
"""The number of endpoints in each pool."""
Ladder = Sequence[Strategy]
"""The settings of one strategy, ordered from the least batch work admitted to the most."""
OnReplay = Callable[[Strategy, Counts], None]

MAX_OVER_BOUND = 4
"""A search gives up at this many times the endpoints that hindsight would need."""
_MAX_FLEETS = 200_000
_MAX_REPLAYS = 150
_BURST_ENDPOINTS = 64
"""A trace may need this many endpoints more, for the bursts that hindsight ignores."""


class _HasPrice(Protocol):
    @property
    def usd_per_hour(self) -> float: ...


_Fleet = TypeVar("_Fleet")
_Setting = TypeVar("_Setting")
_Priced = TypeVar("_Priced", bound=_HasPrice)


class SizingError(ValueError):
    """No search can succeed with this policy and workload."""


class SizedFleet(msgspec.Struct):
    """A fleet that a search found, with its price and the replay that it passed."""

    endpoints: Counts
    usd_per_hour: float
    setting: str = ""
    result: Summary | None = None


def search(
    bounds: Iterable[tuple[float, Counts]],
    pool: str,
    size_pool: Callable[[float, Counts, float], _Priced | None],
) -> _Priced | None:
    """The cheapest fleet, found by sizing `pool` beside each mix of the other pools.

    `bounds` gives the least that each mix can cost, in rising order. `size_pool` takes one of them
    and the price to beat. The search ends when no mix can beat the best fleet so far.
    """
    best, to_beat, tried = None, math.inf, set()
    for usd, counts in bounds:
        if usd >= to_beat:
            break
        if (mix := tuple((counts | {pool: 0}).items())) not in tried:
            tried.add(mix)
            if (found := size_pool(usd, counts, to_beat)) and found.usd_per_hour < to_beat:
                best, to_beat = found, found.usd_per_hour
    return best


def smallest_fleet(
    replay: Callable[[_Setting, Counts], _Fleet | Lane],
    ladders: Iterable[Sequence[_Setting]],
    others: Counts,
    pool: str,
    sizes: range,
    guess: int,
) -> _Fleet | None:
    """The passing fleet whose `pool` has the smallest of `sizes`, under any of the settings.

    `replay` returns the fleet, or the lane whose goal it missed. The search steps away from `guess`
    in doubling strides and then bisects, assuming that more endpoints never do harm.
    """
    best, high = None, sizes.stop - 1
    for ladder in ladders:
        low, size, stride, passed, failed = sizes.start, high if best else guess, 1, False, False
        while low <= high:
            size = max(low, min(high, size))
            if found := _tuned(replay, ladder, others | {pool: size}):
                best, passed, high, size = found, True, size - 1, size - stride
            else:
                failed, low, size = True, size + 1, size + stride
            stride *= 2
            if passed and failed:
                size = (low + high) // 2
    return best


def _tuned(
    replay: Callable[[_Setting, Counts], _Fleet | Lane], ladder: Sequence[_Setting], counts: Counts
) -> _Fleet | None:
    """Bisects the settings: slow chat needs less batch work admitted, and late jobs need more."""
    while ladder:
        middle = len(ladder) // 2
        found = replay(ladder[middle], counts)
        if not isinstance(found, str):
            return found
        ladder = ladder[:middle] if found == "interactive" else ladder[middle + 1 :]
    return None


def fleets_by_price(policy: Policy) -> Iterator[tuple[float, Counts]]:
    """Fleets from the cheapest up. A pool that bills by the token keeps the policy's endpoints."""
    used = policy.lanes.used_pools()
    fixed, prices = dict.fromkeys(policy.pools.keys() - used, 0), {}
    for name, pool in policy.pools.items():
        if name not in used:
            continue
        if pool.usd_per_million_tokens is not None:
            fixed[name] = len(pool.endpoints)
        elif pool.usd_per_endpoint_hour:
            prices[name] = pool.usd_per_endpoint_hour
        else:
            raise SizingError(f"sizing needs a price; give pool {name!r} a usd_per_endpoint_hour")
    return ((usd, counts | fixed) for usd, counts in by_price(prices))


def by_price(prices: Mapping[str, float]) -> Iterator[tuple[float, Counts]]:
    """Every mix of endpoints at these hourly prices, from the cheapest up."""
    heap = [(0.0, (0,) * len(prices), 0)]
    for _ in range(_MAX_FLEETS):
        if not heap:
            return
        usd, sizes, first = heapq.heappop(heap)
        yield round(usd, 6), dict(zip(prices, sizes, strict=True))
        # Growing only pools from `first` on reaches each fleet once.
        for index, price in list(enumerate(prices.values()))[first:]:
            grown = (*sizes[:index], sizes[index] + 1, *sizes[index + 1 :])
            heapq.heappush(heap, (usd + price, grown, index))


def cheapest_fleet(ladder: Ladder, workload: Workload, on_replay: OnReplay) -> SizedFleet | None:
    """The cheapest fleet that the search finds for a trace within its limit of replays."""
    policy = ladder[0].policy
    check_goal_is_reachable(policy, workload)
    hourly = {n: p for n, p in policy.pools.items() if p.usd_per_million_tokens is None}
    prices = {name: pool.usd_per_endpoint_hour or 0.0 for name, pool in hourly.items()}
    used = [*policy.lanes.interactive.pools, *policy.lanes.used_pools()]
    pool, replays = next((name for name in used if name in hourly), used[0]), 0

    def replay(strategy: Strategy, counts: Counts) -> SizedFleet | Lane:
        nonlocal replays
        replays += 1
        on_replay(strategy, counts)
        record = strategy.replay(workload, counts).run(stop_on_failure=True)
        if record.failed_lane or not (result := record.summary(strategy.policy)).meets_goals:
            return record.failed_lane or "interactive"
        usd = sum(price * counts[name] for name, price in prices.items())
        return SizedFleet(counts, round(usd, 6), strategy.setting, result)

    def size_pool(usd: float, bound: Counts, to_beat: float) -> SizedFleet | None:
        low = high = bound[pool]
        if to_beat < math.inf:  # Only a fleet that is strictly cheaper is worth a replay.
            high += int((to_beat - usd - 1e-7) / prices[pool])
        elif pool in hourly:
            high = MAX_OVER_BOUND * low + _BURST_ENDPOINTS
        # The largest size goes first, since its failure rules out this whole mix.
        largest = _tuned(replay, ladder, bound | {pool: high})
        return largest and (
            smallest_fleet(replay, [ladder], bound, pool, range(low, high), low) or largest
        )

    bounds = takewhile(lambda _: replays <= _MAX_REPLAYS, possible_fleets(policy, workload))
    return search(((each.usd_per_hour, each.endpoints) for each in bounds), pool, size_pool)


def possible_fleets(policy: Policy, workload: Workload) -> Iterator[SizedFleet]:
    """The fleets that hindsight does not rule out, from the cheapest up."""
    hindsight = Hindsight(policy, workload)
    for usd, counts in fleets_by_price(policy):
        has_chat_pool = any(counts[name] for name in policy.lanes.interactive.pools)
        if (has_chat_pool or not workload.calls) and hindsight.could_serve(counts):
            yield SizedFleet(counts, usd)


def check_goal_is_reachable(policy: Policy, workload: Workload) -> None:
    lane = policy.lanes.interactive
    if not workload.calls:
        return
    if lane.ttft_p95 is None:
        raise SizingError("sizing needs a goal; set lanes.interactive.ttft_p95")
    if any(call.prefix for call in workload.calls):
        return  # cache hits may make up for slow prefill
    prompts = sorted(call.prompt_tokens for call in workload.calls)
    tokens = prompts[int((len(prompts) - 1) * GOAL_SHARE)]
    profiles = [profile_of(policy.pools[name])[0] for name in lane.pools + lane.spill]
    best = min(tokens / p.prefill_tokens_per_second + p.step_ms / 1000 for p in profiles)
    if best > lane.ttft_p95:
        raise SizingError(
            f"no fleet can meet ttft_p95: 5% of the prompts have {tokens:,} tokens or more, "
            f"which take {best * 1000:.0f} ms on an idle endpoint"
        )
