"""Decode steps as CUDA graphs, so that the host starts one graph and not a thousand kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crossdock_backends.worker import buckets
from crossdock_backends.worker.runner import PAGE_TOKENS, Chunk, Ints, Limits, pages_for
from crossdock_backends.worker.torch_backend.attention.flash import (
    FlashCall,
    FlashPages,
    lay_out_spans,
    pages_in_use,
)
from crossdock_backends.worker.torch_backend.batch import Batch, lay_out, padding
from crossdock_backends.worker.torch_backend.paged_model import PagedModel
from crossdock_backends.worker.torch_backend.transfer import upload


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


class DecodeGraphs:
    """One graph for each bucket of rows and of pages in use."""

    def __init__(self, model: PagedModel, limits: Limits, last: Tensor, bounds: FlashPages) -> None:
        self._model = model
        self._last = last
        self._longest = limits.max_model_len
        self._rows = buckets.geometric(1, limits.max_batch, 2)
        self._pages = {
            rows: buckets.geometric(
                max(bounds.min_per_graph, rows),
                min(rows * pages_for(self._longest), bounds.max_per_call),
                2,
            )
            for rows in self._rows
        }
        self._logits = torch.empty(limits.max_batch, model.vocab_size, device=model.device)
        recorder = Recorder()
        # The largest goes first, so that the others fit in the memory that it leaves.
        self._graphs = {
            (rows, pages): self._record(recorder, rows, pages)
            for rows in reversed(self._rows)
            for pages in reversed(self._pages[rows])
        }

    def hold(self, chunks: list[Chunk]) -> bool:
        rows, pages = self._needed(chunks)
        return pages <= self._pages[rows][-1] and all(len(it.tokens) == 1 for it in chunks)

    def logits(self, chunks: list[Chunk]) -> Tensor:
        """Replays a graph. The next call overwrites the result, whose last rows are padding."""
        rows, pages = self._needed(chunks)
        pages = buckets.fit(self._pages[rows], pages)
        inputs, replay = self._graphs[rows, pages]
        inputs.copy_(upload(np.concatenate(_arrays(chunks, rows, pages)), inputs.device))
        replay()
        return self._logits

    def _needed(self, chunks: list[Chunk]) -> tuple[int, int]:
        rows = buckets.fit(self._rows, len(chunks))
        return rows, pages_in_use(chunks) + rows - len(chunks)

    def _record(
        self, recorder: Recorder, rows: int, pages: int
    ) -> tuple[Tensor, Callable[[], None]]:
        arrays = _arrays([], rows, pages)
        inputs = upload(np.concatenate(arrays), self._model.device)
        parts = inputs.split(list(map(len, arrays)))
        batch = Batch(*parts[: len(Batch._fields)])
        attention = FlashCall(1, min(self._longest, pages * PAGE_TOKENS), *parts[len(batch) :])

        def run() -> None:
            self._logits[:rows] = self._model.logits(batch, self._last, attention)

        return inputs, recorder.record(run)


def _arrays(chunks: list[Chunk], rows: int, pages: int) -> list[Ints]:
    padded = chunks + [padding()] * (rows - len(chunks))
    *columns, wanted = lay_out(chunks, padded)
    return [*columns, np.resize(wanted, rows), *lay_out_spans(padded, pages)]
