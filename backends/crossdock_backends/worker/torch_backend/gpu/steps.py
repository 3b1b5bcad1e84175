"""Runs steps through the attention kernel. Short steps are CUDA graphs, which start as one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from crossdock_backends.worker import buckets
from crossdock_backends.worker.runner import SCRATCH_PAGE, Chunk, Ints, Limits, pages_for
from crossdock_backends.worker.torch_backend.batch import Batch, lay_out, padding
from crossdock_backends.worker.torch_backend.gpu.attention import (
    Blocks,
    PagedAttention,
    lay_out_tiles,
    with_room_for,
)
from crossdock_backends.worker.torch_backend.gpu.llama import FusedLlama
from crossdock_backends.worker.torch_backend.paged_model import PagedModel
from crossdock_backends.worker.torch_backend.transfer import upload, upload_all

_MAX_GRAPH_TOKENS = 512
"""A longer step keeps the GPU busy for as long as the host needs to launch it."""


def waits_for_device(run: Callable[[], Any]) -> bool:
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


class Recorder:
    """A recorder of CUDA graphs that share memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()  # Libraries set themselves up on first use, which must not be recorded.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream):
            run()
        return graph.replay


class KernelSteps:
    """Launches each step's operations one by one."""

    def __init__(self, model: PagedModel, network: PagedModel | FusedLlama, last: Tensor) -> None:
        self.network, self.last, self.device = network, last, model.device
        self.blocks = Blocks.fitting(model.head_size * model.dtype.itemsize, model.group)

    def __call__(self, chunks: list[Chunk], interrupted: Callable[[], bool] | None) -> Tensor:
        arrays = [*lay_out(chunks, chunks), *lay_out_tiles(chunks, self.blocks)]
        return self.run(list(upload_all(arrays, self.device)), interrupted)

    def run(self, inputs: list[Tensor], interrupted: Callable[[], bool] | None) -> Tensor:
        batch, tiles = Batch(*inputs[:-3]), PagedAttention(self.blocks, *inputs[-3:])
        return self.network.logits(batch, self.last, tiles, interrupted)


class _Shape(NamedTuple):
    tokens: int
    rows: int
    """The most sequences."""
    prefill_tiles: int


class GraphSteps:
    """One graph for each bucket of decoding rows, and of the tokens of a step with a prefill."""

    def __init__(self, steps: KernelSteps, limits: Limits, vocab_size: int) -> None:
        self._steps, self._limits = steps, limits
        # Padded rows cost almost nothing while a step is bound by reading the weights.
        self._rows = buckets.geometric(1, limits.max_batch, 2)
        most = min(limits.step_tokens, _MAX_GRAPH_TOKENS)
        self._tokens = [*range(64, most, 64), most]
        self._logits = torch.empty(limits.max_batch, vocab_size, device=steps.device)
        shapes = {*map(self._decoding, self._rows), *map(self._mixed, self._tokens)}
        recorder = Recorder()
        # The largest goes first, so that the others fit in the memory that it leaves.
        self._graphs = {each: self._record(recorder, each) for each in sorted(shapes, reverse=True)}

    def __call__(self, chunks: list[Chunk], interrupted: Callable[[], bool] | None) -> Tensor:
        """The next call overwrites the result, whose last rows are padding."""
        tokens = sum([len(chunk.tokens) for chunk in chunks])
        if tokens == len(chunks):
            shape = self._decoding(buckets.fit(self._rows, tokens))
        elif tokens <= self._tokens[-1] and all(chunk.outputs <= 1 for chunk in chunks):
            shape = self._mixed(buckets.fit(self._tokens, tokens))
        else:
            return self._steps(chunks, interrupted)
        inputs, replay = self._graphs[shape]
        # The page table comes last, so only the part of it that is in use is copied.
        given = np.concatenate(self._arrays(chunks, shape))
        inputs[: len(given)].copy_(upload(given, inputs.device))
        replay()
        return self._logits

    def _decoding(self, rows: int) -> _Shape:
        return _Shape(rows, rows, 0)

    def _mixed(self, tokens: int) -> _Shape:
        rows = min(tokens, self._limits.max_batch)
        return _Shape(tokens, rows, tokens // self._steps.blocks.tokens + min(rows, tokens // 2))

    def _arrays(self, chunks: list[Chunk], shape: _Shape) -> list[Ints]:
        *columns, wanted = lay_out(chunks, chunks)
        # A padding token is token 0 at position 0 of the scratch page, and is in no tile.
        assert SCRATCH_PAGE == 0
        columns = [np.pad(column, (0, shape.tokens - len(column))) for column in columns]
        decodes, prefills, table = lay_out_tiles(chunks, self._steps.blocks)
        tiles = with_room_for(decodes, shape.rows), with_room_for(prefills, shape.prefill_tiles)
        return [*columns, np.resize(wanted, shape.rows), *tiles, table]

    def _record(self, recorder: Recorder, shape: _Shape) -> tuple[Tensor, Callable[[], None]]:
        arrays = self._arrays([padding()], shape)
        arrays[-1] = np.zeros(shape.rows * pages_for(self._limits.max_model_len), np.int32)
        inputs = upload(np.concatenate(arrays), self._steps.device)
        parts = list(inputs.split(list(map(len, arrays))))

        def run() -> None:
            self._logits[: shape.rows] = self._steps.run(parts, None)

        return inputs, recorder.record(run)
