import tomllib
from pathlib import Path

import pytest

from crossdock_policies.policy.load import PolicyError

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"


class Broken:
    def __init__(self, options):
        self.factor = 0

    def score(self, request, endpoint):
        return 1 / self.factor


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """The metadata that installing the example would write, and a broken plug-in beside it."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    points = project["entry-points"]["crossdock.plugins"] | {"broken": f"{__name__}:Broken"}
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
