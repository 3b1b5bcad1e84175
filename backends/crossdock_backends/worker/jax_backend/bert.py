"""BERT, for sentence-transformers models such as all-MiniLM-L6-v2, and for cross-encoders."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from crossdock_backends.worker.errors import WorkerError
from crossdock_backends.worker.jax_backend.compilations import CompilationCounter
from crossdock_backends.worker.jax_backend.weights import Linear, Weights, multiply
from crossdock_backends.worker.runner import Floats, Ints


class _Norm(NamedTuple):
    gain: Array
    bias: Array


class _Layer(NamedTuple):
    query_key_value: Linear
    output: Linear
    attention_norm: _Norm
    up: Linear
    down: Linear
    mlp_norm: _Norm


def check_bert(config: Any) -> None:
    if config.model_type != "bert" or config.hidden_act != "gelu":
        raise WorkerError(
            f"The JAX worker embeds and reranks with BERT models, not '{config.model_type}'. "
            "Try --framework torch."
        )


class BertEncoder:
    """A BERT model's weights and compiled forward pass."""

    static_shapes = True

    def __init__(self, config: Any, weights: Weights, *, scores: bool) -> None:
        self._config = config
        self._counter = CompilationCounter()
        self._words, self._positions, self._segments = (
            weights.host(f"embeddings.{kind}_embeddings.weight").astype(np.float32)
            for kind in ("word", "position", "token_type")
        )
        self._first_norm = _read_norm(weights, "embeddings")
        self._layers = [
            _read_layer(weights, f"encoder.layer.{index}")
            for index in range(config.num_hidden_layers)
        ]
        self._head = (
            [weights.linear("pooler.dense"), weights.linear("classifier")] if scores else []
        )
        self._compiled_score = jax.jit(_score)
        self._compiled_norm = jax.jit(self._norm)
        self._compiled_layer = jax.jit(self._run_layer)

    @property
    def compilations(self) -> int:
        return self._counter.count

    def run(self, tokens: Ints, mask: Ints, segments: Ints) -> Floats:
        embedded = (
            self._words[tokens] + self._segments[segments] + self._positions[: tokens.shape[1]]
        )
        hidden = self._compiled_norm(embedded, self._first_norm)
        for layer in self._layers:
            hidden = self._compiled_layer(layer, hidden, mask)
        return np.asarray(self._compiled_score(*self._head, hidden) if self._head else hidden)

    def _run_layer(self, layer: _Layer, hidden: Array, mask: Array) -> Array:
        rows, length, width = hidden.shape
        heads = self._config.num_attention_heads
        projected = layer.query_key_value(hidden)
        queries, keys, values = jnp.unstack(projected.reshape(rows, length, 3, heads, -1), axis=2)
        scores = multiply("bqhd,bkhd->bhqk", queries, keys) * (width // heads) ** -0.5
        weights = jax.nn.softmax(jnp.where(mask[:, None, None, :], scores, -jnp.inf))
        mixed = multiply("bhqk,bkhd->bqhd", weights, values).reshape(hidden.shape)
        hidden = self._norm(hidden + layer.output(mixed), layer.attention_norm)
        expanded = jax.nn.gelu(layer.up(hidden), approximate=False)
        return self._norm(hidden + layer.down(expanded), layer.mlp_norm)

    def _norm(self, hidden: Array, norm: _Norm) -> Array:
        centred = hidden - hidden.mean(axis=-1, keepdims=True)
        variance = jnp.square(centred).mean(axis=-1, keepdims=True)
        scaled = centred * jax.lax.rsqrt(variance + self._config.layer_norm_eps)
        return scaled * norm.gain + norm.bias


def _score(pooler: Linear, classifier: Linear, hidden: Array) -> Array:
    return classifier(jnp.tanh(pooler(hidden[:, :1])))


def _read_norm(weights: Weights, name: str) -> _Norm:
    return _Norm(*(weights.vector(f"{name}.LayerNorm.{part}") for part in ("weight", "bias")))


def _read_layer(weights: Weights, name: str) -> _Layer:
    projections = (f"{name}.attention.self.{kind}" for kind in ("query", "key", "value"))
    return _Layer(
        query_key_value=weights.linear(*projections),
        output=weights.linear(f"{name}.attention.output.dense"),
        attention_norm=_read_norm(weights, f"{name}.attention.output"),
        up=weights.linear(f"{name}.intermediate.dense"),
        down=weights.linear(f"{name}.output.dense"),
        mlp_norm=_read_norm(weights, f"{name}.output"),
    )
