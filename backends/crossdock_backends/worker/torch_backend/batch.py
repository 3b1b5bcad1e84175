"""Lays chunks out as tensors: one flat row of tokens, cut into groups for attention."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crossdock_backends.worker.runner import PAGE_TOKENS, SCRATCH_PAGE, Chunk


@dataclass(frozen=True)
class Group:
    """Chunks that share one attention call, padded to `rows` by `queries` tokens and `pages`."""

    chunks: list[Chunk]
    rows: int
    queries: int
    pages: int


class Batch(NamedTuple):
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    page_tables: list[Tensor]  # For each group, [rows, pages].
    query_positions: list[Tensor]  # For each group, [rows, queries].


def lay_out(groups: list[Group], device: torch.device) -> Batch:
    flat, tables, query_positions = [], [], []
    for group in groups:
        columns = np.zeros((3, group.rows, group.queries), np.int64)
        columns[2] = SCRATCH_PAGE * PAGE_TOKENS
        table = np.full((group.rows, group.pages), SCRATCH_PAGE, np.int64)
        for row, chunk in enumerate(group.chunks):
            positions = range(chunk.start, chunk.end)
            columns[:, row, : len(chunk.tokens)] = chunk.tokens, positions, chunk.slots()
            pages = chunk.pages[: group.pages]
            table[row, : len(pages)] = pages
        flat.append(columns.reshape(3, -1))
        tables.append(torch.tensor(table, device=device))
        query_positions.append(torch.tensor(columns[1], device=device))
    tokens, all_positions, slots = (
        torch.tensor(column, device=device) for column in np.concatenate(flat, axis=1)
    )
    return Batch(tokens, all_positions, slots, tables, query_positions)
