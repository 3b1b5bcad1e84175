import math

import msgspec
import pytest

from crossdock_policies.deadlines.scaling import SharedScale

API = {"usd_per_million_tokens": {"input": 1, "output": 2}}


def at_zero(drive, start_time="10m", pools=None, **changes):
    """An endpoint of pool tpu does two lines a second, and there is none."""
    tpu = {"start_time": start_time} if start_time else {}
    driver = drive(pools={"tpu": tpu} | (pools or {}), **changes)
    for pool in driver.policy.lanes.batch.pools:
        driver.measure("batch", seconds=1, pool=pool)
    driver.send("endpoint_removed", "tpu", "http://tpu")
    return driver


def scale(driver, pool="tpu"):
    return driver.ask("read_scale", pool)


def asked(driver):
    return math.ceil(scale(driver).needed)


def start(driver, count):
    for number in range(count):
        driver.endpoint("tpu", f"http://tpu-{number}")


def progress(driver, lines, deadline):
    driver.job(lines=lines, due_in=deadline - driver.now)
    driver.wait(1)


def tell(speaker, listener):
    text = msgspec.json.encode(speaker.ask("shared_scales"))
    listener.send("adopt_scales", [msgspec.json.decode(text, type=dict[str, SharedScale])])


def test_endpoints_are_asked_for_the_time_that_is_left_after_their_start(drive):
    driver = at_zero(drive)
    verdict = driver.ask("check_job", driver.demand(lines=3000, due_in=900)).forecast
    assert verdict.on_time
    assert "'tpu' is starting" in verdict.waiting
    assert asked(driver) == 0
    driver.job(lines=3000, due_in=900)
    assert (asked(driver), scale(driver).starting) == (6, 6)  # 1,500 s of work in under 300 s
    assert driver.ask("forecasts")["job"] == verdict


def test_a_deadline_within_the_start_is_late_and_asks_for_only_one(drive):
    driver = at_zero(drive)
    driver.job(lines=3000, due_in=500)
    assert (asked(driver), driver.ask("forecasts")["job"].on_time) == (1, False)


@pytest.mark.parametrize("read", [False, True])
def test_the_plan_counts_on_more_endpoints_only_if_something_reads_the_figure(drive, read):
    driver = at_zero(drive, None)
    start(driver, 1)
    if read:
        scale(driver)
    assert driver.ask("check_job", driver.demand(lines=9000, due_in=3600)).forecast.on_time is read


def test_a_pool_with_a_start_time_and_no_autoscaler_is_soon_known_to_be_fixed(drive):
    driver = at_zero(drive)
    start(driver, 1)
    driver.job(lines=9000, due_in=3600)
    verdicts = []
    for seconds in (1, 61, 600):
        driver.wait(seconds)
        driver.wait(1)
        verdicts.append(driver.ask("forecasts")["job"].on_time)
    scale(driver)
    assert [*verdicts, driver.ask("forecasts")["job"].on_time] == [True, False, False, True]


def test_the_figure_holds_through_a_start_and_noisy_progress_and_ends_with_the_job(drive):
    driver = at_zero(drive)
    deadline, figures = driver.now + 3600, set()
    for _ in range(40):
        progress(driver, 20_000, deadline)
        figures.add(asked(driver))
        driver.wait(14)
    start(driver, 4)
    for step in range(24):
        progress(driver, 20_000 - 800 * step + (-1) ** step * 500, deadline)
        figures.add(asked(driver))
        driver.wait(99)
    assert (figures, scale(driver).starting) == ({4}, 0)
    driver.send("job_removed", "job")
    assert asked(driver) == 0


def test_a_starting_endpoint_is_kept_but_not_for_ever(drive):
    driver = at_zero(drive)
    driver.job(lines=3000, due_in=900)
    assert asked(driver) == 6
    driver.send("job_removed", "job")
    driver.wait(1100)
    assert asked(driver) == 6
    driver.wait(200)
    assert (asked(driver), scale(driver).starting, scale(driver).overdue) == (0, 0, 0)


def test_endpoints_that_never_come_stop_counting_and_a_paid_pool_steps_in(drive):
    driver = at_zero(drive, pools={"api": API}, batch={"pools": ["tpu", "api"]})
    driver.job(lines=20_000, due_in=3600)
    assert asked(driver) == 4
    start(driver, 1)
    driver.wait(1)
    assert [driver.pool_of(line) for line in driver.lines(3)] == ["tpu", "tpu", None]
    driver.wait(1300)
    assert "api" in map(driver.pool_of, driver.running)
    assert driver.ask("forecasts")["job"].on_time is False
    assert scale(driver).starting == 0
    assert scale(driver).overdue >= 3


def test_with_time_to_spare_one_endpoint_measures_before_more_are_asked_for(drive):
    figures = []
    for due_in in (7200, 900):
        driver = drive(pools={"tpu": {"start_time": "10m", "endpoints": []}})
        driver.job(lines=100_000, due_in=due_in)
        figures.append(asked(driver))
    assert figures[0] == 1 < figures[1]


def test_a_start_is_measured_and_a_moment_of_ill_health_is_not_one(drive):
    driver = at_zero(drive, None)
    driver.job(lines=100)
    assert (asked(driver), scale(driver).start_seconds) == (1, None)
    for _ in range(4):
        driver.wait(60)
        scale(driver)
    start(driver, 1)
    for healthy in (False, True) * 3:
        assert (scale(driver).start_seconds, scale(driver).start_measured) == (240, True)
        driver.wait(5)
        driver.endpoint("tpu", "http://tpu-0", healthy=healthy)


def test_callers_keep_their_endpoints_through_a_lull_shorter_than_a_start(drive):
    driver = drive(pools={"gpu": {"start_time": "10m"}})
    calls = [driver.call(), driver.call()]
    driver.wait(1)
    for call in calls:
        driver.finish(call)
    driver.wait(500)
    assert scale(driver, "gpu").needed == 1
    driver.wait(200)
    assert scale(driver, "gpu").needed == 0


def test_a_replica_that_joins_during_a_start_asks_for_no_more_and_times_it_whole(drive):
    first, second = at_zero(drive, None), at_zero(drive, None)
    deadline = first.now + 1500
    progress(first, 6000, deadline)
    figure = asked(first)
    for _ in range(4):
        first.wait(100)
        scale(first)
    second.now = first.now
    tell(first, second)
    second.job(lines=6000, due_in=deadline - second.now)
    assert asked(second) == figure
    start(second, figure)
    assert scale(second).start_seconds == 400
    tell(second, first)
    assert scale(first).start_seconds == 400


def test_the_callers_of_all_replicas_count(drive):
    first, second = (drive(pools={"gpu": {"start_time": "1m"}}) for _ in range(2))
    for driver in (first, second):
        driver.call()
        driver.wait(1)
    tell(first, second)
    assert scale(second, "gpu").needed == 1
