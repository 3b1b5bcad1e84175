import random
from collections import Counter

import pytest


def serve(driver, turns):
    """Finish the oldest running work `turns` times, and return what ran."""
    served = []
    for _ in range(turns):
        served.append(work := next(iter(driver.running)))
        driver.finish(work, work.prompt_tokens, 1)
    return served


@pytest.mark.parametrize("seed", range(8))
def test_tenants_share_a_lane_by_weight_in_tokens(drive, tenants, seed):
    rng = random.Random(seed)
    weights = {name: rng.choice([1, 2, 5]) for name in "abc"}
    driver = drive(tenants=tenants(**{name: {"weight": w} for name, w in weights.items()}))
    lane = rng.choice(["interactive", "batch"])
    for name in weights:
        size = rng.choice([100, 300])
        for _ in range(300):
            driver.call(lane, tenant=name, prompt_tokens=rng.randint(size, size * 2))
    tokens = Counter()
    for work in serve(driver, 280):
        tokens[work.tenant] += work.prompt_tokens
    for name, weight in weights.items():
        assert tokens[name] / tokens.total() == pytest.approx(
            weight / sum(weights.values()), abs=0.03
        )


def test_a_tenant_who_was_idle_gets_a_share_and_not_the_whole_lane(drive):
    driver = drive()
    driver.lines(300, "old", tenant="a", max_tokens=1)
    serve(driver, 200)
    driver.lines(300, "new", tenant="b", max_tokens=1)
    assert 20 <= Counter(work.tenant for work in serve(driver, 50))["b"] <= 30


def test_a_small_job_is_not_stuck_behind_a_huge_one(drive):
    driver = drive()
    driver.job("huge", lines=10**6, due_in=10**7)
    driver.lines(100, "huge")
    serve(driver, 10)
    driver.job("small", lines=3, due_in=2 * 10**7)
    assert driver.ask("wanted_lines")[0][0] == "small"
    small = driver.lines(3, "small")
    assert set(small) <= set(serve(driver, 8))


@pytest.mark.parametrize(("due_in", "next_job"), [(86_400, None), (55, "job")])
def test_callers_go_before_lines_unless_a_deadline_is_at_risk(drive, due_in, next_job):
    driver = drive()
    driver.measure("batch", seconds=1)
    driver.job(lines=100, due_in=due_in)
    lines = driver.lines(5)
    driver.call("batch")
    assert [start.claim.job for start in driver.finish(lines[0])] == [next_job]


def shares_of_starts(driver, tenant):
    return Counter(work.tenant for work in serve(driver, 64))[tenant]


@pytest.mark.parametrize(("settings", "left"), [({}, 32), ({"urgent_weight": 7}, 8)])
def test_only_the_operator_lets_a_deadline_take_from_another_tenant(drive, tenants, settings, left):
    driver = drive(tenants=tenants(a=settings, b={}))
    driver.measure("batch", seconds=1)
    driver.job("urgent", lines=100, due_in=55, tenant="a")
    driver.lines(100, "urgent", tenant="a", max_tokens=1)
    driver.job("calm", lines=15, tenant="b")
    assert driver.ask("wanted_lines")[0][0] == "calm"
    driver.lines(100, "calm", tenant="b", max_tokens=1)
    assert shares_of_starts(driver, "b") == pytest.approx(left, abs=4)


def test_an_urgent_job_starves_no_other_job_of_its_tenant(drive):
    driver = drive()
    driver.measure("batch", seconds=1)
    driver.job("urgent", lines=100, due_in=55)
    driver.lines(100, "urgent")
    driver.job("calm")
    assert "calm" in [job for job, _, _ in driver.ask("wanted_lines")]
    driver.lines(100, "calm")
    assert Counter(work.job for work in serve(driver, 64))["calm"] in (3, 4)


@pytest.mark.parametrize("run", [None, "admitted"])
def test_callers_and_runs_take_no_more_than_their_tenants_share(drive, run):
    driver = drive()
    for _ in range(100):
        driver.call("batch", tenant="a", run=run, max_tokens=1)
    driver.job(tenant="b")
    driver.lines(100, tenant="b", max_tokens=1)
    assert shares_of_starts(driver, "b") == pytest.approx(32, abs=4)


def test_a_flood_of_calls_leaves_room_for_a_tenant_who_has_called_lately(drive, tenants):
    driver = drive(pools={"gpu": {"max_concurrency": 16}}, tenants=tenants(noisy={}, quiet={}))
    driver.finish(driver.call(tenant="quiet"))
    flood = [driver.call(tenant="noisy") for _ in range(20)]
    quiet = driver.call(tenant="quiet")
    assert driver.pool_of(quiet) == "gpu"
    driver.finish(quiet)
    for _ in range(32):
        driver.wait(1)
    assert sum(call in driver.running for call in flood) == 16


@pytest.mark.full
def test_answers_far_shorter_than_their_estimates_are_still_shared_evenly(drive, tenants):
    driver = drive(pools={"tpu": {"max_concurrency": 32}}, tenants=tenants(a={}, b={}))
    for tenant in "ab":
        driver.lines(2000, job=tenant, tenant=tenant)
    done = []
    for _ in range(1600):
        done.append(work := next(iter(driver.running)))
        driver.finish(work, 3, 3)
    assert 780 <= sum(work.tenant == "a" for work in done) <= 820
