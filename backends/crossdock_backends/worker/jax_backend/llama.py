"""The Llama family: Llama, SmolLM2, Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from crossdock_backends.worker.checkpoint import Checkpoint
from crossdock_backends.worker.errors import WorkerError
from crossdock_backends.worker.jax_backend.parameters import CHIP, Parameters
from crossdock_backends.worker.jax_backend.rope import Rope
from crossdock_backends.worker.jax_backend.weights import multiply

_FAMILY = ("llama", "mistral", "qwen2", "qwen3")

Attend = Callable[[Array, Array, Array], tuple[Any, Array]]
"""Maps queries, keys and values, each [tokens, heads, head size], to the cache and the output."""


class Llama:
    """The sizes and the arithmetic of one device's share of a model. It holds no weights."""

    def __init__(self, checkpoint: Checkpoint, dtype: np.dtype[Any], devices: int) -> None:
        """`shares` says how many of the `devices` it can use."""
        config = checkpoint.config
        if config.model_type not in _FAMILY:
            raise WorkerError(
                f"The JAX worker runs {', '.join(_FAMILY)} and BERT sentence-transformers models, "
                f"not '{config.model_type}'. Try --framework torch."
            )
        if config.hidden_act != "silu":
            raise WorkerError(f"The JAX worker lacks the '{config.hidden_act}' activation.")
        uneven = config.num_key_value_heads % devices or config.intermediate_size % devices
        self.shares = 1 if uneven else devices
        self.dtype = dtype
        self.vocab_size: int = config.vocab_size
        self.width: int = config.hidden_size
        self.heads: int = config.num_attention_heads // self.shares
        self.kv_heads: int = config.num_key_value_heads // self.shares
        self.head_size: int = (
            getattr(config, "head_dim", None) or self.width // config.num_attention_heads
        )
        self.windows = checkpoint.windows()
        self.layers = len(self.windows)
        self.rope = Rope(config.rope_parameters, self.head_size, checkpoint.max_positions)
        self._epsilon: float = config.rms_norm_eps

    def run_layer(
        self, own: Parameters, layer: Array, hidden: Array, rotation: Array, attend: Attend
    ) -> tuple[Any, Array]:
        projected = own.query_key_value(layer, self._norm(hidden, own.attention_norm[layer]))
        queries, keys, values = jnp.split(
            projected.reshape(len(hidden), -1, self.head_size),
            [self.heads, self.heads + self.kv_heads],
            axis=1,
        )
        if own.query_norm is not None and own.key_norm is not None:
            queries = self._norm(queries, own.query_norm[layer])
            keys = self._norm(keys, own.key_norm[layer])
        cache, mixed = attend(_rotate(queries, rotation), _rotate(keys, rotation), values)
        split = self.shares > 1
        hidden += own.output(layer, mixed.reshape(len(hidden), -1), partial_sum=split)
        gate, up = jnp.split(own.gate_up(layer, self._norm(hidden, own.mlp_norm[layer])), 2, axis=1)
        return cache, hidden + own.down(layer, jax.nn.silu(gate) * up, partial_sum=split)

    def logits(self, own: Parameters, hidden: Array) -> Array:
        logits = multiply("ti,io->to", self._norm(hidden, own.final_norm), own.head)
        if self.shares > 1:
            logits = lax.all_gather(logits, CHIP, axis=1, tiled=True)
        return logits[:, : self.vocab_size]

    def _norm(self, hidden: Array, gain: Array) -> Array:
        mean_square = jnp.square(hidden).mean(axis=-1, keepdims=True)
        return hidden * lax.rsqrt(mean_square + self._epsilon) * gain


def _rotate(heads: Array, rotation: Array) -> Array:
    cos, sin = rotation
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
