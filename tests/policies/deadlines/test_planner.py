import msgspec
import pytest

CHEAP = {"usd_per_million_tokens": {"input": 0.1, "output": 0.2}}
DEAR = {"usd_per_million_tokens": {"input": 1, "output": 2}}

RESUMES = frozenset({"resume"})


def measured(drive, **changes):
    """Each pool does two lines a second: a line takes a second, and there are two slots."""
    driver = drive(**changes)
    for pool in driver.policy.lanes.batch.pools:
        driver.measure("batch", seconds=1, pool=pool)
    return driver


def test_a_forecast_follows_the_measured_speed(drive):
    driver = measured(drive)
    driver.job(lines=1000)
    forecast = driver.ask("forecasts")["job"]
    assert (forecast.finish_at - driver.now, forecast.on_time) == (pytest.approx(501), True)


def test_a_deadline_that_cannot_be_met_is_known_at_submit(drive):
    driver = measured(drive)
    assert driver.ask("check_job", driver.demand(lines=1000, due_in=400)).forecast.on_time is False
    assert driver.ask("forecasts") == {}


def test_before_any_measurement_only_the_absurd_is_called_late(drive):
    driver = drive()
    verdicts = [
        driver.ask("check_job", driver.demand(lines=lines, due_in=60)).forecast.on_time
        for lines in (1000, 10**6)
    ]
    assert verdicts == [None, False]


@pytest.mark.parametrize(
    ("due_in", "pools"),
    [(1000, {"tpu"}), (400, {"tpu", "cheap"}), (200, {"tpu", "cheap", "dear"})],
)
def test_money_is_spent_only_as_far_as_the_deadline_needs(drive, due_in, pools):
    driver = measured(
        drive, pools={"dear": DEAR, "cheap": CHEAP}, batch={"pools": ["dear", "cheap", "tpu"]}
    )
    driver.job(lines=1000, due_in=due_in)
    driver.lines(10)
    assert set(map(driver.pool_of, driver.running)) == pools


@pytest.mark.parametrize(("due_in", "pool"), [(86_400, None), (600, "api")])
def test_a_job_with_time_waits_for_its_reserved_pool_to_heal(drive, due_in, pool):
    driver = measured(drive, pools={"api": DEAR}, batch={"pools": ["tpu", "api"]})
    driver.endpoint("tpu", healthy=False)
    driver.job(lines=1000, due_in=due_in)
    assert driver.pool_of(*driver.lines(1)) == pool


def test_no_money_is_spent_on_a_guess_while_there_is_time_to_measure(drive):
    driver = drive(pools={"api": DEAR}, batch={"pools": ["tpu", "api"]})
    driver.job(lines=10_000, due_in=1000)
    waiting = driver.lines(3)[-1]
    assert driver.pool_of(waiting) is None
    driver.wait(60)
    assert driver.pool_of(waiting) == "api"


def test_a_lane_with_only_a_paid_pool_uses_it_at_once(drive):
    driver = drive(pools={"tpu": {"billing": "on_demand"}})
    driver.job()
    assert driver.pool_of(*driver.lines(1)) == "tpu"


def test_a_hopeless_job_does_not_go_before_a_feasible_one(drive):
    driver = measured(drive)
    driver.job("hopeless", lines=10**5, due_in=50)
    driver.job("feasible", lines=100, due_in=60)
    assert driver.ask("wanted_lines")[0][0] == "feasible"
    assert driver.ask("forecasts")["feasible"].on_time


def test_an_eval_job_is_pinned_and_says_why_it_waits(drive):
    driver = drive(pools={"cpu": {}}, batch={"pools": ["tpu", "cpu"]})
    assert driver.ask("check_job", driver.demand(eval=True)).pool == "tpu"
    driver.job(eval=True, pool="tpu")
    driver.endpoint("tpu", healthy=False)
    assert "'tpu' has no healthy endpoint" in driver.ask("forecasts")["job"].waiting
    assert driver.ask("wanted_lines") == []


