import pytest

from backends.worker.reference import assert_scores_match
from backends.worker.tiny_models import LLAMA_FAMILY
from crossdock_backends.worker.errors import WorkerError


@pytest.mark.parametrize("name", LLAMA_FAMILY)
def test_each_architecture_matches_transformers(load, tiny, name):
    assert_scores_match(load("jax", name, step_tokens=4), tiny(name))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.full
def test_sixteen_bits_stay_close(load, tiny, dtype):
    model = load("jax", "llama", dtype=dtype, step_tokens=4)
    assert_scores_match(model, tiny("llama"), tolerance=0.25)


def test_another_family_is_sent_to_torch(load):
    with pytest.raises(WorkerError, match=r"not 'gpt2'\. Try --framework torch"):
        load("jax", "gpt2")
