import pytest

from crossdock_policies.policy.schema import Pool
from crossdock_policies.sim.profiles import CHIPS, Chip, chip_profile, profile_of


# llm-d's measured prefill of Qwen3-32B. The efficiencies were not fitted to these.
@pytest.mark.parametrize(
    ("chip", "count", "measured"), [("h100", 2, 15_928), ("v6e", 8, 26_290), ("tpu7x", 4, 27_336)]
)
def test_prefill_is_as_near_to_other_measurements_as_the_docs_say(chip, count, measured):
    profile = chip_profile(Chip(*(count * figure for figure in CHIPS[chip])), 32.8e9)
    assert 0.75 <= profile.prefill_tokens_per_second / measured <= 2.1


@pytest.mark.parametrize(
    ("chip", "words"),
    [("NVIDIA H200 SXM", "on one h200"), ("mystery", "assumed an 8B model on one v6e")],
)
def test_says_where_a_profile_came_from(chip, words):
    assert words in profile_of(Pool(accelerator="tpu", chip=chip, endpoints=[]))[1]
