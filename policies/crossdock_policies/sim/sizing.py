"""Searches for the cheapest fleet that meets the goals."""

import heapq
from collections.abc import Callable, Iterator, Sequence

import msgspec

from crossdock_policies.policy.schema import Policy
from crossdock_policies.sim.baselines import Strategy
from crossdock_policies.sim.hindsight import Hindsight
from crossdock_policies.sim.profiles import profile_of
from crossdock_policies.sim.replay import Replay, imagined_endpoints
from crossdock_policies.sim.results import GOAL_SHARE, Summary
from crossdock_policies.sim.workload import Workload

Counts = dict[str, int]

_MOST_FLEETS = 200_000
_MOST_REPLAYS = 150


class SizingError(ValueError):
    pass


class SizedFleet(msgspec.Struct):
    endpoints: Counts
    usd_per_hour: float
    setting: str = ""
    result: Summary | None = None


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
    heap = [(0.0, (0,) * len(prices), 0)]
    for _ in range(_MOST_FLEETS):
        if not heap:
            return
        usd, sizes, first = heapq.heappop(heap)
        yield round(usd, 6), dict(zip(prices, sizes, strict=True)) | fixed
        # Growing only pools from `first` on reaches each fleet once.
        for index, price in list(enumerate(prices.values()))[first:]:
            grown = (*sizes[:index], sizes[index] + 1, *sizes[index + 1 :])
            heapq.heappush(heap, (usd + price, grown, index))


def lower_bound(policy: Policy, workload: Workload) -> SizedFleet | None:
    """The cheapest fleet that hindsight does not rule out."""
    hindsight = Hindsight(policy, workload)
    for usd, counts in fleets_by_price(policy):
        if _might_do(policy, workload, hindsight, counts):
            return SizedFleet(counts, usd)
    return None


class Sizer:
    """Remembers its replays, so that sizing again at other prices costs little."""

    def __init__(
        self,
        variants: Sequence[Strategy],
        workload: Workload,
        on_replay: Callable[[Strategy, Counts], None] = lambda strategy, counts: None,
    ) -> None:
        self._variants, self._workload, self._on_replay = variants, workload, on_replay
        self._hindsight = Hindsight(variants[0].policy, workload)
        self._results: dict[tuple[str, frozenset[tuple[str, int]]], Summary] = {}
        self._too_small: list[tuple[str, Counts]] = []
        """Fleets that failed, cut down to the pools that could have been the cause."""

    def cheapest(self, priced: Policy | None = None) -> SizedFleet | None:
        """None if the search gave up. `priced` gives other prices for the same pools."""
        policy = self._variants[0].policy
        check_goal_is_reachable(policy, self._workload)
        limit = len(self._results) + _MOST_REPLAYS
        for usd, counts in fleets_by_price(priced or policy):
            if len(self._results) > limit:
                break
            if _might_do(policy, self._workload, self._hindsight, counts):
                for strategy in self._variants:
                    if result := self._passing_result(strategy, counts):
                        return SizedFleet(counts, usd, strategy.setting, result)
        return None

    def _passing_result(self, strategy: Strategy, counts: Counts) -> Summary | None:
        key = (strategy.setting, frozenset(counts.items()))
        if key not in self._results:
            if any(
                setting == strategy.setting and all(counts[n] <= failed[n] for n in failed)
                for setting, failed in self._too_small
            ):
                return None
            self._on_replay(strategy, counts)
            policy = strategy.policy
            endpoints = imagined_endpoints(policy, counts)
            replay = Replay(policy, self._workload, endpoints, placement=strategy.placement)
            record = replay.run(stop_on_failure=True)
            result = self._results[key] = record.summary(policy)
            if not result.meets_goals:
                late = any(j.finished is None and j.deadline < record.seconds for j in record.jobs)
                self._too_small.append((strategy.setting, _to_blame(policy, counts, result, late)))
        result = self._results[key]
        return result if result.meets_goals else None


def _to_blame(policy: Policy, counts: Counts, result: Summary, late: bool) -> Counts:
    """Where the lanes share no pool, one lane's failure says nothing of the other's pools."""
    chat, batch = set(policy.lanes.used_pools("interactive")), set(policy.lanes.used_pools("batch"))
    if chat & batch or result.refused:
        return counts
    return {name: counts[name] for name in (batch if late else chat)}


def _might_do(policy: Policy, workload: Workload, hindsight: Hindsight, counts: Counts) -> bool:
    has_chat_pool = any(counts[name] for name in policy.lanes.interactive.pools)
    return (has_chat_pool or not workload.calls) and hindsight.could_serve(counts)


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
