import random

import pytest

from crossdock_policies.sim.replay import Replay, imagined_endpoints
from crossdock_policies.sim.traces import TraceCall
from crossdock_policies.sim.workload import TraceJob, Workload, build_workload

STEADY = {"profile": {"prefill_tokens_per_second": 1e9, "step_ms": 100}}
LINE_SECONDS = 1.1
"""Ten steps, whatever the load, and the wait for the step that is under way."""


def replay(policy, workload):
    return Replay(policy, workload, imagined_endpoints(policy)).run()


def job(submitted, deadline, lines):
    return TraceJob(submitted, deadline, [TraceCall(0, 10, 10)] * lines)


@pytest.mark.parametrize(
    ("price", "usd"),
    [
        ({"usd_per_endpoint_hour": 3.6}, 0.601),
        ({"usd_per_endpoint_hour": 3.6, "billing": "on_demand"}, 0.12),
        ({"usd_per_million_tokens": {"input": 1000, "output": 4000}}, 0.1),
        ({}, None),
    ],
)
def test_each_kind_of_billing_gives_its_cost(make_policy, price, usd):
    policy = make_policy(pools={"gpu": STEADY | price, "tpu": {"endpoints": []}})
    calls = [TraceCall(0, 10, 10), TraceCall(600, 10, 10)]
    result = replay(policy, Workload(calls, (), 600)).summary(policy)
    assert (result.usd, result.first_token_p50) == pytest.approx((usd, 0.1))


def test_cached_prompt_tokens_are_billed_at_their_own_price(make_policy):
    price = {"usd_per_million_tokens": {"input": 1000, "cached_input": 100, "output": 0}}
    policy = make_policy(pools={"gpu": STEADY | price, "tpu": {"endpoints": []}})
    calls = [TraceCall(at, 1000, 10, prefix=(1,)) for at in (0, 10)]
    usd = replay(policy, Workload(calls)).summary(policy).usd
    assert usd == pytest.approx(((2000 - 512) * 1000 + 512 * 100) / 1e6)


@pytest.mark.parametrize("seed", [*range(10), 17, 41, 50])
def test_every_deadline_holds_that_is_feasible_with_a_fifth_to_spare(make_policy, seed):
    rng = random.Random(seed)
    policy = make_policy(pools={"tpu": STEADY | {"max_concurrency": 8}})
    jobs, busy_until = [], 0.0
    for _ in range(6):  # in deadline order, with no idle time, these would end at `busy_until`
        lines = rng.choice([40, 200, 600])
        submitted = rng.uniform(0, busy_until)
        busy_until += 1.2 * (lines / 8 + 1) * LINE_SECONDS
        jobs.append(job(submitted, busy_until, lines))
    result = replay(policy, Workload((), jobs)).summary(policy)
    assert (result.deadlines_met, result.lines) == (6, sum(len(job.lines) for job in jobs))


def test_a_paid_pool_takes_about_the_lines_that_the_deadline_needs(make_policy):
    api = STEADY | {"usd_per_million_tokens": {"input": 1, "output": 1}, "max_concurrency": 8}
    policy = make_policy(pools={"tpu": STEADY, "api": api}, batch={"pools": ["api", "tpu"]})
    result = replay(policy, Workload((), [job(0, 300, 1000)])).summary(policy)
    assert result.deadlines_met == 1
    assert 450 <= result.pools[2].lines <= 530  # the reserved pool can do about 550 in the time


def test_a_job_that_nothing_serves_expires(make_policy):
    policy = make_policy(pools={"tpu": {"endpoints": []}})
    (outcome,) = replay(policy, Workload((), [job(0, 5, 3)])).jobs
    assert (outcome.finished, outcome.lines_left) == (None, 3)


def test_a_batch_trace_is_cut_into_jobs():
    lines = [TraceCall(at, 1, 1) for at in (0, 30, 130, 400)]
    workload = build_workload([], lines, job_every=60, deadline=100, load=2, keep_up=True)
    cut = [(job.submitted, job.deadline, len(job.lines)) for job in workload.jobs]
    assert cut == [(0, 100, 2), (60, 160, 1), (180, 240, 1)]


@pytest.mark.parametrize(
    ("features", "finished"), [([], pytest.approx(38, abs=3)), (["-resume"], None)]
)
def test_a_line_longer_than_the_gaps_in_chat_ends_only_if_it_is_resumed(
    make_policy, features, finished
):
    gpu = STEADY | {"engine": "sglang", "max_concurrency": 1, "features": features}
    policy = make_policy(pools={"gpu": gpu, "tpu": {"endpoints": []}}, batch={"backfill": ["gpu"]})
    calls = [TraceCall(at, 10, 10) for at in range(4, 100, 5)]
    long_job = TraceJob(0, 95, [TraceCall(0, 10, 300)])
    record = replay(policy, Workload(calls, [long_job], 100))
    assert record.jobs[0].finished == finished
    if finished is not None:
        assert record.endpoints[0].output_tokens == 300 + 10 * len(calls)


def test_a_long_tick_leaves_no_slot_waiting_for_lines(make_policy):
    """The router leases as lines end. A replay that waited for its tick would miss deadlines."""
    chance = random.Random(1)
    lines = [TraceCall(0, 10, chance.randint(600, 1800)) for _ in range(640)]
    policy = make_policy(pools={"tpu": STEADY | {"max_concurrency": 8}})
    workload = Workload((), [TraceJob(0, 86_400, lines)])
    short, long = (
        Replay(policy, workload, imagined_endpoints(policy), tick_seconds=tick).run().jobs[0]
        for tick in (1, 600)
    )
    assert long.finished == pytest.approx(short.finished, rel=0.002)
