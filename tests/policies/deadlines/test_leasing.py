import msgspec


def test_wants_enough_lines_to_fill_the_slots_and_a_few_more(drive):
    driver = drive(pools={"tpu": {"max_concurrency": 100}})
    driver.job(lines=10**6, due_in=10**7)
    ((job, part, count),) = driver.ask("wanted_lines")
    assert (job, part) == ("job", 0)
    assert 100 < count < 200
    driver.lines(count)
    assert driver.ask("wanted_lines") == []


def test_wants_no_more_lines_than_are_unleased(drive):
    driver = drive()
    driver.job(lines=1)
    assert driver.ask("wanted_lines") == [("job", 0, 1)]


def test_many_jobs_do_not_all_hold_leases_at_once(drive):
    driver = drive()
    for number in range(100):
        driver.job(f"job{number}")
    for _ in range(100):
        if wanted := driver.ask("wanted_lines"):
            driver.lines(64, wanted[0][0])
        driver.finish(next(iter(driver.running)))
    assert driver.ask("snapshot").lanes["batch"].waiting_lines <= 8 * 64


def test_quick_lines_are_leased_further_ahead_and_long_prompts_are_not_taken_for_quick(drive):
    driver = drive(pools={"tpu": {"max_concurrency": 100}})
    driver.measure("batch", seconds=0.01, first_token=0.005)
    driver.job(lines=10**6)
    assert driver.ask("wanted_lines")[0][2] > 1000
    demand = driver.demand(lines=10**6)
    long_prompts = msgspec.structs.replace(demand.parts[0], prompt_tokens=20_000)
    driver.send("job_changed", msgspec.structs.replace(demand, parts=(long_prompts,)))
    assert driver.ask("wanted_lines")[0][2] < 130


def test_one_tenants_waiting_lines_do_not_keep_anothers_from_being_leased(drive, tenants):
    driver = drive(tenants=tenants(noisy={}, quiet={}))
    driver.job("loud", tenant="noisy")
    driver.job("calm", tenant="quiet")
    driver.lines(2, job="calm", tenant="quiet")
    driver.lines(64, job="loud", tenant="noisy")
    assert [job for job, _, _ in driver.ask("wanted_lines")] == ["calm"]
