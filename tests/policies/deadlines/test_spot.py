"""Spot capacity, through the production scheduler and the simulator's autoscalers."""

import math
import random

import pytest

from crossdock_policies.deadlines.scaling import Shortage
from crossdock_policies.deadlines.spot_history import SpotHistory
from crossdock_policies.policy.oversights import oversights
from crossdock_policies.sim.autoscaler import Autoscaled
from crossdock_policies.sim.replay import Replay
from crossdock_policies.sim.spot import Availability, generate
from crossdock_policies.sim.traces import TraceCall
from crossdock_policies.sim.workload import TraceJob, Workload

START, HOUR = 600, 3600
ALWAYS, NEVER = Availability([0], [1]), Availability([0], [0])


def rented(name, billing, price, **more):
    return {
        "accelerator": "tpu",
        "engine": "vllm",
        "endpoints": [f"k8s+http://{name}"],
        "models": ["m"],
        "scale": {"deployment": name, "max": 2},
        "start_time": f"{START}s",
        "billing": billing,
        "usd_per_endpoint_hour": price,
        "profile": {"prefill_tokens_per_second": 1e6, "step_ms": 100},
    } | more


def fleet(**more):
    pools = {
        "spot": rented("spot", "spot", 0.3, **more),
        "tpu": rented("tpu", "on_demand", 1, **more),
    }
    return {"pools": pools, "batch": {"pools": ["spot", "tpu"]}}


def night(make_policy, spot, deadline=4 * HOUR, notice=0, **more):
    """Runs two hours of work for a whole pool. Returns the job's end, and each pool's rentals."""
    chance = random.Random(1)
    lines = [TraceCall(0, 100, chance.randint(600, 1800)) for _ in range(240)]
    autoscaled = {
        "spot": Autoscaled(START, 0, 2, 60, spot, notice),
        "tpu": Autoscaled(START, 0, 2, 60),
    }
    workload = Workload((), [TraceJob(0, deadline, lines)])
    policy = make_policy(**fleet(**more))
    record = Replay(policy, workload, [], autoscaled=autoscaled, tick_seconds=60).run()
    hours = {
        pool: sum(
            e.billed_seconds(True, record.seconds) for e in record.endpoints if e.pool == pool
        )
        / 2
        / HOUR
        for pool in autoscaled
    }
    return record, hours


def test_while_spot_lasts_the_fallback_runs_only_to_be_measured(make_policy):
    record, hours = night(make_policy, ALWAYS)
    assert record.jobs[0].finished
    assert hours["tpu"] < 0.2 and 2 < hours["spot"] < 2.3


def test_with_no_spot_the_fallback_starts_late_and_still_in_time(make_policy):
    record, hours = night(make_policy, NEVER, deadline=6 * HOUR)
    assert record.jobs[0].finished > 5 * HOUR
    assert hours["spot"] == 0 and hours["tpu"] < 2.5


@pytest.mark.parametrize("quota", [False, True], ids=["own limits", "one quota"])
@pytest.mark.parametrize("minutes", [5, 25, 70, 125])
def test_the_deadline_holds_whenever_spot_vanishes(make_policy, minutes, quota):
    def with_quota(**changes):
        return make_policy(**changes, quotas={"chips": 2})

    spot, shared = Availability([0, minutes * 60], [1, 0]), {"quota": "chips"} if quota else {}
    record, _ = night(with_quota, spot, deadline=2.7 * HOUR, **shared)
    assert record.jobs[0].finished
    assert sum(e.lost_slot_seconds for e in record.endpoints) < 60, "answers resume"


def test_paid_capacity_is_given_back_when_spot_returns(make_policy):
    record, hours = night(make_policy, Availability([0, HOUR], [0, 1]), deadline=2.7 * HOUR)
    assert record.jobs[0].finished
    assert hours["tpu"] < 1.2 and hours["spot"] > 1


@pytest.fixture
def driver(drive):
    """An endpoint does two lines a second, and both rented pools are at zero."""
    driver = drive(**fleet())
    for pool in ("spot", "tpu"):
        driver.endpoint(pool, f"k8s+http://{pool}")
        driver.measure("batch", seconds=1, pool=pool)
        driver.send("endpoint_removed", pool, f"k8s+http://{pool}")
    return driver


def test_the_plan_says_when_paid_capacity_would_start(driver):
    forecast = driver.ask("check_job", driver.demand(lines=14_400, due_in=4 * HOUR)).forecast
    paid, spot = forecast.plan
    assert (spot.pool, spot.endpoints, spot.starts_at) == ("spot", 2, None)
    assert (paid.pool, paid.billing, paid.endpoints) == ("tpu", "on_demand", 2)
    latest = driver.now + 3 * HOUR - START
    assert latest - 300 < paid.starts_at < latest
    assert (forecast.on_time, forecast.needs_spot, forecast.waiting) == (True, False, None)


def test_a_deadline_that_only_spot_can_meet_uses_every_pool_and_says_so(driver):
    driver.job(lines=20_000, due_in=START + HOUR)
    driver.wait(300)
    assert driver.ask("forecasts")["job"].needs_spot
    assert [math.ceil(driver.ask("read_scale", p).needed) for p in ("spot", "tpu")] == [2, 2]


def test_a_pools_availability_and_lifetimes_are_learned(driver):
    driver.job(lines=10**7, due_in=100 * HOUR)
    for minute in range(24 * 60):
        driver.ask("read_scale", "spot")
        is_up = minute % 60 < 15
        driver.scheduler.shortage_changed("spot", None if is_up else Shortage(0, "no capacity"))
        driver.wait(60)
    history = driver.ask("shared_scales")["spot"].history
    assert history.availability == pytest.approx(0.3, abs=0.05)
    assert history.lifetime_seconds == pytest.approx(20 * 60, rel=0.2)
    assert history.useful_share(START) < SpotHistory().useful_share(START)


def test_generated_zones_have_the_published_statistics():
    shares = []
    for seed in map(str, range(20)):
        zone = generate(seed, 2000 * HOUR)
        shares.append(sum(zone.at(hour * HOUR) for hour in range(2000)) / 2000)
    assert generate("1", HOUR) == generate("1", HOUR)
    assert 0.1 < min(shares) < 0.35 and 0.75 < max(shares) < 0.97


def test_a_lane_that_has_only_spot_pools_gets_a_warning(make_policy):
    changes = fleet() | {"batch": {"pools": ["spot"]}, "interactive": {"pools": ["spot"]}}
    said = " ".join(finding.message for finding in oversights(make_policy(**changes)))
    assert "chat fails whenever" in said and "no deadline is safe" in said
