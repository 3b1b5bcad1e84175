import pytest

from backends.worker.driving import greedy
from backends.worker.reference import assert_scores_match, mixed_answers
from backends.worker.tiny_models import LLAMA_FAMILY, TORCH_ONLY


@pytest.mark.parametrize("name", [*LLAMA_FAMILY, *TORCH_ONLY])
def test_each_architecture_matches_transformers(load, tiny, name):
    assert_scores_match(load("torch", name, step_tokens=24), tiny(name))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_stay_close(load, tiny, dtype):
    assert_scores_match(load("torch", "llama", dtype=dtype), tiny("llama"), tolerance=0.25)


def test_running_ahead_changes_no_answer_or_score(load, tiny):
    ahead = load("torch", "llama")
    ahead.stepper._decoder.runs_ahead = True
    assert mixed_answers(ahead) == mixed_answers(load("torch", "llama"))
    assert_scores_match(ahead, tiny("llama"))


def test_a_step_gives_way_between_layers(load):
    generator = load("torch", "llama").stepper
    generator.add(greedy([1], 1))
    answers = iter([False, True])
    assert generator.step(lambda priority: next(answers)) == []
    assert len(generator.step(lambda priority: False)) == 1