def test_a_job_is_refused_only_when_that_is_certain(drive):
    driver = drive()
    assert driver.ask("check_job", driver.demand(model="typo")).refusal[0] == "unknown_model"
    driver.send("endpoint_removed", "tpu", "http://tpu")
    plan = driver.ask("check_job", driver.demand(model="typo"))
    assert (plan.refusal, plan.forecast.waiting) == (None, "pool 'tpu' has no endpoints")
    tagged = driver.demand(needs=frozenset({"fp4"}))
    assert driver.ask("check_job", tagged).refusal[0] == "missing_feature"


def test_needed_endpoints_follow_the_work_that_deadlines_still_need(drive):
    driver = measured(drive)
    driver.send("endpoint_removed", "tpu", "http://tpu")
    assert driver.ask("needed_endpoints") == {"gpu": 0, "tpu": 0}
    driver.job(lines=10)
    assert driver.ask("needed_endpoints")["tpu"] == 1
    driver.job(lines=9000, due_in=1000)
    assert driver.ask("needed_endpoints")["tpu"] == pytest.approx(5)


def test_no_endpoint_is_needed_while_backfill_will_do(drive):
    driver = drive(pools={"tpu": {"endpoints": []}}, batch={"backfill": ["gpu"]})
    driver.job(lines=100)
    assert driver.ask("needed_endpoints")["tpu"] == 0


@pytest.mark.parametrize(
    ("due_in", "unleased", "gpu_seconds", "pools"),
    [
        (100, 0, 0.5, ["gpu", "tpu"]),
        (10_000, 0, 0.5, ["tpu", "tpu"]),
        (100, 5, 0.5, ["tpu", "tpu"]),
        (100, 0, 0.9, ["tpu", "tpu"]),
    ],
)
def test_the_last_lines_of_a_job_at_risk_move_to_a_faster_pool(
    drive, due_in, unleased, gpu_seconds, pools
):
    driver = measured(drive, batch={"backfill": ["gpu"]}, pools={"gpu": {"max_concurrency": 1}})
    driver.measure(seconds=gpu_seconds)
    for pool in ("gpu", "tpu"):
        driver.endpoint(pool, features=frozenset({"resume"}))
    demand = driver.demand(lines=2 + unleased, due_in=due_in)
    part = msgspec.structs.replace(demand.parts[0], lines_unleased=unleased)
    driver.send("job_changed", msgspec.structs.replace(demand, parts=(part,)))
    (short,) = driver.lines(1)
    driver.wait(1)
    driver.finish(short)
    lines = driver.lines(2, resumes_with=RESUMES)
    for line in lines:
        driver.send("first_token", line)
    for _ in range(50):
        driver.wait(1)
    assert [driver.pool_of(line) for line in lines] == pools


def why_late(driver, **job):
    return driver.ask("check_job", driver.demand(**job)).forecast.why_late


def test_a_late_job_names_what_takes_its_time(drive, tenants):
    driver = measured(drive)
    assert why_late(driver, lines=1000, due_in=600) == ""
    assert "measured speed" in why_late(driver, lines=1000, due_in=400)
    driver.job("first", lines=1000, due_in=550)
    assert "earlier deadlines" in why_late(driver, lines=1000, due_in=600)

    driver = measured(drive)
    driver.endpoint("tpu", "http://tpu-2", healthy=False)
    assert "1 of 2 endpoints of pool 'tpu'" in why_late(driver, lines=1000, due_in=400)

    driver = measured(drive, tenants=tenants(a={"tokens_per_minute": 1000}))
    assert "tokens_per_minute" in why_late(driver, lines=1000, due_in=600, tenant="a")


def test_a_job_that_chat_crowds_out_says_so(drive):
    driver = measured(drive, batch={"pools": ["gpu"]}, pools={"gpu": {"max_concurrency": 16}})
    for _ in range(12):
        driver.call()
    driver.wait(300)
    assert why_late(driver, lines=1000, due_in=100).startswith("chat takes")
