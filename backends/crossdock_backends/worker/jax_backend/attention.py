"""Attention over a paged KV cache, tile by tile, with a running softmax."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from crossdock_backends.worker.jax_backend import tiles
from crossdock_backends.worker.jax_backend.weights import multiply
from crossdock_backends.worker.runner import PAGE_TOKENS

_HIDDEN = -1e30  # Finite, so that a tile with nothing to see gives zeros and not NaN.


class Cache(NamedTuple):
    """One layer's keys and values, each [KV heads, slots, head size]."""

    keys: Array
    values: Array


class _Softmax(NamedTuple):
    peak: Array  # [tokens, KV heads, sharing]
    total: Array
    mixed: Array  # [tokens, KV heads, sharing, head size]


def write(cache: Cache, slots: Array, keys: Array, values: Array, dtype: jnp.dtype) -> Cache:
    def written(store: Array, new: Array) -> Array:
        heads, length, size = store.shape
        rows = slots[:, None] + jnp.arange(heads) * length
        bits = lax.bitcast_convert_type(new.astype(dtype), store.dtype)
        return store.reshape(-1, size).at[rows].set(bits).reshape(store.shape)

    return Cache(written(cache.keys, keys), written(cache.values, values))


def attend(
    queries: Array,
    cache: Cache,
    work: list[tuple[tiles.TileShape, Array, Array]],
    window: Array,
    dtype: jnp.dtype,
) -> Array:
    """`queries` is [tokens, heads, head size]; `work` has each shape's tiles and rounds."""
    count, _, size = queries.shape
    queries = queries.reshape(count, cache.keys.shape[0], -1, size) * size**-0.5
    heads = queries.shape[:-1]
    state = _Softmax(jnp.full(heads, _HIDDEN), jnp.zeros(heads), jnp.zeros_like(queries))
    for shape, table, rounds in work:
        turn = partial(_round, queries, cache, window, dtype, shape, table)
        state = lax.fori_loop(0, rounds, turn, state)
    return (state.mixed / jnp.maximum(state.total, 1e-30)[..., None]).reshape(count, -1)


def _round(
    queries: Array,
    cache: Cache,
    window: Array,
    dtype: jnp.dtype,
    shape: tiles.TileShape,
    table: Array,
    index: Array,
    state: _Softmax,
) -> _Softmax:
    """Axes: t tile, h KV head, q query, g head within the KV head, k key, d head size."""
    tile = table[index]
    steps = jnp.arange(shape.queries)
    rows = jnp.minimum(tile[:, tiles.FIRST_TOKEN, None] + steps, len(queries) - 1)
    key_positions = tile[:, tiles.KEY_POSITION, None] + jnp.arange(shape.pages * PAGE_TOKENS)
    behind = (tile[:, tiles.QUERY_POSITION, None] + steps)[:, :, None] - key_positions[:, None]
    real = steps < tile[:, tiles.QUERY_COUNT, None]
    visible = (real[:, :, None] & (behind >= 0) & (behind < window))[:, None, :, None, :]

    keys, values = (_read(store, tile[:, tiles.PAGES :], dtype) for store in cache)
    scores = multiply("tqhgd,thkd->thqgk", _take(queries, rows), keys)
    scores = jnp.where(visible, scores, _HIDDEN)
    peak = state.peak.at[rows].max(scores.max(axis=-1).swapaxes(1, 2))
    weights = jnp.where(visible, jnp.exp(scores - _take(peak, rows).swapaxes(1, 2)[..., None]), 0)
    mixed = multiply("thqgk,thkd->tqhgd", weights, values)
    fade = jnp.exp(state.peak - peak)
    return _Softmax(
        peak,
        (state.total * fade).at[rows].add(weights.sum(axis=-1).swapaxes(1, 2)),
        (state.mixed * fade[..., None]).at[rows].add(mixed),
    )


def _read(store: Array, pages: Array, dtype: jnp.dtype) -> Array:
    heads, slots, size = store.shape
    rows = pages[:, None, :] + jnp.arange(heads)[:, None] * (slots // PAGE_TOKENS)
    bits = _take(store.reshape(-1, PAGE_TOKENS * size), rows)
    return jax.lax.bitcast_convert_type(bits, dtype).reshape(len(pages), heads, -1, size)


def _take(array: Array, rows: Array) -> Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
