import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossdock_policies.deadlines.quotas import Bid, take_turns
from crossdock_policies.deadlines.scaling import Shortage


def bid(pool, due, work=1000, held=0, kept=0, wanted=1, most=2):
    return Bid(pool, held, kept, wanted, most, work, due, start=100)


def granted(size, *bids):
    return {pool: turn.endpoints for pool, turn in take_turns(size, bids).items() if turn.endpoints}


def test_free_endpoints_go_out_in_deadline_order():
    bids = [bid("c", 9000), bid("a", 5000), bid("b", 7000)]
    assert granted(2, *bids) == {"a": 1, "b": 1}
    assert take_turns(2, bids)["c"].wait_seconds == 1100


def test_a_running_pool_keeps_its_endpoint_unless_a_waiting_one_would_be_late():
    running = bid("running", 9000, held=1)
    assert granted(1, running, bid("new", 3000)) == {"running": 1}
    assert granted(1, running, bid("new", 1500)) == {"new": 1}
    assert granted(1, running, bid("hopeless", 500)) == {"running": 1}


def test_only_the_running_pool_with_the_latest_deadline_gives_way():
    running = [bid("soon", 8000, held=1), bid("later", 9000, held=1)]
    assert granted(2, *running, bid("new", 1500), bid("next", 7000)) == {"soon": 1, "new": 1}


def test_an_interactive_pool_keeps_its_minimum_from_an_urgent_job():
    chat = bid("chat", math.inf, work=0, held=1, kept=1)
    assert granted(2, chat, bid("job", 700, wanted=2)) == {"chat": 1, "job": 1}


_BIDS = st.tuples(*(st.integers(0, most) for most in (5000, 5000, 3, 2, 4)))


@given(st.integers(0, 6), st.lists(_BIDS, max_size=5))
def test_the_quota_is_never_exceeded_and_never_idle_while_a_pool_waits(size, fields):
    bids = [bid(str(n), *each[:4], max(each[3:]), most=4) for n, each in enumerate(fields)]
    given = sum(granted(size, *bids).values())
    assert min(size, sum(each.wanted for each in bids)) <= given <= size


def scaled(name, **scale):
    return {
        "accelerator": "gpu",
        "endpoints": [f"k8s+http://{name}:8000"],
        "models": [name],
        "scale": {"deployment": name, "max": 2} | scale,
        "start_time": "1m",
        "quota": "chips",
    }


@pytest.fixture
def driver(drive):
    pools = {name: scaled(name) for name in "abc"} | {"tpu": None}
    driver = drive(pools=pools, batch={"pools": list("abc")}, quotas={"chips": 2})
    for name in "abc":
        driver.send("endpoint_removed", name, f"k8s+http://{name}:8000")
    return driver


def sizes(driver):
    return [math.ceil(driver.ask("read_scale", name).needed) for name in "abc"]


def test_a_job_waits_for_its_pools_turn_and_is_told_so(driver):
    for name, due_in in zip("abc", (9000, 5000, 7000), strict=True):
        driver.job(name, model=name, due_in=due_in)
    assert sizes(driver) == [0, 1, 1]
    driver.wait(1)
    assert "waits for its turn of quota 'chips' in about" in driver.ask("forecasts")["a"].waiting
    driver.endpoint("b", models=["b"])
    driver.send("job_removed", "b")
    assert sizes(driver) == [1, 0, 1]


def test_a_pod_that_cannot_be_scheduled_is_asked_for_but_not_counted_on(driver):
    driver.job("a", model="a", due_in=5000)
    assert sizes(driver) == [1, 0, 0]
    driver.scheduler.shortage_changed("a", Shortage(0, "no node has a GPU"))
    for _ in range(30):
        driver.wait(50)
        assert sizes(driver) == [1, 0, 0]
        assert driver.ask("forecasts")["a"].waiting.endswith("no endpoint: no node has a GPU")
    driver.scheduler.shortage_changed("a", None)
    assert "due in about 1m" in driver.ask("forecasts")["a"].waiting


def test_the_plan_counts_on_no_more_than_the_maximum(driver):
    driver.endpoint("a", models=["a"])
    driver.measure("batch", seconds=1, model="a")
    forecasts = [
        driver.ask("check_job", driver.demand(model="a", lines=lines, due_in=1000)).forecast
        for lines in (3000, 5000)
    ]
    assert [forecast.on_time for forecast in forecasts] == [True, False]
    driver.job(model="a", lines=5000, due_in=1000)
    assert sizes(driver) == [2, 0, 0]
