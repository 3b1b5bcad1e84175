import pytest

RESUME = frozenset({"chat", "resume"})

RESUMES = frozenset({"resume"})


def beside_a_long_job(drive, tenants, owner="a", weight=1, resumable=True, due_in=86_400):
    """Its lines hold all eight slots."""
    driver = drive(
        pools={"tpu": {"max_concurrency": 8}}, tenants=tenants(a={}, b={"weight": weight})
    )
    driver.endpoint("tpu", features=RESUME)
    driver.measure("batch", seconds=1)
    driver.job("long", due_in=due_in, tenant=owner)
    for line in driver.lines(
        12, "long", tenant=owner, resumes_with=RESUMES if resumable else frozenset()
    ):
        driver.send("first_token", line)
    driver.wait(0.1)
    return driver


def submit(driver, due_in=12):
    driver.job("urgent", lines=50, due_in=due_in, tenant="a")
    lines = driver.lines(10, "urgent", tenant="a", resumes_with=RESUMES)
    driver.wait(0.1)
    driver.wait(0.1)
    return [line for line in lines if line in driver.running]


@pytest.mark.parametrize(
    ("changes", "taken"),
    [
        ({}, 8),
        ({"owner": "b"}, 4),
        ({"owner": "b", "weight": 3}, 2),
        ({"owner": "b", "weight": 100}, 0),
        ({"resumable": False}, 0),
    ],
)
def test_a_job_at_risk_takes_resumable_slots_but_no_other_tenants_share(
    drive, tenants, changes, taken
):
    driver = beside_a_long_job(drive, tenants, **changes)
    assert (len(submit(driver)), len(driver.aborted)) == (taken, taken)
    assert not any(line.restarts for line in driver.aborted)


def test_a_job_with_time_takes_no_slot(drive, tenants):
    assert submit(beside_a_long_job(drive, tenants), due_in=600) == []


def test_a_job_that_is_due_sooner_keeps_its_slots(drive, tenants):
    assert submit(beside_a_long_job(drive, tenants, due_in=20), due_in=25) == []


def test_a_job_is_at_risk_if_it_cannot_wait_for_long_lines_to_end(drive, tenants):
    driver = beside_a_long_job(drive, tenants)
    driver.wait(100)
    driver.finish(next(iter(driver.running)))
    assert len(submit(driver, due_in=60)) == 7  # the line that just started has no first token
