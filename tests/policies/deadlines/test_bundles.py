import msgspec
import pytest


@pytest.fixture
def driver(drive):
    """A thousand jobs of one line, on a pool that does two lines a second."""
    driver = drive()
    driver.measure("batch", seconds=1)
    for number in range(1000):
        driver.job(f"job{number}", lines=1, due_in=80_000 + number / 1000)
    return driver


def test_many_jobs_are_planned_as_few_and_all_their_lines_count(driver):
    forecasts = driver.ask("forecasts")
    assert len(forecasts) < 12 and sum(driver.scheduler.planned_jobs().values()) == 1000
    last = forecasts[driver.scheduler.planned_as("job999")]
    assert last.finish_at - driver.now == pytest.approx(500, abs=15)


def test_every_job_is_leased_once_and_a_bundles_first_due_first(driver):
    order = []
    while wanted := driver.ask("wanted_lines"):
        name = wanted[0][0]
        order.append(int(name[3:]))
        driver.finish(*driver.lines(1, name))
        driver.send("job_removed", name)
    assert sorted(order) == list(range(1000))
    assert [n for n in order if n >= 8] == list(range(8, 1000))
    assert driver.ask("forecasts") == {}


def test_a_job_with_a_near_deadline_does_not_wait_in_a_bundle(driver):
    driver.job("job999", lines=1, due_in=4)
    assert driver.ask("wanted_lines")[0][0] == "job999"


def test_pausing_or_removing_a_job_leaves_the_rest_of_its_bundle(driver):
    running = driver.lines(2, "job0")
    lines = [driver.lines(1, f"job{number}")[0] for number in (10, 11, 12)]
    paused = msgspec.structs.replace(driver.demand("job10", lines=1), paused=True)
    driver.send("job_changed", paused)
    driver.send("job_removed", "job11")
    for line in running:
        driver.finish(line)
    assert list(driver.running) == [lines[2]]
    driver.job("job10", lines=1)
    assert lines[0] in driver.running
