"""A sample's range holds the truth 19 times in 20, however few its lines."""

import random

import pytest

from crossdock.estimate import total_of

JOBS = {
    "a third are long": [600] * 300 + [20] * 700,
    "most are long": [600] * 700 + [1] * 300,
    "rare runaways": [1000] * 20 + [50] * 980,
    "a long tail": [min(1000, random.Random(n).lognormvariate(4, 1.2)) for n in range(1000)],
}


@pytest.mark.parametrize("count", [1, 2, 4, 20, 100])
@pytest.mark.parametrize("job", JOBS)
def test_the_range_holds_the_truth(job, count):
    lines, draw, held = JOBS[job], random.Random(0), 0
    for _ in range(200):
        sample = draw.sample(lines, count)
        low, _, high = total_of(sample, len(lines), growth=1000 / max(sample))
        held += low <= sum(lines) <= high
    assert held >= 190


def test_four_lines_that_agree_prove_little():
    low, estimate, high = total_of([59, 60, 60, 61], 100)
    assert low < 2600 < estimate == 6000 <= high


def test_a_sample_of_everything_has_no_doubt():
    assert total_of([1, 2, 9], 3) == (12, 12, 12)
