def test_a_full_queue_refuses_with_a_time_to_retry(drive):
    driver = drive(interactive={"max_queue": 1})
    calls = [driver.call() for _ in range(4)]
    assert list(driver.refused) == calls[3:]
    assert (driver.refused[calls[3]].reason, driver.refused[calls[3]].retry_after) == (
        "overloaded",
        1,
    )


def test_one_tenant_cannot_keep_another_out_of_the_queue(drive):
    driver = drive(interactive={"max_queue": 3})
    flood = [driver.call(tenant="a") for _ in range(5)]
    driver.call(tenant="b")
    assert list(driver.refused) == flood[-1:]


def test_a_call_that_would_wait_too_long_is_refused_at_once(drive):
    driver = drive(interactive={"max_wait": "12s"})
    driver.measure(seconds=10)
    calls = [driver.call() for _ in range(5)]  # two run; a slot then frees every 5 s
    assert list(driver.refused) == calls[4:]
    assert driver.refused[calls[4]].retry_after == 3


def test_one_slow_call_while_an_engine_warms_up_refuses_nobody(drive):
    driver = drive(interactive={"max_wait": "12s"})
    driver.measure(seconds=100, times=1)
    for _ in range(5):
        driver.call()
    assert not driver.refused


def test_a_batch_caller_waits_until_max_wait_or_its_own_deadline(drive):
    driver = drive(pools={"tpu": {"endpoints": []}})
    plain, patient, (line,) = (
        driver.call("batch"),
        driver.call("batch", max_wait=1800),
        driver.lines(1),
    )
    driver.wait(239)
    assert not driver.refused
    driver.wait(2)
    assert list(driver.refused) == [plain]
    driver.wait(86_400)
    assert driver.refused[patient].reason == "timeout"
    assert "no endpoint was healthy" in driver.refused[patient].message
    driver.endpoint("tpu")
    assert list(driver.running) == [line]
