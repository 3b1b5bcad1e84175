import json
from itertools import product

import pytest

from crossdock_policies.policy.load import load_policy
from crossdock_policies.sim.advice.bill import Bills
from crossdock_policies.sim.advice.choice import RESERVED_ONLY, advise
from crossdock_policies.sim.advice.demand import Chip, History, JobWork, Work
from crossdock_policies.sim.sizing import SizingError

POOL = {
    "accelerator": "gpu",
    "endpoints": "http://gpu",
    "max_concurrency": 10,
    "profile": {"prefill_tokens_per_second": 1e9, "step_ms": 100},
}
LANES = {"interactive": {"pools": ["gpu"], "ttft_p95": "2s"}}
POLICY = load_policy(json.dumps({"version": 1, "pools": {"gpu": POOL}, "lanes": LANES}), "test")
QUIET = [Work()] * 24


def busy(endpoint_hours):
    """An endpoint writes 100 tokens a second, which is 3,600 of these calls an hour."""
    return Work().plus(Work(3600, 360_000, 360_000), endpoint_hours)


def chip(prices, lanes=("interactive", "batch")):
    return Chip(POLICY.pools["gpu"], frozenset(lanes), prices)


def fleet(history, **chips):
    best = next(iter(advise(POLICY, chips, history).values()))
    return {(each.chip, each.term): each.endpoints for each in best.purchases}


def test_steady_chat_is_reserved_and_its_short_peak_is_rented_on_demand():
    chat = [busy(1.5)] * 22 + [busy(6)] * 2
    found = fleet(History(chat, []), a=chip({"1y": 0.7, "on-demand": 1, "spot": 0.1}))
    assert found.keys() == {("a", "1y"), ("a", "on-demand")} and found["a", "1y"] == 3


def test_a_nightly_job_runs_on_spot_beside_a_fallback_that_could_finish_it_alone():
    history = History(QUIET, [JobWork(18, 32, busy(40))])
    found = fleet(history, a=chip({"1y": 0.7, "on-demand": 1, "spot": 0.3}))
    assert found == {("a", "on-demand"): 6, ("a", "spot"): 6}


def test_a_job_uses_the_reserved_endpoints_that_chat_leaves_idle():
    history = History([busy(3)] * 12 + QUIET[:12], [JobWork(12, 24, busy(50))])
    assert fleet(history, a=chip({"3y": 0.4, "on-demand": 1})) == {("a", "3y"): 5}


def test_a_job_that_is_due_before_an_endpoint_could_start_needs_reserved_ones():
    history = History(QUIET, [JobWork(3, 3.1, busy(0.25))])
    assert fleet(history, a=chip({"1y": 0.7, "on-demand": 1})) == {("a", "1y"): 3}


def test_a_pinned_job_stays_on_its_chip_though_another_is_cheaper():
    history = History(QUIET, [JobWork(0, 24, busy(20), "dear")])
    assert fleet(history, cheap=chip({"1y": 1}), dear=chip({"1y": 9})) == {("dear", "1y"): 1}


def test_spot_alone_is_refused():
    with pytest.raises(SizingError, match="spot alone"):
        fleet(History(QUIET, [JobWork(0, 24, busy(5))]), a=chip({"spot": 0.3}))


def test_the_search_finds_the_cheapest_of_all_fleets():
    chips = {
        "a": chip({"1y": 2, "on-demand": 3}),
        "b": chip({"1y": 0.5, "on-demand": 1.5}, lanes=["batch"]),
    }
    history = History([busy(1 + hour / 6) for hour in range(24)], [JobWork(2, 22, busy(150))])
    plans, bills = advise(POLICY, chips, history), Bills(POLICY, chips, history)
    for title, may_rent in (("commitments of up to 1y", True), (RESERVED_ONLY, False)):
        every = (
            bills.plan({"a": a, "b": b}, {"a": "1y", "b": "1y"}, may_rent)
            for a, b in product(range(16), repeat=2)
        )
        assert plans[title].usd_per_hour == min(plan.usd_per_hour for plan in every if plan)
