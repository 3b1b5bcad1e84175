"""Attention on a TPU, by JAX's ragged paged kernel, which mixes prefill and decode."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from crossdock_backends.worker.jax_backend.llama import Llama
from crossdock_backends.worker.runner import PAGE_TOKENS, Chunk, Ints, Limits, pages_for

_LANES = 128
_PAGES_PER_BLOCK = 32
_QUERIES_PER_BLOCK = 32
# The kernel keeps its page table in scalar memory, of which a chip has 1 MiB. A batch of sequences
# that may be long is therefore run in groups.
_TABLE_ENTRIES = 1 << 17


class Plan(NamedTuple):
    """The kernel's inputs for one step, split into groups of sequences."""

    lengths: Ints  # [groups, sequences]
    pages: Ints  # [groups, sequences, pages]
    starts: Ints  # [groups, sequences + 1]: where each sequence's queries begin in the step.


class KernelAttention:
    """Paged attention by the Pallas kernel.

    The cache is [layers * pages, tokens in a page, interleaved keys and values, head size].
    """

    def __init__(
        self,
        model: Llama,
        table_entries: int = _TABLE_ENTRIES,
        pages_per_block: int = _PAGES_PER_BLOCK,
    ) -> None:
        self._model = model
        self._table_entries, self._pages_per_block = table_entries, pages_per_block
        self.cache_dtype = model.dtype
        # The kernel takes only sizes that fill a TPU's tiles. Zeros make up the rest.
        heads = model.kv_heads
        self._kv_heads = 1 << (heads - 1).bit_length() if heads < 8 else heads + -heads % 8
        self._head_size = model.head_size + -model.head_size % _LANES

    def cache_shape(self, pages: int) -> tuple[int, ...]:
        return self._model.layers * pages, PAGE_TOKENS, 2 * self._kv_heads, self._head_size

    def plan(self, chunks: list[Chunk], count: int, limits: Limits) -> Plan:
        span, max_rows = pages_for(limits.max_model_len), min(count, limits.max_batch)
        together = min(max_rows, max(1, self._table_entries // span))
        padded_rows = max_rows + -max_rows % together
        lengths, sizes = np.zeros((2, padded_rows), np.int32)
        pages = np.zeros((padded_rows, span), np.int32)
        for row, chunk in enumerate(chunks):
            lengths[row], sizes[row] = chunk.end, len(chunk.tokens)
            pages[row, : pages_for(chunk.end)] = chunk.pages[: pages_for(chunk.end)]
        ends = sizes.cumsum(dtype=np.int32)
        starts = np.column_stack([(ends - sizes)[::together], ends.reshape(-1, together)])
        return Plan(lengths.reshape(-1, together), pages.reshape(-1, together, span), starts)

    def attend(
        self,
        cache: Array,
        plan: Plan,
        slots: Array,
        layer: Array,
        queries: Array,
        keys: Array,
        values: Array,
    ) -> tuple[Array, Array]:
        model, count = self._model, len(queries)
        first_page = layer * (len(cache) // model.layers)
        pairs = jnp.stack([keys, values], axis=2).reshape(count, -1, model.head_size)
        cache = cache.at[first_page + slots // PAGE_TOKENS, slots % PAGE_TOKENS].set(
            self._padded(pairs)
        )
        queries = self._padded(queries)
        windows = list(dict.fromkeys(model.windows))
        kind = jnp.array([windows.index(window) for window in model.windows])[layer]
        kernels = [partial(self._kernel, window) for window in windows]
        place = jnp.arange(count)[:, None, None]

        def run_group(group: Array, mixed: Array) -> Array:
            lengths, pages, starts = (jnp.asarray(each)[group] for each in plan)
            first = starts[0]
            own = jnp.roll(queries, -first, axis=0)
            found = lax.switch(
                kind, kernels, own, cache, lengths, pages + first_page, starts - first
            )
            # The kernel leaves the rows past its last query undefined.
            inside = (first <= place) & (place < starts[-1])
            return jnp.where(inside, jnp.roll(found, first, axis=0), mixed)

        groups = (plan.lengths[:, 0] > 0).sum()
        mixed = lax.fori_loop(0, groups, run_group, jnp.zeros_like(queries))
        return cache, mixed[:, : model.heads, : model.head_size]

    def _padded(self, heads: Array) -> Array:
        _, count, size = heads.shape
        more = count // self._model.kv_heads * self._kv_heads - count
        padding = (0, 0), (0, more), (0, self._head_size - size)
        return jnp.pad(heads.astype(self.cache_dtype), padding)

    def _kernel(
        self,
        window: int | None,
        queries: Array,
        cache: Array,
        lengths: Array,
        pages: Array,
        starts: Array,
    ) -> Array:
        with jax.default_matmul_precision("highest" if cache.dtype == jnp.float32 else "default"):
            mixed: Array = ragged_paged_attention(
                queries,
                cache,
                lengths,
                pages,
                starts,
                (lengths > 0).sum(keepdims=True),
                sm_scale=self._model.head_size**-0.5,
                sliding_window=window,
                num_kv_pages_per_block=min(self._pages_per_block, pages.shape[1]),
                num_queries_per_block=min(_QUERIES_PER_BLOCK, len(queries)),
            )
        return mixed
