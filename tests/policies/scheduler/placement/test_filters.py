import pytest


def test_each_lane_runs_on_its_own_pool(drive):
    driver = drive()
    assert [driver.pool_of(driver.call(lane)) for lane in ("interactive", "batch")] == [
        "gpu",
        "tpu",
    ]


@pytest.mark.parametrize(
    ("fields", "reason", "words"),
    [
        ({"model": "typo"}, "unknown_model", "its models: m"),
        ({"pool": "tpu"}, "unknown_pool", "its pools: gpu"),
        ({"needs": frozenset({"fp4"})}, "missing_feature", "gpu lacks fp4"),
    ],
)
def test_a_refusal_lists_the_valid_names(drive, fields, reason, words):
    driver = drive()
    refusal = driver.refused[driver.call(**fields)]
    assert refusal.reason == reason
    assert words in refusal.message


def test_work_goes_only_where_its_model_and_features_are(drive):
    driver = drive()
    driver.endpoint("gpu", "http://other", models=["other"])
    driver.endpoint("gpu", "http://fp4", features=frozenset({"fp4"}))
    assert driver.url_of(driver.call(model="other")) == "http://other"
    assert driver.url_of(driver.call(needs=frozenset({"fp4"}))) == "http://fp4"
    assert driver.scheduler.models() == {"m": ["gpu", "tpu"], "other": ["gpu"]}


def test_the_models_key_overrides_what_endpoints_list(drive):
    driver = drive(pools={"gpu": {"models": ["named"]}})
    assert driver.pool_of(driver.call(model="named")) == "gpu"
    assert driver.refused[driver.call()].reason == "unknown_model"


def test_a_pool_that_has_never_answered_is_unavailable_and_not_a_typo(drive):
    driver = drive()
    driver.endpoint("gpu", healthy=False, models=None)
    assert driver.refused[driver.call()].reason == "unavailable"


def test_a_silent_spill_pool_does_not_hide_a_typo(drive):
    driver = drive(interactive={"spill": ["tpu"]}, pools={"tpu": {"endpoints": []}})
    assert driver.refused[driver.call(model="typo")].reason == "unknown_model"


def test_an_eval_waits_for_its_first_pool_and_never_backfills(drive):
    driver = drive(pools={"cpu": {}}, batch={"pools": ["tpu", "cpu"], "backfill": ["gpu"]})
    calls = [driver.call("batch", eval=True) for _ in range(3)]
    assert [driver.pool_of(call) for call in calls] == ["tpu", "tpu", None]


def test_a_pin_may_name_a_spill_pool(drive):
    driver = drive(interactive={"spill": ["tpu"]})
    assert driver.running[driver.call(pool="tpu")].via == "spill"
