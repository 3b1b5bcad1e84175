from collections import Counter

import pytest

SPILL = {"spill": ["tpu"], "ttft_p95": "500ms"}
API = {"usd_per_million_tokens": {"input": 1, "output": 2}}


def fleet_of(drive, endpoints, **more):
    urls = [f"http://gpu{n}" for n in range(endpoints)]
    return drive(pools={"gpu": {"endpoints": urls, "max_concurrency": 64}}, **more)


def test_calls_spread_evenly_whether_they_overlap_or_not(drive):
    driver = fleet_of(drive, 4)
    seen = set()
    for _ in range(4):
        seen.add(driver.url_of(call := driver.call()))
        driver.finish(call)
    assert len(seen) == 4
    assert set(Counter(driver.url_of(driver.call()) for _ in range(40)).values()) == {10}


def test_a_retry_waits_for_another_endpoint_but_takes_the_only_one(drive):
    driver = drive()
    avoid = frozenset({"http://gpu"})
    driver.endpoint("gpu", "http://other")
    retries = [driver.call(avoid=avoid) for _ in range(3)]
    assert [driver.url_of(call) for call in driver.running] == ["http://other"] * 2
    driver.endpoint("gpu", "http://other", healthy=False)
    assert driver.url_of(retries[2]) == "http://gpu"


def test_a_prompt_follows_its_prefix_until_that_endpoint_is_too_busy(drive):
    driver = fleet_of(drive, 4)
    for _ in range(40):
        driver.call()
    urls = [driver.url_of(driver.call(prefix=(1, 2, turn))) for turn in range(10, 60)]
    assert len(set(urls[:4])) == 1
    load = Counter(map(driver.url_of, driver.running))
    assert max(load.values()) <= 1.25 * (90 / 4 + 1) + 1


def test_affinity_can_be_switched_off(drive):
    driver = fleet_of(drive, 2, affinity={"enabled": False})
    assert len({driver.url_of(driver.call(prefix=(1, 2))) for _ in range(2)}) == 2


@pytest.mark.parametrize(("call_seconds", "pool"), [(0.2, None), (10, "tpu")])
def test_a_call_spills_only_if_waiting_would_miss_the_goal(drive, call_seconds, pool):
    driver = drive(interactive=SPILL)
    driver.measure(seconds=call_seconds)
    assert [driver.pool_of(driver.call()) for _ in range(3)] == ["gpu", "gpu", pool]


def test_a_call_that_outwaits_its_prediction_spills(drive):
    driver = drive(interactive=SPILL)
    driver.measure(seconds=0.2)
    waiting = [driver.call() for _ in range(3)][-1]
    driver.wait(0.3)
    assert driver.running[waiting].via == "spill"


@pytest.mark.parametrize(("spill_first_token", "pool"), [(0.1, "tpu"), (2.0, "gpu")])
def test_a_slow_pool_with_room_spills_only_to_a_faster_one(drive, spill_first_token, pool):
    driver = drive(interactive=SPILL)
    driver.measure(seconds=spill_first_token, first_token=spill_first_token, pool="tpu")
    driver.measure(seconds=1, first_token=1, pool="gpu")
    assert driver.pool_of(driver.call()) == pool
    driver.wait(3)
    assert driver.pool_of(driver.call()) == "gpu"  # to learn whether it has recovered


def test_a_spill_pool_that_was_slow_once_is_tried_again_later(drive):
    driver = drive(interactive=SPILL)
    driver.measure(seconds=2, first_token=2, pool="tpu")
    driver.measure(seconds=1, first_token=1, pool="gpu", times=40)
    assert [driver.pool_of(driver.call()) for _ in range(2)] == ["tpu", "gpu"]


def test_chat_spills_when_its_own_pool_is_down_unless_it_is_an_eval(drive):
    driver = drive(interactive=SPILL)
    driver.endpoint("gpu", healthy=False)
    assert driver.pool_of(driver.call()) == "tpu"
    assert driver.refused[driver.call(eval=True)].reason == "unavailable"


def test_chat_fills_what_is_paid_for_and_then_the_cheapest(drive):
    cheap = {"usd_per_million_tokens": {"input": 0.1, "output": 0.2}}
    driver = drive(
        pools={"dear": API, "cheap": cheap}, interactive={"pools": ["dear", "cheap", "gpu"]}
    )
    pools = [driver.pool_of(driver.call()) for _ in range(5)]
    assert pools == ["gpu", "gpu", "cheap", "cheap", "dear"]


def test_a_batch_caller_costs_money_only_once_half_its_patience_is_gone(drive):
    driver = drive(pools={"api": API}, batch={"pools": ["tpu", "api"]})
    waiting = [driver.call("batch") for _ in range(3)][-1]
    driver.wait(110)
    assert driver.pool_of(waiting) is None
    driver.wait(20)
    assert driver.pool_of(waiting) == "api"
