import random

import pytest

from crossdock_policies.sim.comparison import compare, size_all
from crossdock_policies.sim.hindsight import Hindsight
from crossdock_policies.sim.sizing import SizingError, fleets_by_price
from crossdock_policies.sim.traces import TraceCall
from crossdock_policies.sim.workload import TraceJob, Workload

PROFILE = {"prefill_tokens_per_second": 10_000, "step_ms": 20}
POOLS = {
    "gpu": {"profile": PROFILE, "usd_per_endpoint_hour": 6, "max_concurrency": 8, "engine": "vllm"},
    "tpu": {"profile": PROFILE, "usd_per_endpoint_hour": 4, "max_concurrency": 8, "engine": "vllm"},
}


def ignore(strategy, counts):
    return None


@pytest.fixture
def policy(make_policy):
    return make_policy(pools=POOLS, interactive={"ttft_p95": "240ms"}, batch={"backfill": ["gpu"]})


@pytest.fixture
def workload():
    """Bursts that need a whole GPU for a moment, and a job that needs more than one endpoint."""
    rng = random.Random(1)
    calls = [TraceCall(10 * burst + n / 100, 20, 20) for burst in range(1, 6) for n in range(8)]
    lines = [TraceCall(0, 50, rng.randint(40, 60)) for _ in range(520)]
    return Workload(calls, [TraceJob(0, 60, lines)], 60)


def test_on_one_fleet_a_split_and_a_gate_miss_what_sharing_meets(policy, workload):
    results = compare(policy, workload, {"gpu": 1, "tpu": 1}, True, ignore)[0].results
    assert [n for n, r in results.items() if r.meets_goals] == [
        "crossdock",
        "shared-pool",
        "restart",
    ]
    assert [n for n, r in results.items() if r.preemptions] == ["crossdock", "restart"]
    assert results["gpu-only"].usd > results["static-split"].usd


def test_sizing_finds_each_strategy_its_cheapest_fleet(policy, workload):
    sizing = size_all(policy, workload, True, ignore)
    assert {name: fleet.usd_per_hour for name, fleet in sizing.fleets.items()} == {
        "crossdock": 10,
        "gpu-only": 18,
        "static-split": 14,
        "saturation-gate": 12,
        "shared-pool": 8,
        "restart": 10,
    }
    assert sizing.lower_bound.endpoints == {"gpu": 1, "tpu": 1}


def test_a_large_fleet_takes_few_replays(policy):
    """A burst of 320 calls needs 40 endpoints of 8 slots, though hindsight asks for one."""
    replays, burst = [], Workload([TraceCall(1, 1, 50)] * 320, seconds=2)
    sizing = size_all(policy, burst, False, lambda *replay: replays.append(replay))
    assert 38 <= sizing.fleets["crossdock"].endpoints["gpu"] <= 40
    assert sizing.fleets["crossdock"].endpoints["tpu"] == 0
    assert len(replays) < 80


def test_the_lower_bound_is_the_least_engine_time_at_the_best_price(policy):
    # 1,000 prompt tokens take 0.1 s, and 80 decoded tokens take ten full steps of 20 ms.
    workload = Workload((), [TraceJob(0, 100, [TraceCall(0, 1000, 81)] * 1000)])
    hindsight = Hindsight(policy, workload)
    assert hindsight.least_usd_per_hour() == pytest.approx(3 * 4)
    assert hindsight.could_serve({"gpu": 2, "tpu": 2})
    assert not hindsight.could_serve({"gpu": 1, "tpu": 1})


def test_fleets_come_cheapest_first_and_once_each(policy):
    fleets = fleets_by_price(policy)
    assert [next(fleets)[0] for _ in range(8)] == [0, 4, 6, 8, 10, 12, 12, 14]


def test_sizing_says_when_no_fleet_can_meet_the_goal(policy):
    with pytest.raises(SizingError, match="520 ms on an idle endpoint"):
        size_all(policy, Workload([TraceCall(0, 5000, 1)]), False, ignore)
