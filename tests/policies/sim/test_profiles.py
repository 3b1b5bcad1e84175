import pytest

from crossdock_policies.policy.schema import Pool
from crossdock_policies.sim.hardware.chips import CHIPS
from crossdock_policies.sim.hardware.models import ModelError, model_named
from crossdock_policies.sim.profiles import Serving, profile_of

LLAMA = model_named("llama-3.3-70b")


@pytest.mark.parametrize(
    ("chip", "count", "measured"), [("h100", 2, 15_928), ("v6e", 8, 26_290), ("tpu7x", 4, 27_336)]
)
def test_prefill_is_what_llm_d_measured(chip, count, measured):
    profile = Serving(model_named("qwen3-32b"), chip, count, "bf16").profile(8192)
    seconds = 8192 / profile.prefill_tokens_per_second + profile.step_ms / 1000
    assert 8192 / seconds == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(
    ("chip", "words"),
    [
        ("NVIDIA H200 SXM", "on one h200; calibrated"),
        ("tpu-v5-lite-podslice", "on 2 v5e; rests on no published run"),
        ("nvidia-l4", "on one l4"),
        ("L40S", "on one l40s"),
        ("L40", "assumed an 8B model on one v6e"),
    ],
)
def test_says_where_a_profile_came_from(chip, words):
    assert words in profile_of(Pool(accelerator="tpu", chip=chip, endpoints=[]))[1]


@pytest.mark.parametrize("chip", CHIPS)
def test_the_chips_that_the_error_asks_for_are_enough(chip):
    model = model_named("llama-3.1-405b")
    with pytest.raises(ModelError, match=r"812 GB .* give --chips main=\d+$") as refusal:
        Serving(model, chip, 1, "bf16").check("main")
    enough = Serving(model, chip, int(str(refusal.value).rpartition("=")[2]), "bf16")
    assert enough.profile().cache_tokens > 50_000


def test_a_precision_that_the_chip_lacks_is_refused():
    with pytest.raises(ModelError, match="the v6e has no FP4; give --precision tpu=fp8"):
        Serving(LLAMA, "v6e", 8, "fp4").check("tpu")


def test_a_mixture_of_experts_comes_with_a_warning():
    assert "use --fit" in Serving(model_named("qwen3-30b-a3b"), "h100", 1, "fp8").basis
    assert "use --fit" not in Serving(LLAMA, "h100", 2, "fp8").basis


def test_a_profile_is_less_sure_with_fewer_runs_a_borrowed_efficiency_or_experts():
    dense, sparse = model_named("qwen3-8b"), model_named("qwen3-30b-a3b")
    kinds = [(dense, "h100"), (dense, "v6e"), (dense, "a100"), (sparse, "h100")]
    profiles = [Serving(model, chip, 2, "bf16").profile() for model, chip in kinds]
    widths = [profile.max_speed / profile.min_speed for profile in profiles]
    assert widths == sorted(set(widths))
