"""Chooses the fastest path that gives the plain path's logits on this GPU.

No test can cover every GPU, driver and model, so each path runs the same few steps at start.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import structlog
import torch
from torch import Tensor

from crossdock_backends.worker import buckets
from crossdock_backends.worker.runner import PAGE_TOKENS, Chunk, Limits, pages_for
from crossdock_backends.worker.torch_backend.batch import padding
from crossdock_backends.worker.torch_backend.paged_model import PagedModel

log = structlog.get_logger()

Steps = Callable[[list[Chunk], Callable[[], bool] | None], Tensor]
"""Runs one step, and returns at least the logits that its chunks want."""

_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
"""The error that rounding can cause in a row of logits, as a share of the row's spread."""
_CHECKED_TOKENS = 700


def fastest_steps(
    model: PagedModel, limits: Limits, last: Tensor, plain: Steps
) -> tuple[str, Steps]:
    """Returns the path's name too."""
    script = _script(limits, model.vocab_size)
    expected = _logits_of(plain, script, model)
    for name, build in _paths(model, limits, last):
        try:
            steps = build()
            error = _error(_logits_of(steps, script, model), expected)
            if error <= _TOLERANCES[model.dtype]:
                log.info("gpu_path", path=name, error=round(error, 5))
                return name, steps
            cause = f"its logits differ from the plain path's by {error:.1%} of their spread"
        except Exception as failure:  # Triton's compiler and CUDA raise many kinds.
            cause = f"{type(failure).__name__}: {str(failure).strip()[:300]}"
        log.warning("gpu_path_failed", path=name, cause=cause, effect="a slower path is tried")
    log.warning("gpu_path", path="plain")
    return "plain", plain


def _paths(
    model: PagedModel, limits: Limits, last: Tensor
) -> Iterator[tuple[str, Callable[[], Steps]]]:
    """Yields the paths that the model has, fastest first."""
    try:
        from crossdock_backends.worker.torch_backend.gpu import llama, steps
    except ImportError as error:
        log.warning("gpu_path_failed", path="kernel", cause=f"Triton is missing: {error}")
        return

    def build(is_fused: bool, has_graphs: bool) -> Steps:
        network = llama.FusedLlama(model, limits.max_model_len) if is_fused else model
        eager = steps.KernelSteps(model, network, last)
        # Each count of splits is a kernel of its own, which no caller should have to wait for.
        for rows in buckets.geometric(1, limits.max_batch, 2):
            eager([padding()] * rows, None)
        if has_graphs and steps.waits_for_device(lambda: eager([padding()], None)):
            raise RuntimeError("the model branches on a tensor's value, which no graph can record")
        return steps.GraphSteps(eager, limits, model.vocab_size) if has_graphs else eager

    for is_fused in (True, False) if llama.can_fuse(model) else (False,):
        name = "fused" if is_fused else "kernel"
        yield f"{name} with graphs", partial(build, is_fused, True)
        yield name, partial(build, is_fused, False)


def _script(limits: Limits, vocab_size: int) -> list[list[Chunk]]:
    """Returns the steps of a long and a short sequence: prefill, mixed steps, and decode."""
    chance, count = np.random.default_rng(0), min(2, limits.max_batch, limits.kv_pages)
    long = min(_CHECKED_TOKENS, limits.max_model_len, (limits.kv_pages - count + 1) * PAGE_TOKENS)
    lengths = [min(long, PAGE_TOKENS), long][-count:]
    free = (chance.permutation(sum(map(pages_for, lengths))) + 1).tolist()
    pages = [[free.pop() for _ in range(pages_for(length))] for length in lengths]
    tokens = [chance.integers(vocab_size, size=length).tolist() for length in lengths]
    done, script = [0] * count, list[list[Chunk]]()
    while done != lengths:
        budget, chunks = limits.step_tokens if script else min(limits.step_tokens, 50), []
        for number, (start, length) in enumerate(zip(done, lengths, strict=True)):
            # The last eight tokens of each sequence are decoded.
            if size := min(budget, length - start, max(1, length - 8 - start)):
                chunks.append(Chunk(tokens[number][start : start + size], start, pages[number], 1))
                done[number], budget = start + size, budget - size
        script.append(chunks)
    return script


def _logits_of(steps: Steps, script: list[list[Chunk]], model: PagedModel) -> Tensor:
    # A path that failed to write the cache must not find another path's keys there.
    used = 1 + max(page for chunks in script for chunk in chunks for page in chunk.pages)
    for cache in model.caches:
        cache[:used] = 0
    return torch.cat([steps(chunks, None)[: len(chunks)].clone() for chunks in script])


def _error(logits: Tensor, expected: Tensor) -> float:
    """Returns the worst row's error, which is NaN if any logit is."""
    return float(((logits - expected).std(1) / expected.std(1)).max())
