import math

import pytest

from crossdock_policies.deadlines.chat_forecast import HOUR, usual_calls


def scaled(name, billing):
    scale = {"deployment": name, "max": 20}
    return {
        "endpoints": f"k8s+http://{name}",
        "scale": scale,
        "billing": billing,
        "start_time": "10m",
    }


@pytest.fixture
def driver(drive):
    """Chat has a reserved endpoint of two slots, and may rent more."""
    pools = {"spot": scaled("spot", "spot"), "peak": scaled("peak", "on_demand")}
    driver = drive(pools=pools, interactive={"pools": ["gpu", "spot", "peak"]})
    for name in pools:
        driver.send("endpoint_removed", name, f"k8s+http://{name}")
    return driver


def sizes(driver):
    return [math.ceil(driver.ask("read_scale", name).needed) for name in ("spot", "peak")]


def test_the_peak_is_rented_one_start_ahead_and_given_back_after_it(driver):
    hour = int(driver.now // HOUR) + 2
    history, found = {hour - 24: {"m": 9.0}, hour - 25: {"m": 0.3}}, []
    for minutes in (-15, -10, 59, 61):
        driver.wait(hour * HOUR + minutes * 60 - driver.now)
        driver.send("forecast_chat", history)
        found.append(sizes(driver))
    assert found == [[0, 0], [0, 8], [0, 8], [0, 0]]


def test_a_job_does_not_count_on_slots_that_chat_will_take(drive):
    driver = drive(batch={"pools": ["gpu"]})
    driver.measure("batch", seconds=1)
    job = driver.demand(lines=10_000, due_in=2 * HOUR)
    assert driver.ask("check_job", job).forecast.on_time
    driver.send("forecast_chat", {int(driver.now // HOUR) - 23: {"m": 2.0}})
    assert not driver.ask("check_job", job).forecast.on_time


def test_a_weekend_lowers_neither_monday_nor_is_one_odd_day_repeated():
    def week(*days):
        return {1000 - 24 * back: {"m": calls} for back, calls in enumerate(days, 1)}

    assert usual_calls(week(1, 1, 9, 9, 9, 9, 12), 1000) == {"m": 12}
    assert usual_calls(week(90, 9, 9, 9, 1, 1, 9), 1000) == {"m": 9}


def test_chat_that_was_not_forecast_rents_too_and_never_only_spot(driver):
    for _ in range(6):
        driver.call()
    assert sizes(driver) == [0, 2]
    for number in range(2):
        driver.endpoint("spot", f"http://spot-{number}")
    driver.wait(700)
    assert (len(driver.running), sizes(driver)) == (6, [0, 2])
