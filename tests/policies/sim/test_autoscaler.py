import pytest

from crossdock_policies.sim.autoscaler import Autoscaled
from crossdock_policies.sim.replay import Replay
from crossdock_policies.sim.traces import TraceCall
from crossdock_policies.sim.workload import TraceJob, Workload

POOL = {
    "profile": {"prefill_tokens_per_second": 1e9, "step_ms": 25},
    "billing": "on_demand",
    "usd_per_endpoint_hour": 3600,
    "start_time": "1m",
}
LINES = [TraceCall(0, 10, 256)] * 100
"""320 s of an endpoint with two slots."""


def replay(make_policy, **settings):
    policy = make_policy(pools={"tpu": POOL})
    autoscaled = {"tpu": Autoscaled(60, poll_seconds=1, **settings)}
    workload = Workload((), [TraceJob(0, 148, LINES)])
    return Replay(policy, workload, [], autoscaled=autoscaled).run().summary(policy)


def test_a_pool_starts_from_zero_and_is_paid_for_from_the_ask_to_its_last_line(make_policy):
    result = replay(make_policy)
    assert (result.deadlines_met, result.pools[0].endpoints) == (1, 4)
    assert result.usd == pytest.approx(4 * 60 + 320, rel=0.05)


def test_the_autoscalers_limit_holds(make_policy):
    result = replay(make_policy, max_endpoints=2)
    assert (result.deadlines_met, result.pools[0].endpoints) == (0, 2)
