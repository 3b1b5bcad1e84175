import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel

from crossdock_backends.worker.checkpoint import Checkpoint
from crossdock_backends.worker.jax_backend import kernel_attention
from crossdock_backends.worker.jax_backend.attention import PlainAttention
from crossdock_backends.worker.jax_backend.llama import Llama
from crossdock_backends.worker.runner import Chunk, Limits

COUNT = 40
LIMITS = Limits(max_model_len=64, max_batch=3, step_tokens=COUNT, kv_pages=7)


class Loaded:
    """A buffer's value, with the views that the kernel takes of the buffer itself."""

    def __init__(self, value):
        self.value, self.dtype = value, value.dtype

    def reshape(self, *shape):
        return Loaded(self.value.reshape(shape))

    def bitcast(self, dtype):
        return pltpu.bitcast(self.value, dtype)

    def __getitem__(self, index):
        return self.value[index]


@pytest.fixture
def interpreted(monkeypatch):
    """JAX's interpreter can neither reshape a buffer nor mask a store to a part of one."""

    def store(buffer, value, mask):
        buffer[...] = jnp.where(mask, value, buffer[...])

    monkeypatch.setattr(pltpu, "store", store)
    wait = kernel.MultiPageAsyncCopyDescriptor.wait
    monkeypatch.setattr(
        kernel.MultiPageAsyncCopyDescriptor, "wait", lambda copy: Loaded(wait(copy)[...])
    )
    with pltpu.force_tpu_interpret_mode():
        yield


def mixtures(attention, model):
    """Of a step of prompts and then a mixed step, in each layer."""
    one, two, three = [5, 2, 7], [1, 6], [3]
    steps = [
        [Chunk([0] * 23, 0, one, 0), Chunk([0] * 16, 0, two, 0)],
        [Chunk([0], 16, two, 0), Chunk([0] * 3, 0, three, 0), Chunk([0] * 14, 23, one, 0)],
    ]
    chance, attend, found = np.random.default_rng(0), jax.jit(attention.attend), []
    cache = jnp.zeros(attention.cache_shape(LIMITS.kv_pages + 1), attention.cache_dtype)
    for chunks in steps:
        slots = [slot for chunk in chunks for slot in chunk.slots()]
        padded = np.pad(slots, (0, COUNT - len(slots)))
        for layer in range(model.layers):
            heads = [
                chance.standard_normal((COUNT, count, model.head_size), np.float32)
                for count in (model.heads, model.kv_heads, model.kv_heads)
            ]
            plan = attention.plan(chunks, COUNT, LIMITS)
            cache, mixed = attend(cache, plan, padded, layer, *heads)
            found.append(np.asarray(mixed, np.float32).reshape(COUNT, -1))
    return np.stack(found)


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [("qwen2-one-window", "float32", 1e-5), ("llama", "bfloat16", 0.03)],
)
@pytest.mark.full
def test_the_kernel_agrees_with_plain_attention(interpreted, tiny, name, dtype, tolerance):
    checkpoint = Checkpoint(tiny(name))
    if dtype == "bfloat16":  # Three KV heads need padding.
        checkpoint.config.num_attention_heads, checkpoint.config.num_key_value_heads = 6, 3
    model = Llama(checkpoint, jnp.dtype(dtype), 1)
    # Small enough that there are several groups, and several blocks of pages and of queries.
    small = kernel_attention.KernelAttention(model, table_entries=8, pages_per_block=2)
    np.testing.assert_allclose(
        mixtures(small, model),
        mixtures(PlainAttention(model, on_cpu=True), model),
        atol=tolerance,
    )
