"""Plain attention, for a CPU and to check a GPU's kernels: one call for chunks of like length."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from crossdock_backends.worker.runner import PAGE_TOKENS, SCRATCH_PAGE, Chunk, pages_for
from crossdock_backends.worker.torch_backend.transfer import upload


class _Group(NamedTuple):
    table: Tensor  # [rows, pages]
    positions: Tensor  # [rows, queries]


def group_chunks(chunks: list[Chunk], pages_per_call: int) -> list[list[Chunk]]:
    """Groups for attention: each prefill chunk alone, and decodes of similar length."""
    groups = [[chunk] for chunk in chunks if len(chunk.tokens) > 1]
    singles = sorted((it for it in chunks if len(it.tokens) == 1), key=lambda it: -it.end)
    while singles:
        pages = pages_for(singles[0].end)
        rows = len(singles)
        for cut, chunk in enumerate(singles):
            if (pages - pages_for(chunk.end)) * (len(singles) - cut) > pages_per_call:
                rows = cut
                break
        groups.append(singles[:rows])
        singles = singles[rows:]
    return groups


class GroupedAttention:
    """One step's attention, as one call for each group of chunks of similar length."""

    def __init__(self, chunks: list[Chunk], device: torch.device) -> None:
        # One more call costs about as much as reading this many pages of padding.
        groups = group_chunks(chunks, 24 if device.type == "cpu" else 1024)
        self.order = [chunk for group in groups for chunk in group]
        self._groups = []
        for group in groups:
            table = np.full((len(group), pages_for(group[0].end)), SCRATCH_PAGE, np.int32)
            for row, chunk in enumerate(group):
                pages = chunk.pages[: table.shape[1]]
                table[row, : len(pages)] = pages
            positions = np.array([range(chunk.start, chunk.end) for chunk in group], np.int32)
            self._groups.append(_Group(upload(table, device), upload(positions, device)))
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def __call__(self, queries: Tensor, cache: Tensor, window: int | None, scale: float) -> Tensor:
        kv_heads, size = cache.shape[3:]
        sharing = queries.shape[1] // kv_heads
        outputs, start = [], 0
        for group, (table, positions) in enumerate(self._groups):
            rows, length = positions.shape
            seen = cache.index_select(0, table.view(-1)).view(rows, -1, 2, kv_heads, size)
            keys, values = seen.permute(2, 0, 3, 1, 4).unbind()
            # Heads that share a KV head pose as more queries, so that no key is repeated.
            own = queries[start : start + rows * length].view(rows, length, kv_heads, sharing, size)
            own = own.transpose(1, 2).reshape(rows, kv_heads, length * sharing, size)
            mask = self._mask(group, window, sharing, queries.dtype)
            mixed = scaled_dot_product_attention(own, keys, values, mask, scale=scale)
            mixed = mixed.unflatten(2, (length, sharing)).transpose(1, 2)
            outputs.append(mixed.reshape(rows * length, kv_heads * sharing, size))
            start += rows * length
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _mask(self, group: int, window: int | None, sharing: int, dtype: torch.dtype) -> Tensor:
        if (group, window) not in self._masks:
            table, positions = self._groups[group]
            positions = positions[:, :, None].expand(-1, -1, sharing).flatten(1)
            keys = torch.arange(table.shape[1] * PAGE_TOKENS, device=positions.device)
            behind = positions[:, None, :, None] - keys
            hidden = behind < 0 if window is None else (behind < 0) | (behind >= window)
            zeros = torch.zeros_like(hidden, dtype=dtype)
            self._masks[group, window] = zeros.masked_fill(hidden, torch.finfo(dtype).min)
        return self._masks[group, window]
