import pytest

from crossdock_policies.claim import Abort, Start

BACKFILL = {"backfill": ["gpu"]}

RESUMES = frozenset({"resume"})


def gpu_only(drive, slots, **more):
    pools = {"gpu": {"max_concurrency": slots}, "tpu": {"endpoints": []}}
    return drive(batch=BACKFILL, pools=pools, **more)


def test_chat_takes_the_slot_of_the_line_that_loses_least(drive):
    driver = drive(batch=BACKFILL)
    lines = driver.lines(3)
    driver.wait(5)
    (newest,) = driver.lines(1)
    assert [driver.running[line].via for line in lines] == ["own", "own", "backfill"]
    chat = type(newest)(lane="interactive", model="m")
    actions = driver.send("arrived", chat)
    assert [(type(a), a.claim) for a in actions] == [(Abort, newest), (Start, chat)]
    driver.lines(1)
    driver.finish(lines[0])
    assert (driver.pool_of(newest), newest.preemptions) == ("tpu", 1)


def test_a_line_that_keeps_being_preempted_waits_for_a_safe_pool(drive):
    driver = drive(batch=BACKFILL, pools={"gpu": {"max_concurrency": 1}})
    *safe, unlucky = driver.lines(3)
    for _ in range(5):
        driver.finish(driver.call())
    assert (unlucky.preemptions, driver.pool_of(unlucky)) == (3, None)
    driver.finish(safe[0])
    assert driver.pool_of(unlucky) == "tpu"


def test_with_no_safe_pool_a_few_such_lines_run_to_their_end(drive):
    driver = gpu_only(drive, 16)
    lines = driver.lines(3, restarts=3)
    for _ in range(16):
        driver.call()
    assert [line in driver.running for line in lines] == [True, False, False]


def test_a_caller_who_has_had_bytes_is_never_preempted(drive):
    driver = gpu_only(drive, 1)
    stream = driver.call("batch", stream=True)
    driver.finish(driver.call())
    assert driver.aborted == [stream]
    driver.send("first_token", stream)
    assert driver.call() not in driver.running


def test_time_spent_running_does_not_count_against_a_preempted_caller(drive):
    driver = gpu_only(drive, 1)
    driver.call("batch")
    driver.wait(1000)
    driver.call()
    driver.wait(1)
    assert not driver.refused


@pytest.mark.parametrize("is_eval", [False, True])
def test_chat_gets_a_slot_in_a_pool_that_both_lanes_own(drive, is_eval):
    driver = drive(batch={"pools": ["gpu"]}, pools={"gpu": {"max_concurrency": 4}})
    driver.lines(10, eval=is_eval)
    assert driver.call() in driver.running
    assert len(driver.aborted) == (0 if is_eval else 1)


def test_backfill_shrinks_while_it_slows_chat_and_returns_when_chat_is_gone(drive):
    driver = gpu_only(drive, 64, interactive={"ttft_p95": "200ms"})
    driver.lines(100)
    driver.measure(first_token=0.1, times=20)
    assert len(driver.running) == 64
    for _ in range(8):
        driver.measure(first_token=0.9, times=1)
        driver.wait(1)
    assert 1 <= len(driver.running) <= 20
    for _ in range(100):
        driver.wait(1)
    assert len(driver.running) == 64


def test_slow_tokens_shrink_backfill_too(drive):
    driver = gpu_only(drive, 64, interactive={"tpot_p95": "50ms"})
    driver.lines(100)
    driver.measure(seconds=5, first_token=0.01)
    assert driver.ask("snapshot").batch_allowance["gpu"] < 16


def test_a_goal_that_a_quiet_engine_misses_does_not_stop_backfill(drive):
    driver = gpu_only(drive, 64, interactive={"ttft_p95": "200ms"})
    driver.measure(first_token=0.9)
    driver.lines(100)
    driver.measure(first_token=0.9)
    assert driver.ask("snapshot").batch_allowance["gpu"] == 64


def test_slow_spilled_calls_hold_back_new_lines_but_abort_none(drive):
    lane = {"spill": ["tpu"], "ttft_p95": "200ms"}
    driver = drive(interactive=lane, pools={"tpu": {"max_concurrency": 64}})
    driver.lines(60)
    driver.measure(first_token=0.9, times=20, pool="tpu")
    driver.wait(1)
    assert driver.ask("snapshot").batch_allowance["tpu"] == 8
    assert not driver.aborted


RESUMES = frozenset({"chat", "resume"})


def resuming(drive, slots, **more):
    driver = gpu_only(drive, slots, **more)
    driver.endpoint("gpu", features=RESUMES)
    return driver


def test_what_can_be_resumed_goes_first_and_of_that_the_cheapest_to_read_again(drive):
    driver = resuming(drive, 4)
    (long_prompt,) = driver.lines(1, resumes_with=RESUMES, prompt_tokens=9000)
    (long_answer,) = driver.lines(1, resumes_with=RESUMES, kept_tokens=500)
    (short,) = driver.lines(1, resumes_with=RESUMES, prompt_tokens=100)
    (seeded,) = driver.lines(1)
    for _ in range(4):
        driver.call()
    assert driver.aborted == [short, long_answer, long_prompt, seeded]


@pytest.mark.parametrize(("writes", "restarts"), [(True, 0), (False, 3)])
def test_only_a_preemption_that_leaves_a_line_no_further_on_counts(drive, writes, restarts):
    driver = resuming(drive, 1)
    (line,) = driver.lines(1, resumes_with=RESUMES)
    for _ in range(3):
        if writes:
            driver.send("first_token", line)
        driver.finish(driver.call())
    assert (line.preemptions, line.restarts) == (3, restarts)


def test_streams_and_evals_that_resume_may_fill_a_pool_and_give_way(drive):
    driver = drive(batch={"pools": ["gpu"]}, pools={"gpu": {"max_concurrency": 4}})
    driver.endpoint("gpu", features=RESUMES)
    streams = [driver.call("batch", stream=True, resumes_with=RESUMES) for _ in range(2)]
    evals = driver.lines(2, eval=True, resumes_with=RESUMES)
    for work in streams + evals:
        driver.send("first_token", work)
    driver.scheduler.cannot_resume(streams[0])
    for _ in range(4):
        driver.call()
    driver.wait(1000)
    assert set(driver.aborted) == {streams[1], *evals}
    assert streams[1] not in driver.refused


def test_a_line_goes_back_to_the_endpoint_that_wrote_its_start(drive):
    driver = resuming(drive, 4)
    driver.endpoint("gpu", "http://idle", features=RESUMES)
    lines = driver.lines(3, resumes_with=RESUMES, kept_tokens=50, last_url="http://gpu")
    assert {driver.url_of(line) for line in lines} == {"http://gpu"}
