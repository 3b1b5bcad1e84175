import pytest

from crossdock_policies.facts import Facts
from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.preview.changes import describe_changes
from crossdock_policies.preview.diff import Move, replay_change
from crossdock_policies.sim.recorded import RecordedCall

CHAT = frozenset({"chat"})
PRICED = {"gpu": {"usd_per_endpoint_hour": 36}, "tpu": {"usd_per_endpoint_hour": 3.6}}
ENDPOINTS = [EndpointStatus(p, f"http://{p}", True, frozenset({"m"}), CHAT) for p in PRICED]
CALLS = [
    RecordedCall(
        1000 + 5 * index,
        Facts(model="m", stream=True, prompt_tokens=100, labels={"n": str(index % 4)}),
        CHAT,
        None,
        "gpu",
        21,
        0.3,
        1.3,
    )
    for index in range(20)
]


def test_describes_each_change_in_a_sentence(make_policy, tenants):
    new = make_policy(
        pools={"gpu": {"endpoints": ["http://b"], "max_concurrency": 4}, "cpu": {}},
        interactive={"ttft_p95": "500ms"},
        classify=[{"name": "r", "when": "stream", "lane": "batch"}],
        tenants=tenants(a={"admin": True}),
    )
    assert describe_changes(make_policy(), new) == [
        "Pool gpu: endpoints gains http://b.",
        "Pool gpu: endpoints loses http://gpu.",
        "Pool gpu: max_concurrency changes from 2 to 4.",
        "Pool cpu is new, with 1 cpu endpoint.",
        "The interactive lane: ttft_p95 changes from none to 500ms.",
        "Rule r is new: a request that matches `stream` goes to the batch lane.",
        "Every call will need an API key.",
        "Tenant a is new, and is an admin.",
    ]
    assert describe_changes(new, new) == []


def test_a_changed_quota_is_described(make_policy):
    old, new = (make_policy(quotas={"v6e": size}) for size in (16, 8))
    assert describe_changes(old, new) == ["The policy: quotas changes from {v6e: 16} to {v6e: 8}."]


def test_a_changed_key_is_named_but_not_shown(make_policy):
    old, new = (make_policy(tenants={"a": {"key_sha256": digit * 64}}) for digit in "ab")
    assert describe_changes(old, new) == ["Tenant a has another key."]


def test_an_unchanged_policy_moves_nothing_and_keeps_the_recorded_times(make_policy):
    replay = replay_change(make_policy(), make_policy(), CALLS, ENDPOINTS)
    assert (replay.calls, replay.moved, replay.before) == (20, 0, replay.after)
    assert replay.before.first_token_p50 == pytest.approx(0.3)
    assert replay.before.usd is None


def test_counts_the_calls_that_a_rule_would_move_and_what_they_would_cost(make_policy):
    rule = {"name": "r", "when": 'labels.n == "0"', "lane": "batch"}
    old, new = make_policy(pools=PRICED), make_policy(pools=PRICED, classify=[rule])
    replay = replay_change(old, new, CALLS, ENDPOINTS)
    assert replay.moves == [Move("interactive/gpu", "batch/tpu", 5)]
    assert replay.after.usd == replay.before.usd
    assert replay.after.usd_of_calls < replay.before.usd_of_calls


@pytest.mark.parametrize(
    ("gpu", "reason"),
    [({"models": ["other"]}, "unknown_model"), ({"features": ["-chat"]}, "missing_feature")],
)
def test_shows_calls_that_would_be_refused(make_policy, gpu, reason):
    replay = replay_change(make_policy(), make_policy(pools={"gpu": gpu}), CALLS, ENDPOINTS)
    assert replay.moves == [Move("interactive/gpu", f"refused: {reason}", 20)]


def test_a_new_pool_is_taken_to_be_healthy(make_policy):
    new = make_policy(pools={"new": {}}, interactive={"pools": ["new"]})
    assert replay_change(make_policy(), new, CALLS, ENDPOINTS).moves[0].target == "interactive/new"


def test_no_traffic_is_no_error(make_policy):
    assert replay_change(make_policy(), make_policy(), [], []).calls == 0
