"""Runs a step as a few compiled passes of fixed shapes, as XLA needs on a TPU."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from crossdock_backends.worker import buckets
from crossdock_backends.worker.runner import Chunk, Floats, Limits, StepInterruptedError, pages_for
from crossdock_backends.worker.torch_backend.batch import Batch, Group, lay_out
from crossdock_backends.worker.torch_backend.compiler import Compiled
from crossdock_backends.worker.torch_backend.paged_model import PagedModel


class StaticDecoder:
    """All single tokens share one pass, and each prompt chunk has its own."""

    def __init__(self, model: PagedModel, limits: Limits) -> None:
        self._model = model
        self.limits = limits
        self._rows = buckets.geometric(4, limits.max_batch, 4)
        self._queries = buckets.geometric(32, min(limits.step_tokens, limits.max_model_len), 4)
        self._pages = buckets.geometric(16, pages_for(limits.max_model_len), 4)
        self._compiled = Compiled(self._forward, model.device)

    @property
    def compilations(self) -> int:
        return self._compiled.compilations

    def warm_up(self) -> None:
        shapes = [(rows, 1) for rows in self._rows] + [(1, queries) for queries in self._queries]
        for pages in self._pages:
            for rows, queries in shapes:
                for logits in self._pass(Group([], rows, queries, pages), 0):
                    logits.cpu()

    def run(self, chunks: list[Chunk], interrupted: Callable[[], bool]) -> list[Floats]:
        found: dict[int, Floats] = {}
        if singles := [chunk for chunk in chunks if len(chunk.tokens) == 1]:
            rows = buckets.fit(self._rows, len(singles))
            every, _ = self._pass(Group(singles, rows, 1, self._fit_pages(singles)), 0)
            logits = every.cpu().numpy()
            found = {id(it): logits[row : row + it.outputs] for row, it in enumerate(singles)}
        for chunk in chunks:
            if len(chunk.tokens) > 1:
                if interrupted():
                    raise StepInterruptedError
                found[id(chunk)] = self._read_prompt(chunk)
        return [found[id(chunk)] for chunk in chunks]

    def _read_prompt(self, chunk: Chunk) -> Floats:
        size = len(chunk.tokens)
        group = Group([chunk], 1, buckets.fit(self._queries, size), self._fit_pages([chunk]))
        every, last = self._pass(group, size - 1)
        # Slicing happens on the host, because on the device each length would be a new shape.
        if chunk.outputs > 1:
            return np.asarray(every.cpu())[size - chunk.outputs : size]
        return np.asarray(last.cpu())[: chunk.outputs]

    def _fit_pages(self, chunks: list[Chunk]) -> int:
        return buckets.fit(self._pages, pages_for(max(chunk.end for chunk in chunks)))

    def _pass(self, group: Group, last: int) -> tuple[Tensor, Tensor]:
        device = self._model.device
        every, one = self._compiled(lay_out([group], device), torch.tensor([last], device=device))
        return every, one

    def _forward(self, batch: Batch, last: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._model.logits(batch, 0)
        return logits, logits.index_select(0, last)
