"""Attention with static shapes, in rounds whose memory does not depend on any sequence's length.

Each sequence is cut into blocks of keys. A round takes as many blocks as the pass has rows, of
whichever sequences, and folds them into a running softmax. So the rounds follow the tokens in use,
and one long sequence does not lengthen the others.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan

from crossdock_backends.worker.runner import PAGE_TOKENS, SCRATCH_PAGE, Chunk, Ints, pages_for

_BLOCK_PAGES = 16
BLOCK_TOKENS = _BLOCK_PAGES * PAGE_TOKENS
_NOWHERE = 1 << 30  # A padding block starts here, after every query.
_HIDDEN = -1e30

# The highest score, the sum of the weights, and the weighted values.
_Softmax = tuple[Tensor, Tensor, Tensor]
_Folded = tuple[_Softmax, Tensor]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def lay_out_blocks(chunks: list[Chunk], rounds: int, rows: int) -> Ints:
    """For each round and block: its chunk's row, its first position, and its pages."""
    blocks = np.full((rounds * rows, 2 + _BLOCK_PAGES), SCRATCH_PAGE, np.int32)
    blocks[:, :2] = 0, _NOWHERE
    at = 0
    for row, chunk in enumerate(chunks):
        used = chunk.pages[: pages_for(chunk.end)]
        for first in range(0, len(used), _BLOCK_PAGES):
            block = [row, first * PAGE_TOKENS, *used[first : first + _BLOCK_PAGES]]
            blocks[at, : len(block)] = block
            at += 1
    return blocks.reshape(rounds, rows, -1)


@dataclass
class BlockAttention:
    """Paged attention with static shapes, for one pass."""

    blocks: Tensor
    positions: Tensor

    def __call__(self, queries: Tensor, cache: Tensor, window: int | None, scale: float) -> Tensor:
        rounds, rows, _ = self.blocks.shape
        kv_heads, size = cache.shape[3:]
        sharing = queries.shape[1] // kv_heads
        # Heads that share a KV head pose as more queries, so that no key is repeated.
        own = queries.reshape(rows, -1, kv_heads, sharing, size).transpose(1, 2).flatten(2, 3)
        positions = self.positions.view(rows, -1, 1).expand(-1, -1, sharing).flatten(1)

        def fold(so_far: _Softmax, blocks: Tensor) -> _Folded:
            highest, total, mixed = so_far
            owners, firsts, pages = blocks[:, 0], blocks[:, 1], blocks[:, 2:]
            keys, values = cache[pages].flatten(1, 2).permute(2, 0, 3, 1, 4).unbind()
            key_positions = firsts[:, None] + torch.arange(BLOCK_TOKENS, device=blocks.device)
            behind = positions[owners][:, None, :, None] - key_positions[:, None, None]
            seen = behind >= 0 if window is None else (behind >= 0) & (behind < window)
            scores = torch.where(seen, (own[owners] @ keys.mT).float() * scale, _HIDDEN)

            owns = torch.arange(rows, device=blocks.device)[:, None] == owners
            peaks = torch.where(owns[:, :, None, None], scores.amax(-1), _HIDDEN).amax(1)
            higher = torch.maximum(highest, peaks)
            fading = (highest - higher).exp()
            weights = torch.where(seen, (scores - higher[owners][..., None]).exp(), 0)
            # A masked position may hold another sequence's overflow, and zero times infinity is
            # NaN.
            values = torch.where(seen.any(2)[..., None], values, 0)
            weighted = (weights.to(values.dtype) @ values).float()
            total = (total * fading).index_add(0, owners, weights.sum(-1))
            mixed = (mixed * fading[..., None]).index_add(0, owners, weighted)
            return (higher, total, mixed), firsts.clone()  # A scan must have some output.

        zeros = own.new_zeros(own.shape[:3], dtype=torch.float32)
        start = zeros + _HIDDEN, zeros, own.new_zeros(own.shape, dtype=torch.float32)
        # TorchTPU lowers a scan to one loop, so a longer context makes no larger program.
        end, _ = fold(start, self.blocks[0]) if rounds == 1 else scan(fold, start, self.blocks)
        _, total, mixed = end
        total = total.clamp(min=1)  # A row of padding sums to 0.
        mixed = (mixed / total[..., None]).to(queries.dtype)
        return torch.unflatten(mixed, 2, (-1, sharing)).transpose(1, 2).reshape(queries.shape)
