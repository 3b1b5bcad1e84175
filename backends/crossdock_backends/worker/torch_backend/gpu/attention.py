"""Paged attention in Triton. It reads each key and value where it lies in the KV cache.

A program takes one tile of queries and one KV head, and the query heads that share that head are
further rows of the tile. So a decode step loads each key and value once. Decoding has too few
tiles to fill a GPU, so its contexts are split among several programs, and a second kernel joins
their results.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from crossdock_backends.worker.runner import PAGE_TOKENS, Chunk, Ints, pages_for

_NO_WINDOW = 2**30
_PROGRAMS = 1024
"""This many programs give each multiprocessor of a large GPU several to switch between."""
_SPLITS = (2, 32)
_TILE_FIELDS = 4
"""A tile's first token in the batch, its tokens, its first position, and where its pages begin."""


@triton.jit(do_not_specialize_on_alignment=["tiles", "table"])
def _attend(
    queries, cache, output, log_sums, tiles, table, scale, window, token_stride, head_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, HEAD_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, count = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    start, pages = tl.load(tiles + 4 * tile + 2), tl.load(tiles + 4 * tile + 3)
    if count == 0:  # A graph has room for more tiles than most steps have.
        return
    row, column = tl.arange(0, ROWS), tl.arange(0, HEAD_BLOCK)
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    is_real = (token < count)[:, None] & (column < HEAD)[None, :]
    place = (first + token) * token_stride + head * head_stride
    query = tl.load(queries + place[:, None] + column[None, :], is_real, other=0.0)

    begin = tl.maximum(0, start - window + 1)
    span = tl.cdiv(tl.cdiv(start + count - begin, SPLITS), KEYS) * KEYS
    end = tl.minimum(start + count, begin + (split + 1) * span)
    highest = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, HEAD_BLOCK], tl.float32)
    for at in range(begin + split * span, end, KEYS):
        position = at + tl.arange(0, KEYS)
        page = tl.load(table + pages + position // PAGE, position < end, other=0).to(tl.int64)
        slot = ((page * PAGE + position % PAGE) * 2 * KV_HEADS + kv_head) * HEAD
        is_key = (position < end)[:, None] & (column < HEAD)[None, :]
        keys = tl.load(cache + slot[:, None] + column[None, :], is_key, other=0.0)
        values = tl.load(
            cache + KV_HEADS * HEAD + slot[:, None] + column[None, :], is_key, other=0.0
        )
        behind = (start + token)[:, None] - position[None, :]
        is_seen = (behind >= 0) & (behind < window) & (position < end)[None, :]
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(is_seen, scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
        total = total * shrink + tl.sum(weights, 1)
        mixed = mixed * shrink[:, None]
        mixed += tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        highest = new_highest

    total = tl.maximum(total, 1e-30)  # A split may have no key at all.
    if SPLITS == 1:
        target = (first + token) * KV_HEADS * GROUP + head
    else:
        target = (tile * KV_HEADS * GROUP + head) * SPLITS + split
        tl.store(log_sums + target, highest + tl.log2(total), token < count)
    result = (mixed / total[:, None]).to(output.dtype.element_ty)
    tl.store(output + target[:, None] * HEAD + column[None, :], result, is_real)


@triton.jit(do_not_specialize_on_alignment=["tiles"])
def _join_splits(
    parts, log_sums, output, tiles,
    HEADS: tl.constexpr, HEAD: tl.constexpr, HEAD_BLOCK: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    tile, head = tl.program_id(0), tl.program_id(1)
    if tl.load(tiles + 4 * tile + 1) == 0:
        return
    split, column = (tile * HEADS + head) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, HEAD_BLOCK)
    log_sum = tl.load(log_sums + split)
    weights = tl.exp2(log_sum - tl.max(log_sum, 0))
    each = tl.load(parts + split[:, None] * HEAD + column[None, :], column[None, :] < HEAD, other=0)
    mixed = tl.sum(each * weights[:, None], 0) / tl.sum(weights, 0)
    target = output + (tl.load(tiles + 4 * tile) * HEADS + head) * HEAD + column
    tl.store(target, mixed.to(output.dtype.element_ty), column < HEAD)


class Blocks(NamedTuple):
    """The sizes of a prefill tile, which must fit the GPU's shared memory."""

    rows: int
    keys: int
    group: int
    """The most query heads that share one KV head."""

    @classmethod
    def fitting(cls, head_bytes: int, group: int) -> "Blocks":
        rows, keys = (128, 64) if head_bytes <= 256 else (32, 32)
        return cls(max(rows, triton.next_power_of_2(group)), keys, group)

    @property
    def tokens(self) -> int:
        return self.rows // self.group


def lay_out_tiles(chunks: list[Chunk], blocks: Blocks) -> tuple[Ints, Ints, Ints]:
    """Returns the decode tiles, the prefill tiles, and the pages of all chunks end to end."""
    decodes: list[int] = []
    prefills: list[int] = []
    table: list[int] = []
    first = 0
    for chunk in chunks:
        size = len(chunk.tokens)
        # A chunk's last tiles have the most keys, so they start first.
        for at in reversed(range(0, size, blocks.tokens)):
            tile = first + at, min(blocks.tokens, size - at), chunk.start + at, len(table)
            (decodes if size == 1 else prefills).extend(tile)
        table += chunk.pages[: pages_for(chunk.end)]
        first += size
    return np.array(decodes, np.int32), np.array(prefills, np.int32), np.array(table, np.int32)


def with_room_for(tiles: Ints, count: int) -> Ints:
    return np.pad(tiles, (0, count * _TILE_FIELDS - len(tiles)))


@dataclass(frozen=True)
class PagedAttention:
    """One step's attention. Lengths are data, so a graph can replay it for other sequences."""

    blocks: Blocks
    decodes: Tensor
    prefills: Tensor
    table: Tensor

    def __call__(self, queries: Tensor, cache: Tensor, window: int | None, scale: float) -> Tensor:
        """The result's rows for padding tokens hold whatever was in memory."""
        _, heads, size = queries.shape
        queries = queries if queries.stride(2) == 1 else queries.contiguous()
        kv_heads, output = cache.shape[3], queries.new_empty(queries.shape)
        shape = {"HEAD": size, "HEAD_BLOCK": max(16, triton.next_power_of_2(size))}
        rest = self.table, scale * math.log2(math.e), window or _NO_WINDOW, *queries.stride()[:2]
        options = {
            **shape,
            "KV_HEADS": kv_heads,
            "GROUP": heads // kv_heads,
            "KEYS": self.blocks.keys,
            "PAGE": PAGE_TOKENS,
            # AMD's GPUs have a quarter of the shared memory.
            "num_stages": 2 if torch.version.hip else 3,
        }
        if count := len(self.prefills) // _TILE_FIELDS:
            rows = self.blocks.rows
            _attend[count, kv_heads, 1](
                queries, cache, output, None, self.prefills, *rest,
                ROWS=rows, SPLITS=1, num_warps=8 if rows >= 128 else 4, **options,
            )  # fmt: skip
        if count := len(self.decodes) // _TILE_FIELDS:
            wanted = triton.next_power_of_2(triton.cdiv(_PROGRAMS, count * kv_heads))
            splits = min(max(wanted, _SPLITS[0]), _SPLITS[1])
            parts = queries.new_empty((count, heads, splits, size), dtype=torch.float32)
            log_sums = parts.new_empty(parts.shape[:3])
            rows = max(16, triton.next_power_of_2(heads // kv_heads))
            _attend[count, kv_heads, splits](
                queries, cache, parts, log_sums, self.decodes, *rest,
                ROWS=rows, SPLITS=splits, **options,
            )  # fmt: skip
            _join_splits[count, heads](
                parts, log_sums, output, self.decodes, HEADS=heads, SPLITS=splits, **shape
            )
        return output
