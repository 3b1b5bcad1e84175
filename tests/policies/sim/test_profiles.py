import pytest

from crossdock_policies.policy.schema import Pool
from crossdock_policies.sim.profiles import CHIPS, Chip, chip_profile, profile_of


@pytest.mark.parametrize(("users", "published_ms"), [(64, 25), (128, 35)])
def test_the_efficiencies_reproduce_llama_70b_on_eight_v6e(users, published_ms):
    profile = chip_profile(Chip(*(8 * figure for figure in CHIPS["v6e"])), 70e9, 327_680)
    # With 1k in and 1k out, each output token comes with one prompt token and 1.5k of context.
    each = profile.sequence_ms + 1000 / profile.prefill_tokens_per_second + 1.5 * profile.context_ms
    assert profile.step_ms + users * each == pytest.approx(published_ms, rel=0.05)


@pytest.mark.parametrize(
    ("chip", "words"),
    [("NVIDIA H200 SXM", "on one h200"), ("mystery", "assumed an 8B model on one v6e")],
)
def test_says_where_a_profile_came_from(chip, words):
    assert words in profile_of(Pool(accelerator="tpu", chip=chip, endpoints=[]))[1]
