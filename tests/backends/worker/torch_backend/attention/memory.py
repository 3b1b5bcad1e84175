"""Measures what attention in blocks allocates."""

import gc
from itertools import accumulate

import torch

from crossdock_backends.worker.runner import PAGE_TOKENS, Chunk, pages_for
from crossdock_backends.worker.torch_backend.attention.blocks import (
    BlockAttention,
    blocks_for,
    lay_out_blocks,
)


def attention_for(chunks):
    """With as few rounds as the chunks need."""
    rounds = -(-sum(blocks_for(chunk.end) for chunk in chunks) // len(chunks))
    positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
    blocks = torch.from_numpy(lay_out_blocks(chunks, rounds, len(chunks)))
    return BlockAttention(blocks, torch.tensor(positions, dtype=torch.int32))


def peak_bytes(lengths, queries, *, heads, kv_heads, size):
    """The rounds, and the most bytes held at once. All sequences share their pages."""
    pages = list(range(1, pages_for(max(lengths)) + 1))
    attention = attention_for([Chunk([0] * queries, end - queries, pages, 1) for end in lengths])
    cache = torch.ones(len(pages) + 1, PAGE_TOKENS, 2, kv_heads, size, dtype=torch.bfloat16)
    asking = torch.ones(len(lengths) * queries, heads, size, dtype=torch.bfloat16)
    gc.collect()  # An earlier test's tensors, if freed meanwhile, would count against the peak.
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        attention(asking, cache, None, 1.0)
    events = [it for it in profile.profiler.kineto_results.events() if it.name() == "[memory]"]
    changes = [it.nbytes() for it in sorted(events, key=lambda it: it.start_ns())]
    return len(attention.blocks), max(accumulate(changes))
