import random
from collections import Counter

from crossdock_policies.claim import Progress
from support.integrity import check_integrity


def test_a_waiting_call_takes_the_next_free_slot(drive):
    driver = drive()
    first, _, third = (driver.call() for _ in range(3))
    assert third not in driver.running
    driver.finish(first)
    assert third in driver.running


def test_a_caller_who_hangs_up_leaves_the_queue(drive):
    driver = drive()
    first, _, gone, last = (driver.call() for _ in range(4))
    driver.finish(gone)
    driver.finish(gone)
    assert [action.claim for action in driver.finish(first)] == [last]


def test_a_batch_caller_waits_for_a_pool_to_heal_and_chat_does_not(drive):
    driver = drive()
    waiting = [driver.call() for _ in range(3)][-1]
    driver.endpoint("gpu", healthy=False)
    driver.endpoint("tpu", healthy=False)
    patient = driver.call("batch")
    assert driver.refused[waiting].reason == "unavailable"
    driver.endpoint("tpu")
    assert driver.pool_of(patient) == "tpu"


def test_a_draining_endpoint_takes_nothing_new(drive):
    driver = drive()
    driver.endpoint("tpu", draining="operator")
    assert driver.pool_of(driver.call("batch")) is None


def test_an_edit_moves_waiting_work_and_leaves_running_work(drive, make_policy):
    driver = drive()
    calls = [driver.call() for _ in range(3)]
    driver.endpoint("new")  # the router reports a new pool just before the policy that names it
    edited = make_policy(pools={"gpu": None, "new": {}}, interactive={"pools": ["new"]})
    driver.send("set_policy", edited)
    driver.send("endpoint_removed", "gpu", "http://gpu")
    assert [driver.pool_of(call) for call in calls] == ["gpu", "gpu", "new"]
    assert not driver.aborted


def test_a_pool_that_comes_back_still_counts_the_work_that_it_was_draining(drive, make_policy):
    driver = drive()
    driver.call(), driver.call()
    driver.send("set_policy", make_policy(pools={"gpu": None}, interactive={"pools": ["tpu"]}))
    driver.send("endpoint_removed", "gpu", "http://gpu")
    driver.wait(2)
    driver.endpoint("gpu")
    driver.send("set_policy", driver.policy)
    assert driver.call() not in driver.running


def test_a_paused_job_starts_nothing_until_it_is_resumed(drive):
    driver = drive()
    driver.job(paused=True)
    (line,) = driver.lines(1)
    assert line not in driver.running
    driver.job()
    assert line in driver.running


def test_a_removed_job_drops_its_waiting_lines(drive):
    driver = drive()
    driver.job()
    lines = driver.lines(5)
    driver.send("job_removed", "job")
    assert not driver.finish(lines[0])
    assert driver.ask("snapshot").lanes["batch"].waiting_lines == 0


def test_a_shrunk_share_aborts_backfill_but_not_chat(drive):
    driver = drive(batch={"backfill": ["gpu"]}, pools={"tpu": {"endpoints": []}})
    chat, (line,) = driver.call(), driver.lines(1)
    driver.send("set_shares", {("gpu", "http://gpu"): 0})
    assert (driver.aborted, list(driver.running)) == ([line], [chat])
    driver.send("set_shares", None)
    assert line in driver.running


def test_a_replica_with_no_share_runs_one_interactive_call_in_a_pool(drive):
    driver = drive()
    driver.send("set_shares", {})
    calls = [driver.call(), driver.call(), driver.call("batch")]
    assert [driver.pool_of(call) for call in calls] == ["gpu", None, None]
    driver.finish(calls[0])
    assert driver.pool_of(calls[1]) == "gpu"


def test_demand_counts_short_calls_waiting_work_and_unleased_lines(drive):
    driver = drive(pools={"tpu": {"max_concurrency": 50}})
    driver.finish(driver.call())
    driver.job(lines=30)
    assert driver.scheduler.demand() == {
        ("gpu", "http://gpu"): (1, 0),
        ("tpu", "http://tpu"): (0, 30),
    }
    assert driver.scheduler.demand()["gpu", "http://gpu"] == (0, 0)


OWNERS = {"x": "a", "y": "b"}


def test_no_schedule_loses_work_or_exceeds_a_cap(drive, make_policy, tenants):
    seen = Counter()
    for seed in range(40):
        run_random_schedule(drive, make_policy, tenants, seed, seen)
    # Otherwise the checks of that kind of work could not fail.
    assert min(seen.values()) > 50 and len(seen) == 3, seen


