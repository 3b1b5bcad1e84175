from collections import Counter

import pytest

from crossdock_policies.fleet.endpoints import Outage

SPILL = {"spill": ["tpu"], "ttft_p95": "500ms"}
API = {"usd_per_million_tokens": {"input": 1, "output": 2}}

RESUMES = frozenset({"resume"})


def fleet_of(drive, endpoints, **more):
    urls = [f"http://gpu{n}" for n in range(endpoints)]
    return drive(pools={"gpu": {"endpoints": urls, "max_concurrency": 64}}, **more)


def in_both_lanes(outage):
    return {("m", "interactive"): outage, ("m", "batch"): outage}


def test_calls_spread_evenly_whether_they_overlap_or_not(drive):
    driver = fleet_of(drive, 4)
    seen = set()
    for _ in range(4):
        seen.add(driver.url_of(call := driver.call()))
        driver.finish(call)
    assert len(seen) == 4
    assert set(Counter(driver.url_of(driver.call()) for _ in range(40)).values()) == {10}


def test_a_retried_line_waits_for_another_endpoint_but_takes_the_only_one(drive):
    driver = drive()
    driver.endpoint("tpu", "http://other")
    retries = driver.lines(3, avoid=frozenset({"http://tpu"}))
    assert [driver.url_of(line) for line in driver.running] == ["http://other"] * 2
    driver.endpoint("tpu", "http://other", healthy=False)
    assert driver.url_of(retries[2]) == "http://tpu"


@pytest.mark.parametrize(("lane", "pool"), [("interactive", "gpu"), ("batch", "tpu")])
def test_a_retried_call_waits_for_another_endpoint_and_is_refused_once_there_is_none(
    drive, lane, pool
):
    driver = drive()
    avoid = frozenset({f"http://{pool}"})
    driver.endpoint(pool, "http://other")
    retries = [driver.call(lane, avoid=avoid, only_elsewhere=True) for _ in range(3)]
    assert [driver.url_of(call) for call in driver.running] == ["http://other"] * 2
    driver.endpoint(pool, "http://other", healthy=False)
    assert list(driver.refused) == retries[2:]
    assert driver.call(lane, avoid=avoid, only_elsewhere=True) in driver.refused


def test_a_suspect_endpoint_is_a_calls_last_choice_and_gets_no_line(drive):
    driver = drive(batch={"pools": ["gpu"]})
    driver.endpoint("gpu", "http://suspect", suspect=True)
    driver.lines(3)
    assert [driver.url_of(line) for line in driver.running] == ["http://gpu"] * 2
    driver = drive()
    driver.endpoint("gpu", "http://suspect", suspect=True)
    urls = [driver.url_of(driver.call()) for _ in range(3)]
    assert urls == ["http://gpu", "http://gpu", "http://suspect"]


def test_an_endpoint_that_is_out_for_one_model_serves_its_others(drive):
    driver = drive()
    outages = in_both_lanes(Outage("it wants payment", driver.now + 90))
    for pool in ("gpu", "tpu"):
        driver.endpoint(pool, models=["m", "n"], outages=outages)
    assert driver.call(model="n") in driver.running
    refusal = driver.refused[driver.call()]
    assert (refusal.reason, refusal.retry_after) == ("unavailable", 90)
    driver.job()
    assert driver.ask("wanted_lines") == []
    assert (
        driver.ask("forecasts")["job"].waiting == "pool 'tpu' is ejected for 'm': it wants payment"
    )


@pytest.mark.parametrize("comes_during_it", [False, True])
def test_half_an_answer_waits_out_a_short_outage_and_new_calls_do_not(drive, comes_during_it):
    driver = drive(pools={"gpu": {"max_concurrency": 1}})
    running = driver.call()
    outage = {"outages": in_both_lanes(Outage("a probe request failed", driver.now + 5))}
    if comes_during_it:
        driver.endpoint("gpu", **outage)
    new, begun = (driver.call(kept_tokens=tokens, resumes_with=RESUMES) for tokens in (0, 20))
    driver.endpoint("gpu", **outage)
    driver.finish(running)
    assert list(driver.refused) == [new]
    driver.endpoint("gpu")
    assert driver.pool_of(begun) == "gpu"


def test_half_an_answer_does_not_wait_for_an_outage_that_outlasts_its_patience(drive):
    driver = drive(interactive={"max_wait": "60s"})
    driver.endpoint("gpu", outages=in_both_lanes(Outage("a probe request failed", driver.now + 5)))
    begun = driver.call(kept_tokens=20, resumes_with=RESUMES)
    assert not driver.refused
    driver.endpoint("gpu", outages=in_both_lanes(Outage("it asks for a rest", driver.now + 600)))
    assert driver.refused[begun].retry_after == 600


def test_an_endpoint_that_is_coming_back_gets_its_share_of_slots(drive):
    driver = drive(pools={"tpu": {"max_concurrency": 64}})
    driver.endpoint("tpu", share=1 / 16)
    driver.lines(70)
    assert len(driver.running) == 4
    driver.endpoint("tpu")
    assert len(driver.running) == 64


def test_each_sequence_takes_a_slot_and_small_work_does_not_starve_large(drive):
    driver = drive(pools={"gpu": {"max_concurrency": 4}})
    small = [driver.call() for _ in range(3)]
    large, late = driver.call(sequences=3), driver.call()
    driver.finish(small[0])
    assert list(driver.running) == small[1:]
    driver.finish(small[1])
    assert list(driver.running) == [small[2], large]
    driver.finish(large)
    huge = driver.call(sequences=100)
    driver.finish(small[2]), driver.finish(late)
    assert list(driver.running) == [huge]
    assert driver.call() not in driver.running


def test_a_call_of_many_sequences_preempts_as_many_slots(drive):
    driver = drive(pools={"gpu": {"max_concurrency": 4}}, batch={"pools": ["gpu"]})
    first, second = driver.lines(2)
    (double,) = driver.lines(1, sequences=2)
    call = driver.call(sequences=3)
    assert (driver.aborted, list(driver.running)) == ([double, second], [first, call])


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


def test_spill_to_an_unmeasured_pool_stops_while_its_calls_get_no_token(drive):
    driver = drive(interactive=SPILL, pools={"tpu": {"max_concurrency": 64}})
    driver.measure(seconds=1, first_token=1, pool="gpu")
    assert driver.pool_of(driver.call(stream=True)) == "tpu"
    driver.wait(1.05)
    # The first call samples the spill pool, as one does every half minute.
    assert [driver.pool_of(driver.call(stream=True)) for _ in range(2)] == ["tpu", "gpu"]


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
