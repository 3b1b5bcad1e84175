"""Lays chunks out as one flat row of tokens."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crossdock_backends.worker.runner import PAGE_TOKENS, SCRATCH_PAGE, Chunk, Ints


class Batch(NamedTuple):
    """One step's tokens, with their positions and their places in the KV cache."""

    tokens: Tensor
    positions: Tensor
    pages: Tensor  # Where each token's keys and values go: the page,
    places: Tensor  # and the place in it.
    wanted: Tensor  # The tokens whose logits are needed, in the order of `Picks`.

    def known_tokens(self, last: Tensor) -> Tensor:
        """A negative token stands for a row of `last`, which holds the previous step's samples."""
        picked = last[(~self.tokens).clamp(min=0)].clamp(min=0)
        return torch.where(self.tokens < 0, picked, self.tokens)


def padding(tokens: int = 1) -> Chunk:
    """Up to a page of tokens, on the scratch page."""
    return Chunk([0] * tokens, 0, [SCRATCH_PAGE], 1)


def lay_out(chunks: list[Chunk], order: list[Chunk]) -> list[Ints]:
    """The arrays of a `Batch`, which has the tokens of `chunks` in the given `order`."""
    tokens: list[int] = []
    positions: list[int] = []
    pages: list[int] = []
    ends = {}
    for chunk in order:
        own = range(chunk.start, chunk.end)
        tokens += chunk.tokens
        positions += own
        pages += [chunk.pages[position // PAGE_TOKENS] for position in own]
        ends[id(chunk)] = len(tokens)
    wanted = [at for it in chunks for at in range(ends[id(it)] - it.outputs, ends[id(it)])]
    columns = np.array([tokens, positions, pages], np.int32)
    return [*columns, columns[1] % PAGE_TOKENS, np.array(wanted or [0], np.int32)]
