"""Attention over a paged KV cache, tile by tile, with a running softmax."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from crossdock_backends.worker.jax_backend import tiles
from crossdock_backends.worker.jax_backend.weights import multiply
from crossdock_backends.worker.runner import PAGE_TOKENS

_NO_PEAK = -1e30  # Finite, so that a query with nothing to see gives zeros and not NaN.


class Cache(NamedTuple):
    """One layer's keys and values, each [KV heads, slots, head size]."""

    keys: Array
    values: Array


class _Round(NamedTuple):
    rows: Array  # [tiles, queries]
    pages: Array  # [tiles, KV heads, pages], counted through all heads
    mask: Array  # [tiles, queries, keys]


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
    state = _Softmax(jnp.full(heads, _NO_PEAK), jnp.zeros(heads), jnp.zeros_like(queries))
    for shape, table, rounds in work:
        unpack = partial(_unpack, cache.keys.shape, count, window, shape, table)

        # Each round is unpacked one turn early. Otherwise XLA fuses the index arithmetic into the
        # reads of the cache and repeats it for every element, which makes them three times slower.
        def turn(
            index: Array, carried: tuple[_Round, _Softmax], unpack: partial[_Round] = unpack
        ) -> tuple[_Round, _Softmax]:
            return unpack(index + 1), _absorb(queries, cache, dtype, *carried)

        _, state = lax.fori_loop(0, rounds, turn, (unpack(0), state))
    return (state.mixed / jnp.maximum(state.total, 1e-30)[..., None]).reshape(count, -1)


def _unpack(
    store_shape: tuple[int, ...],
    tokens: int,
    window: Array,
    shape: tiles.TileShape,
    table: Array,
    index: Array | int,
) -> _Round:
    heads, slots, _ = store_shape
    tile = lax.dynamic_index_in_dim(table, index, keepdims=False)
    steps = jnp.arange(shape.queries)
    key_positions = tile[:, tiles.KEY_POSITION, None] + jnp.arange(shape.pages * PAGE_TOKENS)
    behind = (tile[:, tiles.QUERY_POSITION, None] + steps)[:, :, None] - key_positions[:, None]
    real = steps < tile[:, tiles.QUERY_COUNT, None]
    return _Round(
        rows=jnp.minimum(tile[:, tiles.FIRST_TOKEN, None] + steps, tokens - 1),
        pages=tile[:, None, tiles.PAGES :] + jnp.arange(heads)[:, None] * (slots // PAGE_TOKENS),
        mask=jnp.where(real[:, :, None] & (behind >= 0) & (behind < window), 0.0, -jnp.inf),
    )


def _absorb(
    queries: Array, cache: Cache, dtype: jnp.dtype, this: _Round, state: _Softmax
) -> _Softmax:
    """Axes: t tile, h KV head, m query and head within the KV head, k key, d head size."""
    count, length = this.rows.shape
    _, heads, sharing, _ = queries.shape

    def to_tiles(by_token: Array) -> Array:
        return _take(by_token, this.rows).swapaxes(1, 2).reshape(count, heads, length * sharing, -1)

    def to_tokens(by_tile: Array) -> Array:
        return by_tile.reshape(count, heads, length, sharing, *by_tile.shape[3:]).swapaxes(1, 2)

    keys, values = (_read(store, this.pages, dtype) for store in cache)
    scores = multiply("thmd,thkd->thmk", to_tiles(queries), keys)
    scores += jnp.repeat(this.mask, sharing, axis=1)[:, None]
    peak = state.peak.at[this.rows].max(to_tokens(scores.max(axis=-1)))
    weights = jnp.exp(scores - to_tiles(peak))
    mixed = multiply("thmk,thkd->thmd", weights, values)
    fade = jnp.exp(state.peak - peak)
    return _Softmax(
        peak,
        (state.total * fade).at[this.rows].add(to_tokens(weights.sum(axis=-1))),
        (state.mixed * fade[..., None]).at[this.rows].add(to_tokens(mixed)),
    )


def _read(store: Array, pages: Array, dtype: jnp.dtype) -> Array:
    size = store.shape[-1]
    bits = _take(store.reshape(-1, PAGE_TOKENS * size), pages)
    if store.dtype != dtype:  # Only a CPU stores raw bits, and it has no batched 16-bit product.
        bits = lax.bitcast_convert_type(bits, dtype).astype(jnp.float32)
    return bits.reshape(*pages.shape[:2], -1, size)


def _take(array: Array, rows: Array) -> Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
