import pytest
import torch

from backends.worker.reference import assert_scores_match, greedy_answers, mixed_answers
from crossdock_backends.worker.torch_backend.compiler import Compiled


@pytest.mark.parametrize(
    ("name", "length"),
    [pytest.param("qwen2-one-window", 320, marks=pytest.mark.full), ("gpt2", 256)],
)
@pytest.mark.full
def test_static_shapes_give_the_same_tokens_and_meet_no_new_shape(load, tiny, name, length):
    static = load("torch", name, static_shapes=True, step_tokens=32, max_model_len=length)
    static.stepper._decoder.runs_ahead = True
    eager = load("torch", name)
    prompts = [[n, *range(length - 70, 0, -1)] for n in range(3)] + [[3], [9, 8] * 20, [5] * 33]
    assert greedy_answers(static, prompts, 12) == greedy_answers(eager, prompts, 12)
    assert mixed_answers(static) == mixed_answers(eager)
    assert_scores_match(static, tiny(name))
    assert static.stepper.load().compilations == 0


def test_every_new_shape_is_counted_even_past_dynamos_usual_limit():
    compiled = Compiled(lambda values: values + 1, torch.device("cpu"))
    for size in [*range(1, 11), 3]:
        compiled(torch.zeros(size))
    assert compiled.compilations == 10
