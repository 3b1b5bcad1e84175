import math

import jax
import pytest

from backends.worker.jax_backend import lowering
from crossdock_backends.worker.checkpoint import Checkpoint
from crossdock_backends.worker.jax_backend.parameters import CHIP, read_parameters
from crossdock_backends.worker.jax_backend.weights import Weights


@pytest.mark.parametrize(("chip", "count"), [(lowering.V6E, 64), (lowering.TPU7X, 2048)])
def test_llama_8b_lowers_with_the_kernel_fits_and_updates_its_cache_in_place(chip, count):
    step, parameters = lowering.shaped_step(chip)
    shapes, text = step.shapes(parameters, count), lowering.lowered(step, parameters, count)
    assert text.count("@tpu_custom_call") == 1  # One layer's, whatever the depth.
    assert 0.6 < lowering.device_bytes(shapes) / chip.device_bytes < 0.9
    assert math.prod(shapes.batch.plan.pages.shape[1:]) * 4 <= 2**19  # Half of scalar memory.

    cache = shapes.state.cache
    own = "x".join(map(str, cache.sharding.shard_shape(cache.shape)))
    uses = [line for line in text.splitlines() if own in line]
    assert uses
    assert not [line for line in uses if "reshape" in line or "transpose" in line]
    assert text.count("tf.aliasing_output") + text.count("jax.buffer_donor") == 3


def test_the_shapes_that_are_lowered_are_those_that_loading_gives(tiny):
    config, device = Checkpoint(tiny("llama")).config, jax.devices()[0]
    mesh = jax.sharding.Mesh([device], (CHIP,))
    weights = Weights(tiny("llama"), jax.numpy.dtype("bfloat16"), device)
    loaded, assumed = (
        jax.tree.map(lambda each: (each.shape, each.dtype, each.sharding.spec), parameters)
        for parameters in (
            read_parameters(weights, config, mesh, stacked=True),
            lowering.parameter_shapes(config, mesh),
        )
    )
    assert loaded == assumed
