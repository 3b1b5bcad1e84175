import json

import pytest
from click.testing import CliRunner

from crossdock_policies.policy.load import load_policy
from crossdock_router.cli.main import crossdock

DAY = "--model qwen3-8b --calls-per-second 0.05 --tokens 300/40 --gpu-price 6 --tpu-price 2.70"


def ask(*arguments):
    words = ["simulate", *DAY.split(), *map(str, arguments)]
    return CliRunner().invoke(crossdock, words, catch_exceptions=False)


def test_ends_with_a_verdict_and_leaves_a_policy_and_a_drawing(tmp_path):
    result = ask("--write-policy", tmp_path / "fleet.yaml", "--plot", tmp_path / "day.svg")
    for words in (
        "Buy TPUs. Crossdock's cheapest fleet is 1 v6e chip, at $1,971 a month.",
        "55% less than GPUs only ($4,380 a month), and the same as the best baseline",
        "costs under $6.00 an hour",
        "GPUs alone: $4,380 a month, at 114% to 74% of the GPU profile's speed.",
    ):
        assert words in result.stdout
    policy = load_policy((tmp_path / "fleet.yaml").read_text(), "fleet.yaml")
    assert {name: len(pool.endpoints) for name, pool in policy.pools.items()} == {"tpu": 1}
    assert policy.lanes.interactive.tpot_p95 == 0.05
    assert "the answer flips" in (tmp_path / "day.svg").read_text()


@pytest.mark.parametrize(("price", "buys"), [(2.99, True), (3.01, False)])
def test_the_answer_flips_at_the_price_that_it_names(price, buys):
    verdict = json.loads(ask("--chips", "tpu=2", "--tpu-price", price, "--json").stdout)
    assert (verdict["buy_tpus"], verdict["flip_usd_per_chip_hour"]) == (buys, pytest.approx(3))


def test_a_tpu_that_barely_meets_the_goal_is_too_close_to_call(tmp_path):
    (tmp_path / "tpu.yaml").write_text("profile: {prefill_tokens_per_second: 90000, step_ms: 47}")
    words = ask("--profile", "tpu", tmp_path / "tpu.yaml").stdout
    assert "Too close to call" in words
    assert "Buy TPUs" not in words
    assert "a month to no fleet that meets the goals, at 110% to 90%" in words
    assert "crossdock simulate --fit-pool tpu > tpu.yaml" in words


def test_the_measurement_that_it_asks_for_decides_a_close_call(tmp_path):
    close = json.loads(ask("--tpot", "16ms", "--json").stdout)
    assert close["too_close_to_call"]
    assert close["measure"] == "crossdock simulate --fit $TPU_URL > tpu.yaml"
    assert close["usd_per_month_ranges"]["tpu"] == [pytest.approx(1971), None]
    (tmp_path / "tpu.yaml").write_text("profile: {prefill_tokens_per_second: 20000, step_ms: 12}")
    assert "Buy TPUs" in ask("--tpot", "16ms", "--profile", "tpu", tmp_path / "tpu.yaml").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--model qwen3-33b", "did you mean 'qwen3-32b'"),
        ("--model absent.json", "cannot read absent.json"),
        ("--model llama-3.3-70b --chips 2", "does not fit"),
        ("--chips tpus=2", "did you mean 'tpu'"),
        ("--chips 0", "--chips"),
        ("--precision fp4", "the h100 has no FP4"),
        ("--precision half", "choose from: bf16, fp4, fp8"),
        ("--precision int8", "INT8 quantisation, which is not modelled"),
        ("--model Qwen/Qwen3-32B-AWQ", "AWQ quantisation, which is not modelled"),
        ("--tpu v9", "unknown chip 'v9'"),
        ("--gpu v6e", "not a GPU"),
        ("--tpu-price nan", "--tpu-price"),
        ("--tokens 300", "such as 1200/300"),
        ("--ttft 2ms", "raise --ttft"),
        ("--write-policy .", "is a directory"),
    ],
)
def test_bad_input_gets_its_cause(arguments, cause):
    result = ask(*arguments.split())
    assert (result.exit_code > 0, cause in result.stderr) == (True, True), result.stderr


def test_a_policy_is_never_written_over(tmp_path):
    (tmp_path / "policy.yaml").write_text("mine")
    assert "exists already" in ask("--write-policy", tmp_path / "policy.yaml").stderr
