import jax
import pytest

from backends.worker.driving import OtherParity, answer_of, greedy, run_all
from backends.worker.jax_backend.counting import compiled_calls
from backends.worker.reference import assert_scores_match
from crossdock_backends.worker.sampling import Sampler, Sampling


@pytest.fixture(scope="module")
def model(load):
    return load("jax", "mistral-window", step_tokens=32)


@pytest.mark.full
def test_steps_of_many_tiles_match_transformers(model, tiny):
    assert_scores_match(model, tiny("mistral-window"))


def varied():
    """Every feature, in prompts of many lengths."""
    samplings = [
        Sampling(0),
        Sampling(0.8, seed=1, min_p=0.2),
        Sampling(1, top_k=9, seed=2, frequency_penalty=1),
        Sampling(1.5, top_p=0.7, seed=3, presence_penalty=2, logit_bias={7: 4}),
        Sampling(0, frequency_penalty=0.5, repetition_penalty=1.3),
    ]
    sequences = []
    for length in range(1, 70, 3):
        logprobs = [None, 0, 3][length % 4 % 3]
        scored = logprobs is not None and length % 7 < 3
        sequences.append(greedy([length] * length, 9, logprobs=logprobs, score_prompt=scored))
        sequences[-1].sampler = Sampler(samplings[length % 5])
        sequences[-1].grammar = OtherParity() if length % 11 < 4 else None
    return sequences


def test_seeded_answers_equal_the_torch_workers(model, load):
    ours, theirs = varied(), varied()
    run_all(model.stepper, ours)
    run_all(load("torch", "mistral-window").stepper, theirs)
    assert list(map(answer_of, ours)) == list(map(answer_of, theirs))


def test_no_step_compiles_after_warm_up_and_the_counter_would_notice(model):
    before = model.stepper.load().compilations
    bound = greedy([1], 5, grammar=OtherParity())
    run_all(model.stepper, [*varied()[:3], bound, *varied()])
    run_all(model.stepper, [greedy([token] * 310, 10) for token in range(5)])
    assert [token % 2 for token in answer_of(bound)] == [1, 0, 1, 0, 1]
    assert model.stepper.load().compilations == before
    jax.jit(lambda value: value + 1)(1.0)
    assert model.stepper.load().compilations == before + 1


def test_a_decode_step_is_one_call_that_keeps_the_cache_in_place(model):
    def address():
        return model.stepper._decoder._state.cache.unsafe_buffer_pointer()

    before, sequences = address(), [greedy([token], 10) for token in range(4)]
    assert compiled_calls(lambda: run_all(model.stepper, sequences)) == 10
    assert address() == before


def test_a_long_prompt_gives_way_between_layers(model):
    model.stepper.add(sequence := greedy(range(100, 130), 1))
    outcomes = []
    assert compiled_calls(lambda: outcomes.extend(model.stepper.step(lambda priority: True))) == 1
    assert not outcomes and not sequence.computed
    assert len(run_all(model.stepper)) == 1
