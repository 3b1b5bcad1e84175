import pytest

from crossdock_policies import capacity, tuning

CACHED = {"tpu": {"max_concurrency": 16, "cache_tokens": 10_000}}


def step(driver, run, tokens=4000, lane="batch", **fields):
    return driver.call(lane, run=run, prompt_tokens=tokens, **fields)


def answer(driver, call):
    driver.finish(call, call.prompt_tokens, 10)


def test_runs_are_admitted_while_their_contexts_fit_and_keep_their_place_between_calls(drive):
    driver = drive(pools=CACHED)
    a, b, c = (step(driver, run) for run in "abc")
    assert list(driver.running) == [a, b]
    answer(driver, a)
    driver.wait(0.5)
    assert c not in driver.running
    assert step(driver, "a", 4200) in driver.running


def test_with_no_known_size_there_is_no_limit_and_the_engines_own_size_counts(drive):
    driver = drive(pools={"tpu": {"max_concurrency": 16}})
    assert all(step(driver, f"run {n}", 10**6) in driver.running for n in range(5))
    driver.endpoint("tpu", cache_tokens=10**6)
    assert step(driver, "late") not in driver.running


def test_a_run_larger_than_the_cache_runs_alone(drive):
    driver = drive(pools=CACHED)
    assert step(driver, "huge", 50_000) in driver.running


def test_a_quiet_run_gives_up_its_place(drive):
    driver = drive(pools=CACHED)
    a, _, c = (step(driver, run) for run in "abc")
    answer(driver, a)
    driver.wait(tuning.MAX_RUN_PAUSE_SECONDS + 1)
    assert c in driver.running


def measured(drive, prefill_seconds, stream=False):
    """Returns a driver that has seen 2 s pauses, and this time to prefill 4,000 tokens."""
    driver = drive(pools=CACHED)
    for number in range(3):
        for seconds in (prefill_seconds, 0):  # a run's second call is cached
            call = step(driver, f"earlier {number}", stream=stream)
            driver.wait(seconds + 0.1)
            if stream:
                driver.send("first_token", call)
            driver.wait(0.9)
            answer(driver, call)
            driver.now += 2
        driver.wait(tuning.MAX_RUN_PAUSE_SECONDS)
    return driver


def admitted(driver):
    return {run.key for run in driver.ask("admitted_runs")}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prefill_seconds", "waiting", "evicts"), [(1, 1, True), (20, 1, False), (1, 20, False)]
)
def test_runs_wait_only_where_the_prefill_saved_is_worth_it(
    drive, prefill_seconds, waiting, evicts, stream
):
    driver = measured(drive, prefill_seconds, stream)
    calls = [step(driver, run, stream=stream) for run in "ab"]
    first, *_ = [step(driver, f"new {number}") for number in range(waiting)]
    for call in calls:
        driver.wait(prefill_seconds + 0.1)
        if stream:
            driver.send("first_token", call)
    driver.wait(0.1)
    assert (first in driver.running) == evicts


def test_runs_that_do_not_fit_enter_one_prefill_apart(drive):
    driver = measured(drive, prefill_seconds=1)
    for run in "abcd":
        step(driver, run)
    running = []
    for seconds in (1.5, 0.7, 0.5, 0.7):
        driver.wait(seconds)
        running.append(len(driver.running))
    assert running == [2, 3, 3, 4]


def test_a_run_that_does_not_fit_waits_for_the_prefill_of_other_streams(drive):
    driver = measured(drive, prefill_seconds=1)
    other = driver.call("batch", prompt_tokens=100, stream=True)
    *_, last = (step(driver, run) for run in "abc")
    driver.wait(3)
    assert last not in driver.running
    driver.send("first_token", other)
    driver.wait(0.1)
    assert last in driver.running


def test_the_run_that_has_been_idle_for_longest_is_evicted(drive):
    driver = measured(drive, prefill_seconds=1)
    a, b = (step(driver, run) for run in "ab")
    for call in (b, a):
        driver.wait(2)
        answer(driver, call)
    step(driver, "c")
    assert admitted(driver) == {"a", "c"}


