"""Attention on a GPU, by a Pallas kernel that reads the KV cache's pages in place.

JAX's own GPU kernel only decodes and has no sliding window. It also takes one layer's keys as an
array of their own, which would copy them out of our cache.
"""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import structlog
from jax import Array, lax
from jax.experimental import pallas as pl

from crossdock_backends.worker.jax_backend.attention import NO_PEAK, PlainAttention
from crossdock_backends.worker.jax_backend.llama import Llama
from crossdock_backends.worker.runner import PAGE_TOKENS, Chunk, Ints, Limits, pages_for

_BLOCK_PAGES = 4
_MIN_ROWS = 16  # Triton multiplies no smaller matrix.
_PREFILL_ROWS = 64
_PROGRAMS = 1024  # Long contexts are split until a decode step has this many, to fill the chip.
_MAX_SPLITS = 16
_TOLERANCES = {4: 1e-3, 2: 0.05}  # By the bytes of the dtype.


class Plan(NamedTuple):
    """The kernel's inputs. A tile is its first token, token count, position and row of `pages`."""

    decodes: Ints  # [tiles, 4]
    prefills: Ints
    pages: Ints  # [sequences, pages]
    chunk_sizes: Ints  # For each token, the size of its chunk, or 0 for padding.


class GpuAttention(PlainAttention):
    """Paged attention by the kernel, on the same cache as plain attention."""

    def __init__(self, model: Llama, *, interpret: bool = False) -> None:
        super().__init__(model, on_cpu=False)
        self._interpret = interpret
        self._group = model.heads // model.kv_heads
        self._prefill_tokens = max(2, _PREFILL_ROWS // self._group)

    def plan(self, chunks: list[Chunk], count: int, limits: Limits) -> Plan:
        rows, size = min(count, limits.max_batch), self._prefill_tokens
        plan = Plan(
            np.zeros((rows, 4), np.int32),
            np.zeros((count // size + min(rows, count // 2), 4), np.int32),
            np.zeros((rows, pages_for(limits.max_model_len)), np.int32),
            np.zeros(count, np.int32),
        )
        places, tile = accumulate((len(chunk.tokens) for chunk in chunks), initial=0), 0
        for row, (place, chunk) in enumerate(zip(places, chunks, strict=False)):
            length, used = len(chunk.tokens), pages_for(chunk.end)
            plan.pages[row, :used] = chunk.pages[:used]
            plan.chunk_sizes[place : place + length] = length
            if length == 1:
                plan.decodes[row] = place, 1, chunk.start, row
                continue
            for at in range(0, length, size):
                plan.prefills[tile] = place + at, min(size, length - at), chunk.start + at, row
                tile += 1
        return plan

    def _mix(
        self, cache: Array, plan: Plan, first_pages: Array, window: Array, queries: Array
    ) -> Array:
        model, shape = self._model, queries.shape
        flat = queries.reshape(-1, model.head_size).astype(model.dtype)
        inputs = plan.pages, first_pages, window[None], flat, cache
        splits = min(max(1, _PROGRAMS // (len(plan.decodes) * model.kv_heads)), _MAX_SPLITS)
        parts, log_totals = self._run(plan.decodes, inputs, 1, splits)
        decoded = (parts * jax.nn.softmax(log_totals, axis=0)[..., None]).sum(axis=0)
        prefilled, _ = self._run(plan.prefills, inputs, self._prefill_tokens, 1)
        # Each call leaves the rows outside its tiles undefined.
        sizes = plan.chunk_sizes[:, None, None, None]
        decoded, prefilled = (each[:-1].reshape(shape) for each in (decoded, prefilled[0]))
        return jnp.where(sizes == 1, decoded, jnp.where(sizes > 1, prefilled, 0))

    def _run(self, tiles: Ints, inputs: Any, tokens: int, splits: int) -> tuple[Array, Array]:
        """Each split's output for each query head, and the log of its softmax's total."""
        # JAX has deprecated this back end. Importing it here lets the worker start without it.
        from jax.experimental.pallas import triton

        model, queries = self._model, inputs[3]
        rows = max(_MIN_ROWS, pl.next_power_of_2(tokens * self._group))
        outputs = splits, len(queries) + 1  # The last row takes what a tile's padding writes.
        found: tuple[Array, Array] = pl.pallas_call(
            partial(_attend_tile, rows, self._group, model.kv_heads, splits),
            out_shape=(
                jax.ShapeDtypeStruct((*outputs, model.head_size), jnp.float32),
                jax.ShapeDtypeStruct(outputs, jnp.float32),
            ),
            grid=(len(tiles), model.kv_heads, splits),
            compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
            interpret=self._interpret,
            name="paged_attention",
        )(tiles, *inputs)
        return found


def _attend_tile(rows: int, group: int, kv_heads: int, splits: int, *refs: Any) -> None:
    """One tile's query heads that share a KV head, against one split of their keys."""
    tiles, table, first_pages, windows, queries, cache, outputs, log_totals = refs
    tile, head, split = map(pl.program_id, range(3))
    first, count, position, sequence = (tiles[tile, column] for column in range(4))
    block_tokens, size = _BLOCK_PAGES * PAGE_TOKENS, cache.shape[-1]
    precision = "highest" if cache.dtype == jnp.float32 else "default"
    product = partial(lax.dot_general, precision=precision, preferred_element_type=jnp.float32)

    @pl.when(count > 0)
    def _() -> None:
        token, member = lax.div(jnp.arange(rows), group), lax.rem(jnp.arange(rows), group)
        is_real, token = token < count, jnp.minimum(token, count - 1)
        places = ((first + token) * kv_heads + head) * group + member
        own, window, last = queries[places], windows[0], position + count - 1
        key_pages, value_pages = first_pages[head], first_pages[kv_heads + head]

        def absorb(block: Array, carried: tuple[Array, ...]) -> tuple[Array, ...]:
            peak, total, mixed = carried
            wanted = block * _BLOCK_PAGES + jnp.arange(_BLOCK_PAGES)
            pages = table[sequence, jnp.minimum(wanted, lax.div(last, PAGE_TOKENS))]
            keys = cache[key_pages + pages].reshape(block_tokens, size)
            values = cache[value_pages + pages].reshape(block_tokens, size)
            key_positions = block * block_tokens + jnp.arange(block_tokens)
            behind = (position + token)[:, None] - key_positions[None, :]
            scores = product(own, keys, (((1,), (1,)), ((), ())))
            scores = jnp.where((behind >= 0) & (behind < window), scores, -jnp.inf)
            higher = jnp.maximum(peak, scores.max(axis=1))
            weights, fade = jnp.exp(scores - higher[:, None]), jnp.exp(peak - higher)
            added = product(weights.astype(values.dtype), values, (((1,), (0,)), ((), ())))
            return higher, total * fade + weights.sum(axis=1), mixed * fade[:, None] + added

        low = lax.div(jnp.maximum(position - window + 1, 0), block_tokens)
        high = lax.div(last, block_tokens) + 1
        share = lax.div(high - low + splits - 1, splits)
        start = low + split * share
        blank = jnp.full(rows, NO_PEAK, jnp.float32), jnp.zeros(rows), jnp.zeros((rows, size))
        peak, total, mixed = lax.fori_loop(start, jnp.minimum(start + share, high), absorb, blank)
        total, places = jnp.maximum(total, 1e-30), jnp.where(is_real, places, len(queries))
        outputs[split, places] = mixed / total[:, None]
        log_totals[split, places] = peak + jnp.log(total)


def checked(kernel: GpuAttention, plain: PlainAttention, model: Llama) -> PlainAttention:
    """The kernel if it gives plain attention's results on the default device, or else `plain`."""
    log = structlog.get_logger()
    try:
        error = float(np.abs(_mixed_step(kernel, model) - _mixed_step(plain, model)).max())
        if error <= _TOLERANCES[model.dtype.itemsize]:
            log.info("gpu_path", path="kernel", error=round(error, 5))
            return kernel
        cause = f"its output differs from plain attention's by {error:.3f}"
    except Exception as failure:  # Pallas, Triton and CUDA raise many kinds.
        cause = f"{type(failure).__name__}: {str(failure).strip()[:300]}"
    log.warning("gpu_path_failed", path="kernel", cause=cause, effect="plain attention is used")
    log.warning("gpu_path", path="plain")
    return plain


def _mixed_step(attention: PlainAttention, model: Llama) -> Any:
    """The output of a step of prefills and decodes on a random cache, in each kind of layer."""
    chance, count = np.random.default_rng(0), 48
    limits = Limits(max_model_len=304, max_batch=4, step_tokens=count, kv_pages=32)
    free = (chance.permutation(limits.kv_pages) + 1).tolist()
    chunks = [
        Chunk([0] * size, start, [free.pop() for _ in range(pages_for(start + size))], 1)
        for start, size in ((300, 1), (70, 37), (0, 1), (0, 5))
    ]
    slots = np.array([slot for chunk in chunks for slot in chunk.slots()])
    slots, plan = np.pad(slots, (0, count - len(slots))), attention.plan(chunks, count, limits)
    shapes = [(count, it, model.head_size) for it in (model.heads, model.kv_heads, model.kv_heads)]
    heads = [chance.standard_normal(shape, np.float32) for shape in shapes]
    stored = chance.standard_normal(attention.cache_shape(limits.kv_pages + 1), np.float32)
    cache = jnp.asarray(stored, model.dtype).view(attention.cache_dtype)
    layers = {window: layer for layer, window in enumerate(model.windows)}.values()
    attend = jax.jit(attention.attend)
    return np.stack([attend(cache, plan, slots, layer, *heads)[1] for layer in layers])
