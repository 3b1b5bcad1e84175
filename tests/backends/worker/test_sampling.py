import numpy as np
import pytest

from backends.worker.driving import PaperDecoder, answer_of, greedy, run_all
from crossdock_backends.worker.generator import Generator
from crossdock_backends.worker.sampling import Sampler, Sampling

LOGITS = np.log(np.array([0.1, 0.4, 0.2, 0.3], np.float32))


def written(count, logits=LOGITS, logprobs=None, **options):
    class Constant(PaperDecoder):
        vocab_size = len(logits)

        def _logits(self, chunk):
            return logits[None]

    sequence = greedy([0], count, logprobs=logprobs)
    sequence.sampler = Sampler(Sampling(seed=0, **options))
    outcomes = run_all(Generator(Constant(kv_pages=200)), [sequence])
    return answer_of(sequence) if logprobs is None else outcomes[0].result.score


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
    counts = np.bincount(written(3000, **options), minlength=4)
    assert counts / 3000 == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)
    assert list(counts > 0) == [weight > 0 for weight in weights]


def test_a_wide_nucleus_is_not_cut_short():
    assert len(set(written(1500, np.zeros(1000, np.float32), top_p=0.9))) > 600


@pytest.mark.parametrize(
    ("options", "tokens"),
    [({"presence_penalty": 0.5}, [1, 3, 1, 1]), ({"frequency_penalty": 0.5}, [1, 3, 1, 2])],
)
def test_penalties_turn_away_from_tokens_already_used(options, tokens):
    assert written(4, temperature=0, **options) == tokens


def test_a_score_is_normalised_and_ranks_the_alternatives():
    scored = written(1, LOGITS + 5, logprobs=2, logit_bias={0: 100})
    assert scored.logprob == pytest.approx(np.log(0.1))
    assert [token for token, _ in scored.top] == [1, 3]
