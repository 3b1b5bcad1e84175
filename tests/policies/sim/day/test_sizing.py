import pytest

from crossdock_policies.sim.baselines import Strategy
from crossdock_policies.sim.day.fleet import replay_day
from crossdock_policies.sim.day.load import DayLoad, build_day
from crossdock_policies.sim.day.sizing import DaySizer
from crossdock_policies.sim.sizing import SizingError
from crossdock_policies.sim.workload import Workload

PROFILE = {"prefill_tokens_per_second": 5000, "step_ms": 10, "sequence_ms": 4}
POOL = {"profile": PROFILE, "usd_per_endpoint_hour": 6, "engine": "vllm"}
LOAD = DayLoad(1, 200, 50, job_lines=100_000, line_prompt_tokens=200, line_output_tokens=100)


@pytest.fixture
def policy(make_policy):
    goals = {"ttft_p95": "1s", "tpot_p95": "50ms"}
    return make_policy(pools={"gpu": POOL, "tpu": POOL}, interactive=goals)


def test_an_agent_waits_for_each_answer_and_finds_its_context_cached(policy):
    day = Workload(seconds=600, runs=build_day(DayLoad(0, agent_runs=5000, turns=4), 600).runs[:1])
    record = replay_day(Strategy("crossdock", policy), {"gpu": 0, "tpu": 1}, day)
    pairs = zip(record.calls, record.calls[1:], strict=False)
    gaps = [after.at - before.at - before.seconds for before, after in pairs]
    assert gaps == pytest.approx(day.runs[0].pauses)
    assert record.summary(policy).pools[0].prefix_hits > 0.5


def test_each_fleet_meets_both_goals_and_another_price_takes_no_replay(policy):
    replays = []
    sizer = DaySizer(policy, LOAD, lambda *replay: replays.append(replay), seconds=60)
    sizing = sizer.size()
    for fleet in sizing.fleets.values():
        assert fleet.result.meets_goals
        assert fleet.result.token_seconds_p95 <= 0.05
        assert fleet.usd_per_hour >= sizing.lower_bound.usd_per_hour
    replays.clear()
    assert sizer.size({"tpu": 1}).fleets["crossdock"].endpoints["gpu"] == 0
    assert sizer.size({"tpu": 60}).fleets["crossdock"].endpoints["tpu"] == 0
    assert not replays
    slower = sizer.scaled({"tpu": 0.5}).size(against=["tpu-only"])
    assert slower.fleets["tpu-only"].usd_per_hour > sizing.fleets["tpu-only"].usd_per_hour
    assert all(counts["tpu"] for _, counts in replays)


def test_a_fleet_carries_a_peak_that_a_short_day_would_queue_through(policy):
    load = DayLoad(0.5, 200, 50, shape=[1] * 143 + [12])
    fleet = DaySizer(policy, load, seconds=60).size(against=()).fleets["crossdock"]
    peak = build_day(DayLoad(5.5, 200, 50, shape=[1]), 600)
    result = replay_day(fleet.strategy, fleet.endpoints, peak).summary(fleet.strategy.policy)
    assert not result.refused
    assert result.first_token_p50 < 1


def test_a_day_needs_a_pool_for_each_lane(make_policy):
    with pytest.raises(SizingError, match="two pools"):
        DaySizer(make_policy(pools={"gpu": POOL, "tpu": POOL}, batch={"pools": ["gpu"]}), LOAD)