def test_when_contexts_grow_the_newest_run_waits_again_ahead_of_new_ones(drive):
    driver = drive(pools=CACHED)
    a, b, _ = (step(driver, run) for run in "abc")
    answer(driver, a), answer(driver, b)
    a, b = step(driver, "a", 7000), step(driver, "b", 4500)
    assert list(driver.running) == [a]
    answer(driver, a)
    driver.wait(tuning.MAX_RUN_PAUSE_SECONDS + 1)
    assert next(iter(driver.running)) is b


def test_no_run_is_refused_while_others_keep_the_cache(drive):
    driver = drive(pools=CACHED)
    calls = {run: step(driver, run) for run in "abcdef"}
    steps = dict.fromkeys(calls, 0)
    for _ in range(1000):
        for run, call in list(calls.items()):
            if call in driver.running:
                answer(driver, call)
                calls[run], steps[run] = step(driver, run), steps[run] + 1
        driver.wait(1)
    assert not driver.refused and min(steps.values()) > 0


def test_a_run_stays_on_its_endpoint_unless_that_is_down(drive):
    driver = drive(pools={"tpu": {"max_concurrency": 1}})
    driver.endpoint("tpu", "http://other")
    first = step(driver, "a")
    home = driver.url_of(first)
    second = step(driver, "a")
    assert second not in driver.running
    driver.endpoint("tpu", home, healthy=False)
    assert driver.url_of(second) != home


def test_names_are_per_tenant(drive):
    driver = drive(pools=CACHED)
    calls = [step(driver, "same", tenant=tenant) for tenant in "xyz"]
    assert list(driver.running) == calls[:2]


def test_an_interactive_run_has_affinity_and_never_waits(drive):
    driver = drive(pools={"gpu": {"max_concurrency": 16, "cache_tokens": 100}})
    driver.endpoint("gpu", "http://other")
    calls = [step(driver, run, lane="interactive") for run in "abcd"]
    homes = [driver.url_of(call) for call in calls]
    for call in calls:
        answer(driver, call)
    assert [driver.url_of(step(driver, run, lane="interactive")) for run in "dbac"] == [
        homes[index] for index in (3, 1, 0, 2)
    ]


@pytest.mark.parametrize("due_in", [5, 86_400])
def test_a_runs_next_call_finds_a_slot_beside_a_flood_of_lines(drive, due_in):
    driver = drive(pools={"tpu": {"max_concurrency": 8}})
    call = step(driver, "a")
    driver.job(due_in=due_in)
    driver.lines(100)
    for _ in range(10):
        answer(driver, call)
        driver.wait(0.2)
        call = step(driver, "a")
        assert call in driver.running and len(driver.running) == 8
    answer(driver, call)
    driver.wait(tuning.KEEP_SLOT_SECONDS + 0.1)
    assert len(driver.running) == 8


def test_lines_count_against_the_cache_and_runs_cannot_shut_them_out(drive):
    driver = drive(pools=CACHED)
    lines = driver.lines(20, prompt_tokens=990, max_tokens=10)
    assert len(driver.running) == 10
    runs = [step(driver, run, 3000) for run in "abc"]
    assert [run in driver.running for run in runs] == [True, True, False]
    for line in lines[:10]:
        driver.finish(line)
    assert 2 <= sum(line in driver.running for line in lines) <= 4


def test_lines_count_their_answers_at_the_length_that_they_have_had(drive):
    driver = drive(pools=CACHED)
    driver.finish(driver.lines(1, prompt_tokens=100)[0], 100, 2400)
    driver.lines(20, prompt_tokens=100)
    assert len(driver.running) == 4


def test_lines_leave_room_in_the_cache_for_chat(drive):
    driver = drive(pools=CACHED, interactive={"pools": ["tpu"]})
    driver.call("interactive", prompt_tokens=2000)
    lines = driver.lines(20, prompt_tokens=990, max_tokens=10)
    assert sum(line in driver.running for line in lines) == 4


def test_lines_with_one_prefix_count_it_once_and_run_on_one_endpoint(drive):
    driver = drive(pools=CACHED)
    driver.endpoint("tpu", "http://other")
    sizes = {"prompt_tokens": 6010, "shared_tokens": 6000, "max_tokens": 10}
    families = [driver.lines(10, run=name, **sizes) for name in "abc"]
    assert [len({driver.url_of(line) for line in family}) for family in families[:2]] == [1, 1]
    assert len(driver.running) == 20
    for line in families[0]:
        driver.finish(line)
    assert all(line in driver.running for line in families[2])


