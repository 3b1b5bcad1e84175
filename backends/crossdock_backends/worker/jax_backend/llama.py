"""The Llama family: Llama, SmolLM2, Mistral, Qwen2 and Qwen3."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from crossdock_backends.worker.checkpoint import Checkpoint
from crossdock_backends.worker.errors import WorkerError
from crossdock_backends.worker.jax_backend import attention
from crossdock_backends.worker.jax_backend.rope import Rope
from crossdock_backends.worker.jax_backend.tiles import TileShape
from crossdock_backends.worker.jax_backend.weights import Linear, Weights

_FAMILY = ("llama", "mistral", "qwen2", "qwen3")


class Layer(NamedTuple):
    attention_norm: Array
    query_key_value: Linear
    query_norm: Array | None
    key_norm: Array | None
    window: Array
    output: Linear
    mlp_norm: Array
    gate_up: Linear
    down: Linear


class Head(NamedTuple):
    norm: Array
    output: Linear


class Llama:
    """Weights are arguments of the two pure functions, so one compiled layer serves all layers."""

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        config = checkpoint.config
        if config.model_type not in _FAMILY:
            raise WorkerError(
                f"The JAX worker runs {', '.join(_FAMILY)} and BERT sentence-transformers models, "
                f"not '{config.model_type}'. Try --framework torch."
            )
        if config.hidden_act != "silu" or getattr(config, "quantization_config", None):
            raise WorkerError("The JAX worker needs unquantized weights and the silu activation.")
        self.dtype = weights.dtype
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = config.num_key_value_heads
        self.head_size: int = getattr(config, "head_dim", None) or config.hidden_size // self.heads
        self._epsilon: float = config.rms_norm_eps
        self.rope = Rope(config.rope_parameters, self.head_size, checkpoint.max_positions)
        # It stays on the host: looking up a few rows there needs no compiled program.
        self.embedding = weights.host("embed_tokens.weight")
        self.layers = [
            _read_layer(weights, f"layers.{index}", window or checkpoint.max_positions)
            for index, window in enumerate(checkpoint.windows())
        ]
        tied = config.tie_word_embeddings and "lm_head.weight" not in weights
        self.head = Head(
            weights.vector("norm.weight"), weights.linear("embed_tokens" if tied else "lm_head")
        )

    @property
    def token_bytes(self) -> int:
        return len(self.layers) * 2 * self.kv_heads * self.head_size * self.dtype.itemsize

    def run_layer(
        self,
        layer: Layer,
        cache: attention.Cache,
        hidden: Array,
        rotation: Array,
        slots: Array,
        work: list[tuple[TileShape, Array, Array]],
    ) -> tuple[attention.Cache, Array]:
        projected = layer.query_key_value(self._norm(hidden, layer.attention_norm))
        queries, keys, values = jnp.split(
            projected.reshape(len(hidden), -1, self.head_size),
            [self.heads, self.heads + self.kv_heads],
            axis=1,
        )
        queries = _rotate(self._norm(queries, layer.query_norm), rotation)
        keys = _rotate(self._norm(keys, layer.key_norm), rotation)
        cache = attention.write(cache, slots, keys, values, self.dtype)
        hidden += layer.output(attention.attend(queries, cache, work, layer.window, self.dtype))
        gate, up = jnp.split(layer.gate_up(self._norm(hidden, layer.mlp_norm)), 2, axis=-1)
        return cache, hidden + layer.down(jax.nn.silu(gate) * up)

    def run_head(self, head: Head, hidden: Array) -> Array:
        return head.output(self._norm(hidden, head.norm))

    def _norm(self, hidden: Array, gain: Array | None) -> Array:
        if gain is None:
            return hidden
        mean_square = jnp.square(hidden).mean(axis=-1, keepdims=True)
        return hidden * jax.lax.rsqrt(mean_square + self._epsilon) * gain


def _rotate(heads: Array, rotation: Array) -> Array:
    cos, sin = rotation
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _read_layer(weights: Weights, name: str, window: int) -> Layer:
    def head_norm(kind: str) -> Array | None:
        key = f"{name}.self_attn.{kind}_norm.weight"
        return weights.vector(key) if key in weights else None

    return Layer(
        attention_norm=weights.vector(f"{name}.input_layernorm.weight"),
        query_key_value=weights.linear(*(f"{name}.self_attn.{kind}_proj" for kind in "qkv")),
        query_norm=head_norm("q"),
        key_norm=head_norm("k"),
        window=weights.put(np.array(window, np.int32)),
        output=weights.linear(f"{name}.self_attn.o_proj"),
        mlp_norm=weights.vector(f"{name}.post_attention_layernorm.weight"),
        gate_up=weights.linear(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"),
        down=weights.linear(f"{name}.mlp.down_proj"),
    )
