import msgspec

from crossdock_policies.facts import Facts
from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.preview.explain import explain

RULES = [
    {"name": "labelled", "when": 'labels.job == "x"', "lane": "batch"},
    {"name": "big", "when": "prompt_tokens > 5", "lane": "batch"},
    {"name": "streams", "when": "stream", "lane": "interactive"},
]


def status(pool, healthy=True, models=("m",), features=("chat",)):
    return EndpointStatus(pool, f"http://{pool}", healthy, frozenset(models), frozenset(features))


def test_gives_each_rule_and_each_pool_its_reason(make_policy):
    policy = make_policy(
        classify=RULES,
        pools={"sick": {}, "other": {}, "plain": {}, "unused": {}},
        batch={"pools": ["sick", "other", "plain", "tpu"], "backfill": ["gpu"]},
    )
    endpoints = [status("gpu"), status("tpu"), status("sick", healthy=False)]
    endpoints += [status("other", models="n"), status("plain", features=())]
    found = explain(policy, Facts(model="m", prompt_tokens=9), frozenset({"chat"}), None, endpoints)
    assert (found.rule, found.lane, found.refusal) == ("big", "batch", None)
    assert [rule.why.split()[0] for rule in found.rules] == ["cannot", "matches", "not"]
    assert [pool.name for pool in found.pools if pool.taken] == ["tpu", "gpu"]
    why = {pool.name: pool.why for pool in found.pools}
    assert "unhealthy" in why["sick"]
    assert why["other"] == "does not serve 'm'; its models: n"
    assert why["plain"] == "lacks the feature chat"
    assert why["unused"] == "not a pool of the batch lane"
    assert msgspec.to_builtins(found)["needs"] == ["chat"]


def test_with_no_server_it_says_what_is_not_known(make_policy):
    policy = make_policy(batch={"backfill": ["gpu"]})
    endpoints = [EndpointStatus("tpu", "http://tpu", False, None, frozenset())]
    tpu, gpu = explain(policy, Facts(model="m", eval_hint=True), frozenset(), None, endpoints).pools
    assert tpu.taken and tpu.why.endswith("not known")
    assert (gpu.taken, gpu.why) == (False, "evals never spill or backfill")


def test_shows_the_refusal_that_a_caller_would_get(make_policy):
    found = explain(make_policy(), Facts(model="m"), frozenset(), "nope", [status("gpu")])
    assert "has no pool 'nope'" in found.refusal
