import random
import tomllib
from pathlib import Path

import pytest

from crossdock_policies.facts import Facts
from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.policy.load import PolicyError
from crossdock_policies.preview.explain import explain

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"


class Broken:
    def __init__(self, options):
        self.factor = 0

    def score(self, request, endpoint):
        return 1 / self.factor


class Indifferent:
    def __init__(self, options):
        pass

    def allows(self, request, endpoint):
        return True

    def score(self, request, endpoint):
        return 0


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """The metadata that installing the example would write, and two more plug-ins beside it."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    points = project["entry-points"]["crossdock.plugins"] | {
        kind.__name__.lower(): f"{__name__}:{kind.__name__}" for kind in (Broken, Indifferent)
    }
    metadata = tmp_path / "example-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: example\nVersion: 1\n")
    lines = "".join(f"{name} = {target}\n" for name, target in points.items())
    (metadata / "entry_points.txt").write_text(f"[crossdock.plugins]\n{lines}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)


@pytest.fixture
def driver(drive):
    driver = drive(plugins=[{"name": "long-prompts", "options": {"tokens": 1000, "tag": "big"}}])
    driver.endpoint("gpu", "http://big", features=frozenset({"big"}))
    return driver


def test_the_example_keeps_long_prompts_on_tagged_endpoints_and_short_ones_off(driver):
    assert [driver.url_of(driver.call(prompt_tokens=10)) for _ in range(2)] == ["http://gpu"] * 2
    for call in list(driver.running):
        driver.finish(call)
    for _ in range(3):
        driver.call(prompt_tokens=5000)
    assert list(map(driver.url_of, driver.running)) == ["http://big"] * 2


def test_a_caller_that_no_endpoint_is_allowed_to_serve_is_told_so(driver):
    assert "long-prompts" in driver.refused[driver.call("batch", prompt_tokens=5000)].message


def test_a_line_that_is_allowed_nowhere_does_not_block_the_next(driver):
    driver.lines(1, prompt_tokens=5000)
    (short,) = driver.lines(1, prompt_tokens=10)
    driver.wait(0.1), driver.wait(0.1)
    assert list(driver.running) == [short]


def test_a_scorer_that_raises_is_reported_and_fails_no_call(drive):
    driver = drive(plugins=[{"name": "broken"}])
    assert driver.call() in driver.running
    assert "ZeroDivisionError" in driver.ask("snapshot").plugin_errors["broken"]


def test_bad_options_are_an_error_in_the_policy(make_policy):
    with pytest.raises(PolicyError, match="'long-prompts' failed to start"):
        make_policy(plugins=[{"name": "long-prompts", "options": {"tokens": "many"}}])


@pytest.mark.parametrize("seed", range(5))
def test_a_plug_in_with_no_opinion_changes_no_placement(drive, seed):
    def placements(plugins):
        rng = random.Random(seed)
        urls = [f"http://gpu{n}" for n in range(rng.choice([3, 12, 50]))]
        driver = drive(pools={"gpu": {"endpoints": urls, "max_concurrency": 16}}, plugins=plugins)
        for _ in range(600):
            prefix = (rng.randrange(20),) * rng.randrange(2)
            call = driver.call(stream=True, prompt_tokens=rng.randrange(9000), prefix=prefix)
            yield driver.url_of(call)
            driver.send("first_token", rng.choice(list(driver.running)))
            if len(driver.running) > 8 * len(urls) or rng.random() < 0.3:
                driver.finish(rng.choice(list(driver.running)))

    assert list(placements([{"name": "indifferent"}])) == list(placements([]))


def test_explain_runs_the_plug_ins_and_lists_them_with_the_built_in_rules(make_policy):
    plugins = [{"name": "long-prompts", "weight": 3, "options": {"tokens": 1000, "tag": "big"}}]
    policy = make_policy(plugins=plugins, interactive={"spill": ["tpu"]})
    endpoints = [
        EndpointStatus(pool, f"http://{pool}", True, frozenset("m"), frozenset(tags))
        for pool, tags in [("gpu", []), ("tpu", ["big"])]
    ]
    found = explain(policy, Facts(model="m", prompt_tokens=5000), frozenset(), None, endpoints)
    assert [(pool.name, pool.tier) for pool in found.pools] == [("tpu", 2), ("gpu", None)]
    assert found.pools[1].why.endswith("dropped by the filter long-prompts")
    assert [link.name for link in found.filters][-3:] == ["weights", "retry", "long-prompts"]
    weights = {link.name: link.weight for link in found.scorers}
    assert weights == {
        "load": 1,
        "prefill": 0.25,
        "trust": 4,
        "resume": 1,
        "prefix": 1,
        "long-prompts": 3,
    }
