import numpy as np
import pytest

from crossdock_backends.worker.sampling import Sampler, Sampling, score

LOGITS = np.log(np.array([0.1, 0.4, 0.2, 0.3], np.float32))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"logit_bias": {1: -100}}, [1, 0, 2, 3]),
    ],
)
def test_tokens_are_drawn_in_the_right_proportions(options, weights):
    sampler = Sampler(Sampling(seed=0, **options))
    counts = np.bincount([sampler.pick(LOGITS) for _ in range(3000)], minlength=4)
    assert counts / 3000 == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)
    assert list(counts > 0) == [weight > 0 for weight in weights]


def test_a_wide_nucleus_is_not_cut_short():
    sampler = Sampler(Sampling(seed=0, top_p=0.9))
    assert len({sampler.pick(np.zeros(1000, np.float32)) for _ in range(1500)}) > 600


@pytest.mark.parametrize(
    ("options", "tokens"),
    [({"presence_penalty": 0.5}, [1, 3, 1, 1]), ({"frequency_penalty": 0.5}, [1, 3, 1, 2])],
)
def test_penalties_turn_away_from_tokens_already_used(options, tokens):
    sampler = Sampler(Sampling(temperature=0, **options))
    assert [sampler.pick(LOGITS) for _ in range(4)] == tokens


def test_a_score_is_normalised_and_ranks_the_alternatives():
    scored = score(LOGITS + 5, 0, 2)
    assert scored.logprob == pytest.approx(np.log(0.1))
    assert [token for token, _ in scored.top] == [1, 3]
