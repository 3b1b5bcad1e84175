"""A Llama model's weights, laid out for a loop over its layers and split among a chip's devices."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as Split
from numpy.typing import NDArray

from crossdock_backends.worker.jax_backend.weights import Weights, multiply

CHIP = "chip"  # The mesh's one axis.


class Projection(NamedTuple):
    """The same linear map of every layer."""

    # [layers, inputs, outputs] for a TPU, which multiplies by a slice where it lies. A CPU would
    # copy the slice first, which doubles a decode step, so others get [outputs, inputs] a layer.
    weights: Array | tuple[Array, ...]
    biases: Array | None

    def __call__(
        self, layer: Array | np.int32, inputs: Array, *, partial_sum: bool = False
    ) -> Array:
        outputs: Array
        if isinstance(self.weights, tuple) and isinstance(layer, np.integer):
            outputs = multiply("ti,oi->to", inputs, self.weights[layer])
        elif isinstance(self.weights, tuple):
            # With the weights on the left, a CPU repacks only the few inputs at each product.
            products = [partial(multiply, "it,oi->ot", right=weight) for weight in self.weights]
            outputs = lax.switch(layer, products, inputs.T).T
        else:
            outputs = multiply("ti,io->to", inputs, self.weights[layer])
        if partial_sum:
            outputs = lax.psum(outputs, CHIP)
        return outputs if self.biases is None else outputs + self.biases[layer]


class Parameters(NamedTuple):
    """A model's weights. Each device has its share of the heads, the MLP and the logits."""

    embedding: Array
    attention_norm: Array
    query_key_value: Projection
    query_norm: Array | None
    key_norm: Array | None
    output: Projection
    mlp_norm: Array
    gate_up: Projection
    down: Projection
    final_norm: Array
    head: Array


def read_parameters(weights: Weights, config: Any, mesh: Mesh, *, stacked: bool) -> Parameters:
    layers = range(config.num_hidden_layers)

    def put(array: NDArray[Any], dtype: Any, *split: str | None) -> Array:
        typed = np.ascontiguousarray(array.astype(dtype, copy=False))
        placed: Array = jax.device_put(typed, NamedSharding(mesh, Split(*split)))
        return placed

    def joined(*names: str) -> Iterator[NDArray[Any]]:
        """For each layer, the tensors as one, with each device's outputs together."""
        for layer in layers:
            parts = [
                np.array_split(weights.host(f"layers.{layer}.{name}"), mesh.size) for name in names
            ]
            yield np.concatenate([piece for own in zip(*parts, strict=True) for piece in own])

    def vectors(*names: str, split: str | None = None) -> Array:
        return put(np.stack(list(joined(*names))), np.float32, None, split)

    def optional(*names: str, split: str | None = None) -> Array | None:
        return vectors(*names, split=split) if f"layers.0.{names[0]}" in weights else None

    def projection(split: tuple[str | None, str | None], *names: str) -> Projection:
        matrices = joined(*(f"{name}.weight" for name in names))
        biases = optional(*(f"{name}.bias" for name in names), split=split[1])
        if stacked:
            stack = np.stack([each.T for each in matrices])
            return Projection(put(stack, weights.dtype, None, *split), biases)
        return Projection(
            tuple(put(each, weights.dtype, *split[::-1]) for each in matrices), biases
        )

    embedding = weights.host("embed_tokens.weight")
    tied = config.tie_word_embeddings and "lm_head.weight" not in weights
    head = embedding if tied else weights.host("lm_head.weight")
    by_output, by_input = (None, CHIP), (CHIP, None)
    return Parameters(
        embedding=put(embedding, weights.dtype),
        attention_norm=vectors("input_layernorm.weight"),
        query_key_value=projection(by_output, *(f"self_attn.{kind}_proj" for kind in "qkv")),
        query_norm=optional("self_attn.q_norm.weight"),
        key_norm=optional("self_attn.k_norm.weight"),
        output=projection(by_input, "self_attn.o_proj"),
        mlp_norm=vectors("post_attention_layernorm.weight"),
        gate_up=projection(by_output, "mlp.gate_proj", "mlp.up_proj"),
        down=projection(by_input, "mlp.down_proj"),
        final_norm=put(weights.host("norm.weight"), np.float32),
        head=put(np.pad(head, ((0, -len(head) % mesh.size), (0, 0))).T, weights.dtype, *by_output),
    )
