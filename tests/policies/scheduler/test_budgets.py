from datetime import UTC, datetime


def test_over_its_limit_chat_is_refused_and_batch_work_waits_for_the_next_minute(drive, tenants):
    driver = drive(tenants=tenants(a={"tokens_per_minute": 100}, b={}))
    driver.wait(20)
    driver.finish(driver.call(tenant="a"), 60, 40)
    refusal = driver.refused[driver.call(tenant="a")]
    assert (refusal.reason, refusal.retry_after) == ("token_limit", 40)
    (line,) = driver.lines(1, tenant="a")
    assert line not in driver.running
    assert driver.call(tenant="b") in driver.running
    driver.wait(40)
    assert line in driver.running


def test_work_in_flight_counts_so_a_flood_cannot_overshoot(drive, tenants):
    limited = tenants(a={"tokens_per_minute": 1000})
    driver = drive(tenants=limited, pools={"tpu": {"max_concurrency": 100}})
    driver.lines(100, tenant="a", prompt_tokens=90, max_tokens=10)
    assert len(driver.running) == 10


def test_a_sync_replaces_the_local_count(drive, tenants):
    driver = drive(tenants=tenants(a={"tokens_per_minute": 100}))
    driver.finish(driver.call(tenant="a"), 60, 0)
    driver.send("set_tenant_usage", {"a": (70, 70, 0)})
    driver.finish(driver.call(tenant="a"), 30, 0)
    assert not driver.refused
    assert driver.call(tenant="a") in driver.refused


def test_replicas_that_cannot_exchange_usage_divide_what_is_left(drive, tenants):
    driver = drive(tenants=tenants(a={"tokens_per_month": 1000}))
    driver.scheduler.replica_count = 3
    driver.send("set_tenant_usage", {"a": (0, 400, 0)})
    driver.wait(5)
    driver.finish(driver.call(tenant="a"), 190, 0)
    driver.finish(driver.call(tenant="a"), 10, 0)
    assert not driver.refused
    assert driver.call(tenant="a") in driver.refused


def test_a_monthly_limit_lifts_when_the_month_ends(drive, tenants):
    driver = drive(tenants=tenants(a={"tokens_per_month": 100}))
    driver.now = datetime(2027, 12, 31, 23, tzinfo=UTC).timestamp()
    driver.send("set_tenant_usage", {"a": (0, 100, 0)})
    driver.job(tenant="a")
    assert driver.refused[driver.call(tenant="a")].retry_after == 3600
    assert "100 tokens a month" in driver.ask("forecasts")["job"].waiting
    assert driver.ask("wanted_lines") == []
    driver.wait(3600)
    assert driver.call(tenant="a") in driver.running
