import pytest

RESUME = frozenset({"chat", "resume"})

RESUMES = frozenset({"resume"})


def beside_lines(drive, cache=10_000, goal="1s"):
    """Seven lines of 1,000 prompt tokens are writing, and there are slots to spare."""
    driver = drive(
        pools={"gpu": {"max_concurrency": 32}, "tpu": None},
        interactive={"ttft_p95": goal} if goal else {},
        batch={"pools": ["gpu"]},
    )
    driver.endpoint("gpu", features=RESUME, cache_tokens=cache)
    driver.measure(first_token=0.1, prompt_tokens=1500)
    driver.job()
    for line in driver.lines(7, resumes_with=RESUMES, prompt_tokens=1000):
        driver.send("first_token", line)
    driver.scheduler.kv_usage_reported("gpu", "http://gpu", 8000 / (cache or 1))
    return driver


def test_a_stuck_call_gets_as_much_of_the_cache_as_its_prompt_needs(drive):
    driver = beside_lines(drive)
    driver.call(stream=True, prompt_tokens=1500)
    driver.wait(0.2)
    assert not driver.aborted
    driver.wait(0.1)
    assert len(driver.aborted) == 2
    assert not any(line.restarts for line in driver.aborted)
    driver.scheduler.kv_usage_reported("gpu", "http://gpu", 0.9)
    driver.wait(0.2)  # the engine needs time to prefill it
    assert len(driver.aborted) == 2
    driver.wait(0.1)
    assert len(driver.aborted) == 4


@pytest.mark.parametrize("changes", [{"cache": 100_000}, {"cache": None}, {"goal": None}])
def test_a_late_call_takes_nothing_without_a_crowded_cache_and_a_goal(drive, changes):
    driver = beside_lines(drive, **changes)
    driver.call(stream=True, prompt_tokens=1500)
    driver.wait(0.9)
    assert not driver.aborted


def test_a_call_is_not_stuck_while_the_engine_starts_others(drive):
    driver = beside_lines(drive)
    first, _ = (driver.call(stream=True, prompt_tokens=700) for _ in range(2))
    driver.wait(0.2)
    driver.send("first_token", first)
    driver.wait(0.2)
    assert not driver.aborted


def test_lines_that_outgrow_their_estimate_crowd_the_cache(drive):
    driver = beside_lines(drive, cache=100_000)
    driver.wait(1000)
    driver.scheduler.kv_usage_reported("gpu", "http://gpu", 0.95)
    driver.call(stream=True, prompt_tokens=1500)
    driver.wait(0.3)
    assert len(driver.aborted) == 1
