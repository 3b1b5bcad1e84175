import jax
import pytest

from backends.worker.driving import greedy, run_all
from backends.worker.reference import assert_scores_match
from crossdock_backends.worker.errors import WorkerError


@pytest.fixture(scope="module")
def model(load):
    return load("jax", "mistral-window", step_tokens=64)


def test_steps_of_many_tiles_match_transformers(model, tiny):
    assert_scores_match(model, tiny("mistral-window"))


def test_no_step_compiles_after_warm_up_and_the_counter_would_notice(model):
    before = model.stepper.load().compilations
    for length in range(1, 70):
        run_all(model.stepper, [greedy([length] * length, 2, score_prompt=length % 2 == 0)])
    run_all(model.stepper, [greedy([token] * 310, 10) for token in range(5)])
    assert model.stepper.load().compilations == before
    jax.jit(lambda value: value + 1)(1.0)
    assert model.stepper.load().compilations == before + 1


def test_a_step_gives_way_between_layers(model):
    model.stepper.add(greedy([1], 1))
    assert model.stepper.step(lambda priority: True) == []
    assert len(run_all(model.stepper)) == 1


def test_an_absent_device_is_an_error(load):
    if jax.default_backend() != "cpu":
        pytest.skip("needs JAX_PLATFORMS=cpu")
    with pytest.raises(WorkerError, match="--device gpu is not available"):
        load("jax", "llama", device="gpu")
