import re

from crossdock_policies.policy.load import load_policy, policy_warnings
from crossdock_policies.policy.starter import StarterPool, starter_policy

GPU = StarterPool("gpu", "gpu", "vllm", ["http://[::1]:8001", "http://b:1"], ["m\nversion: 2"])
TPU = StarterPool("null", "tpu", "crossdock", ["http://c:1"], None)


def test_gives_tpus_the_batch_lane_and_loads_with_no_warning():
    text = starter_policy([TPU, GPU])
    policy = load_policy(text, "starter")
    assert (policy.lanes.batch.pools, policy.lanes.batch.backfill) == (["null"], ["gpu"])
    assert policy.pools["gpu"].endpoints == GPU.endpoints
    assert policy_warnings(text, "starter") == []


def test_one_pool_serves_both_lanes():
    lanes = load_policy(starter_policy([GPU]), "starter").lanes
    assert lanes.interactive.pools == lanes.batch.pools == ["gpu"]


def test_the_commented_examples_are_valid():
    text = re.sub(r"# (?=classify:|tenants:|usd_|  )", "", starter_policy([GPU]))
    policy = load_policy(text, "starter")
    assert (len(policy.classify), len(policy.tenants)) == (1, 2)
