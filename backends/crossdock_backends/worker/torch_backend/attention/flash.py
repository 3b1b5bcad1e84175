"""Attention for CUDA, by torch's variable-length FlashAttention kernel. Lengths are data.

FlashAttention 2 takes a table of pages only if they hold a multiple of 256 tokens, and ours hold
16. So the pages in use are laid end to end first, one layer at a time.
"""

from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from crossdock_backends.worker.runner import PAGE_TOKENS, SCRATCH_PAGE, Chunk, Ints, pages_for
from crossdock_backends.worker.torch_backend.transfer import upload_all


@dataclass(frozen=True)
class FlashPages:
    """The bounds on the KV cache pages that one kernel call gathers."""

    min_per_graph: int = 64
    max_per_call: int = 16_384
    """Sequences that share a prefix each get a copy of it, so the cache's size is no bound."""


def has_flash(head_size: int, dtype: torch.dtype, device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or head_size % 8:  # ROCm has another kernel.
        return False
    sample = torch.empty(1, 1, PAGE_TOKENS, head_size, dtype=dtype, device=device)
    call = torch.backends.cuda.SDPAParams(sample, sample, sample, None, 0.0, False, False)
    return torch.backends.cuda.can_use_flash_attention(call)


def pages_in_use(chunks: list[Chunk]) -> int:
    return sum(pages_for(chunk.end) for chunk in chunks)


def lay_out_spans(chunks: list[Chunk], pages: int) -> list[Ints]:
    """The arrays of a `FlashCall`, with its table padded to `pages`."""
    own = [chunk.pages[: pages_for(chunk.end)] for chunk in chunks]
    table = np.full(pages, SCRATCH_PAGE, np.int32)
    table[: sum(map(len, own))] = list(chain.from_iterable(own))
    query_starts = [0, *accumulate(len(chunk.tokens) for chunk in chunks)]
    key_starts = [0, *accumulate(len(each) * PAGE_TOKENS for each in own)]
    lengths = [chunk.end for chunk in chunks]
    return [table, *(np.array(each, np.int32) for each in (query_starts, key_starts, lengths))]


@dataclass
class FlashCall:
    """The arguments of one call of the FlashAttention kernel."""

    max_queries: int
    max_keys: int
    table: Tensor
    query_starts: Tensor
    key_starts: Tensor
    lengths: Tensor

    def __call__(self, queries: Tensor, cache: Tensor, window: int | None, scale: float) -> Tensor:
        keys, values = cache.index_select(0, self.table).flatten(0, 1).unbind(1)
        # A lone query sees every key. Only with no mask does the kernel read a shared head once.
        unmasked = window is None and self.max_queries == 1
        mixed = varlen_attn(
            queries,
            keys,
            values,
            self.query_starts,
            self.key_starts,
            self.max_queries,
            self.max_keys,
            scale=scale,
            window_size=(window - 1 if window else -1, -1 if unmasked else 0),
            enable_gqa=True,
            seqused_k=self.lengths,
        )
        assert isinstance(mixed, Tensor)
        return mixed


class FlashAttention:
    """One step's attention on CUDA. Decode and prefill use separate kernel calls."""

    def __init__(self, chunks: list[Chunk], device: torch.device, bounds: FlashPages) -> None:
        self.order = sorted(chunks, key=lambda chunk: len(chunk.tokens) > 1)
        groups: list[list[Chunk]] = []
        pages_left, single = 0, True
        for chunk in self.order:
            if pages_for(chunk.end) > pages_left or single != (len(chunk.tokens) == 1):
                groups.append([])
                pages_left, single = bounds.max_per_call, len(chunk.tokens) == 1
            groups[-1].append(chunk)
            pages_left -= pages_for(chunk.end)
        self._sizes = [sum(len(chunk.tokens) for chunk in group) for group in groups]
        self._calls = [
            FlashCall(
                max(len(chunk.tokens) for chunk in group),
                max(chunk.end for chunk in group),
                *upload_all(lay_out_spans(group, pages_in_use(group)), device),
            )
            for group in groups
        ]

    def __call__(self, queries: Tensor, cache: Tensor, window: int | None, scale: float) -> Tensor:
        parts = zip(self._calls, queries.split(self._sizes), strict=True)
        return torch.cat([call(own, cache, window, scale) for call, own in parts])
