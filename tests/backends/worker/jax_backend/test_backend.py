import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from backends.worker.reference import greedy_answers
from crossdock_backends.worker.errors import WorkerError
from crossdock_backends.worker.jax_backend.backend import choose_attention, find_chip

PROMPTS = [[1], list(range(40)), [7, 8, 9]]

# JAX makes its host devices once, so this needs a process of its own.
ON_TWO_DEVICES = f"""
import sys, jax
from backends.worker.driving import answer_of, greedy, run_all
from crossdock_backends.worker.jax_backend import backend
from crossdock_backends.worker.loading import load_model
from crossdock_backends.worker.settings import Settings

backend.find_chip = lambda asked: jax.devices()[2:]
read = backend.read_parameters
backend.read_parameters = lambda *given, stacked: read(*given, stacked=True)
stepper = load_model(Settings("jax", sys.argv[1], "cpu", max_batch=4, step_tokens=4)).stepper
run_all(stepper, sequences := [greedy(prompt, 12) for prompt in {PROMPTS}])
cache = stepper._decoder._state.cache
assert [(it.device.id, 2 * it.data.size) for it in cache.addressable_shards] == [
    (2, cache.size), (3, cache.size)
]
assert not stepper.load().compilations
print(list(map(answer_of, sequences)))
"""


@pytest.mark.full
def test_a_model_split_between_two_devices_gives_the_same_answers(load, tiny):
    name = "llama-biases-linear-rope"
    run = subprocess.run(
        [sys.executable, "-c", ON_TWO_DEVICES, str(tiny(name))],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    expected = greedy_answers(load("jax", name, step_tokens=4), PROMPTS, 12)
    assert run.stdout.strip() == str(expected), run.stderr


def test_devices_with_the_same_coordinates_are_one_chip(monkeypatch):
    devices = [SimpleNamespace(id=at, coords=[at // 2, 0, 0]) for at in range(4)]
    monkeypatch.setattr(jax, "local_devices", lambda backend: devices)
    assert find_chip("tpu") == devices[:2]
    assert find_chip("tpu:1") == devices[2:]
    with pytest.raises(WorkerError, match="JAX finds 2 of that kind"):
        find_chip("tpu:2")


@pytest.mark.parametrize(
    ("dtype", "chosen"), [("bfloat16", "KernelAttention"), ("float16", "PlainAttention")]
)
def test_a_tpu_gets_its_kernel_unless_the_kernel_lacks_the_dtype(dtype, chosen):
    model = SimpleNamespace(dtype=jax.numpy.dtype(dtype), kv_heads=2, head_size=64)
    assert type(choose_attention(model, "tpu")).__name__ == chosen


def test_an_absent_device_is_an_error(load):
    if jax.default_backend() != "cpu":
        pytest.skip("needs JAX_PLATFORMS=cpu")
    with pytest.raises(WorkerError, match="--device gpu is not available"):
        load("jax", "llama", device="gpu")