def test_a_tenant_cannot_make_it_remember_runs_without_end(drive):
    driver, limit = drive(pools={"tpu": {"max_concurrency": 16}}), capacity.MAX_RUNS_PER_TENANT
    answer(driver, step(driver, "theirs", tenant="other"))
    for number in range(limit + 50):
        answer(driver, step(driver, f"run {number}"))
    assert [run.key for run in driver.ask("admitted_runs")] == [
        "theirs",
        *(f"run {number}" for number in range(50, limit + 50)),
    ]


def test_lines_wait_while_the_engines_gauge_shows_a_full_cache(drive):
    driver = drive(pools=CACHED)
    (first,) = driver.lines(1, prompt_tokens=990, max_tokens=10)
    driver.scheduler.kv_usage_reported("tpu", "http://tpu", 0.75)
    driver.lines(20, prompt_tokens=990, max_tokens=10)
    assert len(driver.running) == 3
    driver.finish(first)  # what it held is free before the next reading
    assert len(driver.running) == 3


def test_replicas_agree_on_a_runs_endpoint_and_count_each_others_runs(drive):
    urls = [f"http://tpu{number}" for number in range(4)]
    drivers = [drive(pools={"tpu": CACHED["tpu"] | {"endpoints": urls}}) for _ in range(2)]
    for driver in drivers:
        driver.send("set_shares", {("tpu", url): 8 for url in urls})
    one, other = drivers
    homes = {run: one.url_of(step(one, run, 100)) for run in "abcdefgh"}
    assert {run: other.url_of(step(other, run, 100)) for run in "hgfedcba"} == homes
    large = [step(one, f"large {number}", 7000) for number in range(4)]
    other.send("adopt_runs", one.ask("admitted_runs"))
    assert step(other, "new", 7000) not in other.running
    assert other.url_of(step(other, "large 3", 7000)) == one.url_of(large[3])


def test_a_run_with_a_short_deadline_takes_the_place_of_its_own_tenants_run(drive):
    driver = drive(pools=CACHED)
    for tenant in "ba":
        step(driver, "first", tenant=tenant)
    hurried = step(driver, "second", tenant="a", max_wait=1)
    driver.wait(0.8)
    assert hurried in driver.running
    kept = {(run.tenant, run.key) for run in driver.ask("admitted_runs")}
    assert kept == {("b", "first"), ("a", "second")}


TENANTS = {name: {"key_env": name} for name in ("hog", "other")}


def test_a_tenants_run_enters_a_cache_that_another_tenant_has_filled(drive):
    driver = drive(pools=CACHED, tenants=TENANTS)
    hogs = [step(driver, f"run {n}", 1000, tenant="hog") for n in range(12)]
    assert sum(call in driver.running for call in hogs) == 10
    others = [step(driver, f"run {n}", 1000, tenant="other") for n in range(12)]
    assert sum(call in driver.running for call in others) == 5


def test_growing_runs_do_not_evict_another_tenants_run(drive):
    driver = drive(pools=CACHED, tenants=TENANTS)
    calls = [step(driver, run, 2500, tenant="hog") for run in "ab"]
    calls.append(step(driver, "c", 2500, tenant="other"))
    for call in calls:
        answer(driver, call)
    step(driver, "a", 6000, tenant="hog")
    assert admitted(driver) == {"a", "c"}


@pytest.mark.parametrize(("tenant", "lines"), [("hog", 2), ("other", 4)])
def test_another_tenants_lines_keep_their_share_of_a_cache_full_of_runs(drive, tenant, lines):
    driver = drive(pools=CACHED, tenants=TENANTS)
    for number in range(8):
        step(driver, f"run {number}", 1000, tenant="hog")
    waiting = [
        driver.call("batch", prompt_tokens=1000, max_tokens=200, tenant=tenant) for _ in range(8)
    ]
    assert sum(line in driver.running for line in waiting) == lines