def run_random_schedule(drive, make_policy, tenants, seed, seen):
    rng = random.Random(seed)

    def settings():
        return {
            "pools": {
                "gpu": {"max_concurrency": rng.choice([1, 3, 17]), "endpoints": []}
                | rng.choice([{}, {"cache_tokens": 1500}]),
                "tpu": {"max_concurrency": rng.randint(1, 4), "endpoints": []}
                | rng.choice([{}, {"cache_tokens": 600}]),
                "api": {"billing": "on_demand", "usd_per_endpoint_hour": 1, "endpoints": []},
            },
            "interactive": {"spill": rng.sample(["tpu", "api"], rng.randrange(3)), "max_queue": 8}
            | rng.choice([{}, {"ttft_p95": "300ms"}]),
            "batch": {
                "pools": rng.choice([["tpu"], ["gpu"], ["tpu", "api"], ["api"]]),
                "backfill": rng.choice([[], ["gpu"], ["gpu", "api"]]),
            },
            "tenants": tenants(a={"weight": 3}, b={"tokens_per_minute": 2000}),
        }

    driver = drive(**settings())
    addresses = [(pool, f"http://{pool}{n}") for pool in ("gpu", "tpu", "api") for n in range(2)]
    slots = {}
    features = frozenset({"chat", "resume"} if seed % 2 else {"chat"})
    held, streaming = {}, set()  # a dict keeps its order, so each seed is one schedule
    for address in addresses:
        driver.endpoint(*address, features=features)
    for _ in range(500):
        before, aborts = dict(driver.running), len(driver.aborted)
        roll = rng.random()
        fields = {
            "tenant": rng.choice("ab"),
            "eval": rng.random() < 0.1,
            "prefix": (rng.randrange(3),),
            "sequences": rng.choice([1, 1, 1, 1, 2, 20]),
            "prompt_tokens": rng.randrange(50, 400),
            "resumes_with": frozenset(rng.choice([["resume"], ["resume"], []])),
            "avoid": frozenset(url for _, url in rng.sample(addresses, rng.choice([0, 0, 2]))),
        }
        if roll < 0.25:
            held[
                driver.call(
                    rng.choice(["interactive"] * 2 + ["batch"]),
                    stream=roll < 0.15,
                    run=rng.choice([None, None, *"pqrs"]),
                    **fields,
                )
            ] = 1
        elif roll < 0.45:
            job = rng.choice("xy")
            family = rng.choice([{}, {}, {"run": f"prefix of {job}", "shared_tokens": 40}])
            fields["tenant"] = OWNERS[job]
            held[driver.call("batch", job=job, **family, **fields)] = 1
        elif roll < 0.7 and held:
            work = rng.choice(list(driver.running or held) if roll < 0.66 else list(held))
            del held[work]
            driver.finish(work, work.prompt_tokens)
        elif roll < 0.8 and (
            streams := [w for w in driver.running if w.stream or w.slot.resumable]
        ):
            driver.send("first_token", work := rng.choice(streams))
            streaming |= {work} if work.stream else set()
        elif roll < 0.81:
            driver.scheduler.kv_usage_reported(*rng.choice(addresses), rng.random())
        elif roll < 0.88:
            driver.wait(rng.choice([0.1, 0.1, 1.5, -0.5]))
        elif roll < 0.92:
            models = rng.choice([["m"], ["m", "n"], ["n"], None])
            driver.endpoint(
                *rng.choice(addresses),
                healthy=rng.random() < 0.7,
                models=models,
                features=features,
                draining="operator" if rng.random() < 0.2 else None,
            )
        elif roll < 0.93:
            driver.send("endpoint_removed", *rng.choice(addresses))
        elif roll < 0.96:
            job = rng.choice("xy")
            driver.job(
                job, tenant=OWNERS[job], due_in=rng.choice([-1, 5, 9999]), paused=roll < 0.94
            )
        elif roll < 0.98:
            driver.send("set_shares", rng.choice([None, {a: rng.randrange(4) for a in addresses}]))
        else:
            driver.policy = make_policy(**settings())
            driver.send("set_policy", driver.policy)

        for work in driver.aborted[aborts:]:
            resumes = not work.resumes_with.isdisjoint(features)
            assert work.lane == "batch" and (resumes or not (work.eval or work in streaming))
            if resumes and work not in driver.running:
                driver.send("progressed", work, Progress(work.kept_tokens + 5))
                seen["resumed"] += 1
        check_integrity(driver.scheduler)
        seen["admitted runs"] += bool(driver.ask("admitted_runs"))
        seen["lines in a finite cache"] += any(w.slot.line_tokens for w in driver.running)
        for work, start in driver.running.items():
            if before.get(work) is not start:
                slots[work] = start.endpoint.slots_for(work)
        load = Counter(s.endpoint.url for w, s in driver.running.items() for _ in range(slots[w]))
        for work, start in driver.running.items():
            if before.get(work) is not start:
                assert load[start.endpoint.url] <= driver.policy.pools[
                    start.endpoint.pool
                ].max_concurrency or (work.lane == "interactive" and start.endpoint.limit == 0)
                assert start.via == "own" or not work.eval
        held = {work: 1 for work in held if work not in driver.refused}
        snapshot = driver.ask("snapshot")
        waiting = sum(lane.waiting_callers + lane.waiting_lines for lane in snapshot.lanes.values())
        assert waiting + len(driver.running) == len(held)
        assert load == +Counter({e.url: e.interactive + e.batch for e in snapshot.endpoints})
        assert all(count > 0 for _, _, count in driver.ask("wanted_lines"))
        assert all(needed >= 0 for needed in driver.ask("needed_endpoints").values())

    # Once everything is healthy again, all that is left must run.
    driver.send("set_shares", None)
    for address in addresses:
        driver.endpoint(*address)
    for job in "xy":
        driver.job(job, tenant=OWNERS[job])
    for _ in range(len(held) + 60):
        for work in list(driver.running):
            del held[work]
            driver.finish(work)
        driver.wait(20)
    assert [work for work in held if work not in driver.refused] == []
