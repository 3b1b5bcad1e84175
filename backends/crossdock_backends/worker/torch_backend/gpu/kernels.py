"""The small operations between a layer's matrix products, each as one Triton kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossdock_backends.worker.runner import PAGE_TOKENS
from crossdock_backends.worker.torch_backend.batch import Batch

_HEADS_AT_ONCE = 8
_COLUMNS_AT_ONCE = 1024


@triton.jit
def _add_and_norm(
    residual, update, gain, output, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    at, is_real = tl.program_id(0) * WIDTH + column, column < WIDTH
    state = tl.load(residual + at, is_real, other=0.0)
    if update is not None:
        state += tl.load(update + at, is_real, other=0.0)
        tl.store(residual + at, state, is_real)
    wide = state.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + epsilon)
    normed *= tl.load(gain + column, is_real, other=0.0).to(tl.float32)
    tl.store(output + at, normed.to(output.dtype.element_ty), is_real)


def add_and_norm(residual: Tensor, update: Tensor | None, gain: Tensor, epsilon: float) -> Tensor:
    """Adds `update` to `residual` in place, and returns the RMS norm of the sum."""
    (tokens, width), output = residual.shape, torch.empty_like(residual)
    block = triton.next_power_of_2(width)
    _add_and_norm[(tokens,)](
        residual, update, gain, output, epsilon, width, block, num_warps=8 if block > 2048 else 4
    )
    return output


@triton.jit(do_not_specialize_on_alignment=["positions", "pages", "places"])
def _rotate_and_cache(
    merged, cache, angles, gains, positions, pages, places, epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, HALF_BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    head = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    column = tl.arange(0, HALF_BLOCK)[None, :]
    is_real = (head < HEADS + 2 * KV_HEADS) & (column < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    source = merged + (token * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + column
    low = tl.load(source, is_real, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, is_real, other=0.0).to(tl.float32)
    x, y = low, high
    if gains is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        gain = gains + tl.where(is_query, 0, 2 * HALF) + column
        x = low * scale * tl.load(gain, is_real, other=0.0).to(tl.float32)
        y = high * scale * tl.load(gain + HALF, is_real, other=0.0).to(tl.float32)
    angle = angles + tl.load(positions + token) * 2 * HALF + column
    cos = tl.load(angle, column < HALF, other=0.0)
    sin = tl.load(angle + HALF, column < HALF, other=0.0)
    low = tl.where(is_value, low, x * cos - y * sin).to(merged.dtype.element_ty)
    high = tl.where(is_value, high, y * cos + x * sin).to(merged.dtype.element_ty)
    tl.store(source, low, is_real & is_query)
    tl.store(source + HALF, high, is_real & is_query)
    slot = tl.load(pages + token).to(tl.int64) * PAGE + tl.load(places + token)
    target = cache + (slot * 2 * KV_HEADS + head - HEADS) * 2 * HALF + column
    tl.store(target, low, is_real & (head >= HEADS))
    tl.store(target + HALF, high, is_real & (head >= HEADS))


def rotate_and_cache(
    merged: Tensor, cache: Tensor, batch: Batch, angles: Tensor, gains: Tensor | None, eps: float
) -> Tensor:
    """Takes each token's queries, keys and values. Caches the last two, and returns the queries.

    `angles` has each position's cosines and then its sines. `gains` are those of Qwen3's norms of
    queries and of keys.
    """
    kv_heads, size = cache.shape[3:]
    all_heads = merged.shape[1] // size
    heads, half = all_heads - 2 * kv_heads, size // 2
    _rotate_and_cache[len(merged), triton.cdiv(all_heads, _HEADS_AT_ONCE)](
        merged, cache, angles, gains, batch.positions, batch.pages, batch.places, eps,
        heads, kv_heads, half, triton.next_power_of_2(half), _HEADS_AT_ONCE, PAGE_TOKENS,
    )  # fmt: skip
    return merged.view(len(merged), all_heads, size)[:, :heads]


@triton.jit
def _gated_silu(merged, output, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, is_real = merged + token * 2 * WIDTH + column, column < WIDTH
    gate = tl.load(source, is_real, other=0.0).to(tl.float32)
    result = gate * tl.sigmoid(gate) * tl.load(source + WIDTH, is_real, other=0.0).to(tl.float32)
    tl.store(output + token * WIDTH + column, result.to(output.dtype.element_ty), is_real)


def gated_silu(merged: Tensor) -> Tensor:
    """Returns the SiLU of each row's first half, times its second half."""
    tokens, width = len(merged), merged.shape[1] // 2
    output = merged.new_empty((tokens, width))
    _gated_silu[tokens, triton.cdiv(width, _COLUMNS_AT_ONCE)](
        merged, output, width, _COLUMNS_AT_ONCE
    )
    return output
