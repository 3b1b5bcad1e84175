"""Attention in plain JAX over a paged KV cache, tile by tile, with a running softmax."""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from crossdock_backends.worker.jax_backend import tiles
from crossdock_backends.worker.jax_backend.llama import Llama
from crossdock_backends.worker.jax_backend.weights import multiply
from crossdock_backends.worker.runner import PAGE_TOKENS, Chunk, Limits

NO_PEAK = -1e30  # Finite, so that a query with nothing to see gives zeros and not NaN.


class _Round(NamedTuple):
    rows: Array  # [tiles, queries]
    pages: Array  # [keys and values, tiles, KV heads, pages], as places in the cache
    mask: Array  # [tiles, queries, keys]


class _Softmax(NamedTuple):
    peak: Array  # [tokens, KV heads, sharing]
    total: Array
    mixed: Array  # [tokens, KV heads, sharing, head size]


class PlainAttention:
    """Paged attention in plain JAX, for any device.

    The cache is [layers * keys and values * KV heads * pages, tokens in a page, head size].
    """

    def __init__(self, model: Llama, *, on_cpu: bool) -> None:
        self._model = model
        # XLA's CPU back end would widen a whole 16-bit float cache to write one row of it.
        raw = on_cpu and model.dtype.itemsize == 2
        self.cache_dtype = np.dtype(np.uint16) if raw else model.dtype
        # A CPU wants a round to fit in its cache; an accelerator wants few, large rounds.
        self._singles = tiles.TileShape(1, 4, 16) if on_cpu else tiles.TileShape(1, 16, 64)
        self._prompts = tiles.TileShape(32, 8, 2) if on_cpu else tiles.TileShape(128, 32, 4)

    def cache_shape(self, pages: int) -> tuple[int, ...]:
        model = self._model
        return model.layers * 2 * model.kv_heads * pages, PAGE_TOKENS, model.head_size

    def plan(self, chunks: list[Chunk], count: int, limits: Limits) -> Any:
        """The tiles and rounds for decode tokens, and those for prefill chunks."""
        places = accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        placed = list(zip(places, chunks, strict=False))
        return (
            self._singles.cut([it for it in placed if len(it[1].tokens) == 1], count, limits),
            self._prompts.cut([it for it in placed if len(it[1].tokens) > 1], count, limits),
        )

    def attend(
        self,
        cache: Array,
        plan: Any,
        slots: Array,
        layer: Array,
        queries: Array,
        keys: Array,
        values: Array,
    ) -> tuple[Array, Array]:
        model, count = self._model, len(queries)
        stores = 2 * model.kv_heads
        first_pages = (layer * stores + jnp.arange(stores)) * (len(cache) // model.layers // stores)
        pairs = jnp.concatenate([keys, values], axis=1).astype(model.dtype)
        slots = slots[:, None]
        cache = cache.at[first_pages + slots // PAGE_TOKENS, slots % PAGE_TOKENS].set(
            lax.bitcast_convert_type(pairs, cache.dtype)
        )

        window = jnp.array([each or np.iinfo(np.int32).max for each in model.windows])[layer]
        queries = queries.reshape(count, model.kv_heads, -1, model.head_size)
        return cache, self._mix(cache, plan, first_pages, window, queries * model.head_size**-0.5)

    def _mix(
        self, cache: Array, plan: Any, first_pages: Array, window: Array, queries: Array
    ) -> Array:
        """`first_pages` is where the layer's keys begin for each KV head, and then its values."""
        model, count = self._model, len(queries)
        heads = queries.shape[:-1]
        state = _Softmax(jnp.full(heads, NO_PEAK), jnp.zeros(heads), jnp.zeros_like(queries))
        for shape, (table, rounds) in zip((self._singles, self._prompts), plan, strict=True):
            unpack = partial(_unpack, first_pages, count, window, shape, table)

            # Each round is unpacked one turn early. Otherwise XLA fuses the index arithmetic into
            # the reads of the cache and repeats it for every element, three times slower.
            def turn(
                index: Array, carried: tuple[_Round, _Softmax], unpack: partial[_Round] = unpack
            ) -> tuple[_Round, _Softmax]:
                return unpack(index + 1), _absorb(queries, cache, model.dtype, *carried)

            _, state = lax.fori_loop(0, rounds, turn, (unpack(0), state))
        return state.mixed / jnp.maximum(state.total, 1e-30)[..., None]


def _unpack(
    first_pages: Array,
    tokens: int,
    window: Array,
    shape: tiles.TileShape,
    table: Array,
    index: Array | int,
) -> _Round:
    tile = lax.dynamic_index_in_dim(table, index, keepdims=False)
    steps = jnp.arange(shape.queries)
    key_positions = tile[:, tiles.KEY_POSITION, None] + jnp.arange(shape.pages * PAGE_TOKENS)
    behind = (tile[:, tiles.QUERY_POSITION, None] + steps)[:, :, None] - key_positions[:, None]
    real = steps < tile[:, tiles.QUERY_COUNT, None]
    return _Round(
        rows=jnp.minimum(tile[:, tiles.FIRST_TOKEN, None] + steps, tokens - 1),
        pages=tile[:, None, tiles.PAGES :] + first_pages.reshape(2, 1, -1, 1),
        mask=jnp.where(real[:, :, None] & (behind >= 0) & (behind < window), 0.0, -jnp.inf),
    )


def _absorb(
    queries: Array, cache: Array, dtype: jnp.dtype, this: _Round, state: _Softmax
) -> _Softmax:
    """Axes: t tile, h KV head, m query and head within the KV head, k key, d head size."""
    count, length = this.rows.shape
    _, heads, sharing, _ = queries.shape

    def to_tiles(by_token: Array) -> Array:
        return _take(by_token, this.rows).swapaxes(1, 2).reshape(count, heads, length * sharing, -1)

    def to_tokens(by_tile: Array) -> Array:
        return by_tile.reshape(count, heads, length, sharing, *by_tile.shape[3:]).swapaxes(1, 2)

    keys, values = (_read(cache, pages, dtype) for pages in this.pages)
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


def _read(cache: Array, pages: Array, dtype: jnp.dtype) -> Array:
    bits = _take(cache, pages)
    if cache.dtype != dtype:  # Only a CPU stores raw bits, and it has no batched 16-bit product.
        bits = lax.bitcast_convert_type(bits, dtype).astype(jnp.float32)
    return bits.reshape(*pages.shape[:2], -1, cache.shape[-1])


def _take(array: Array, rows: Array) -> Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
