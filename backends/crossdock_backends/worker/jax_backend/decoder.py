"""Runs steps of a Llama model, padded to a few token counts that are compiled at warm-up."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import jax
import numpy as np
from jax import Array

from crossdock_backends.worker import buckets
from crossdock_backends.worker.jax_backend.attention import Cache
from crossdock_backends.worker.jax_backend.compilations import CompilationCounter
from crossdock_backends.worker.jax_backend.llama import Layer, Llama
from crossdock_backends.worker.jax_backend.tiles import TileShape
from crossdock_backends.worker.runner import (
    PAGE_TOKENS,
    SCRATCH_PAGE,
    Chunk,
    Floats,
    Limits,
    StepInterruptedError,
)


class JaxDecoder:
    def __init__(self, model: Llama, limits: Limits, device: Any) -> None:
        self._model = model
        self.limits = limits
        self._device = device
        self._counter = CompilationCounter()
        on_cpu = device.platform == "cpu"
        # A CPU wants a round to fit in its cache; an accelerator wants few, large rounds.
        self._single_tiles = TileShape(1, 4, 16) if on_cpu else TileShape(1, 16, 64)
        self._prompt_tiles = TileShape(32, 8, 2) if on_cpu else TileShape(128, 32, 4)
        self._token_counts = _token_counts(limits.step_tokens)
        self._head_rows = buckets.geometric(4, max(limits.max_batch, 32), 2)

        # XLA's CPU back end would widen a whole 16-bit float cache to write one row of it.
        storage = np.dtype(np.uint16) if on_cpu and model.dtype.itemsize == 2 else model.dtype
        shape = model.kv_heads, (limits.kv_pages + 1) * PAGE_TOKENS, model.head_size
        self._caches = [
            Cache(*(jax.numpy.zeros(shape, storage, device=device) for _ in Cache._fields))
            for _ in model.layers
        ]
        self._layer = jax.jit(self._run_layer, donate_argnames="cache")
        self._head = jax.jit(model.run_head)

    @property
    def compilations(self) -> int:
        return self._counter.count

    def warm_up(self) -> None:
        for count in self._token_counts:
            hidden, *inputs = self._inputs([], count)
            self._caches[0], _ = self._layer(
                self._model.layers[0], self._caches[0], hidden, *inputs
            )
        for rows in self._head_rows:
            self._logits(np.zeros((rows, hidden.shape[1]), np.float32))

    def run(self, chunks: list[Chunk], interrupted: Callable[[], bool]) -> list[Floats]:
        ends = list(accumulate(len(chunk.tokens) for chunk in chunks))
        hidden, *inputs = self._inputs(chunks, buckets.fit(self._token_counts, ends[-1]))
        for index, layer in enumerate(self._model.layers):
            previous = hidden
            self._caches[index], hidden = self._layer(layer, self._caches[index], hidden, *inputs)
            # Staying one layer ahead keeps the device busy and the step interruptible.
            previous.block_until_ready()
            if interrupted():
                raise StepInterruptedError
        wanted = [
            row
            for chunk, end in zip(chunks, ends, strict=True)
            for row in range(end - chunk.outputs, end)
        ]
        logits = self._logits(np.asarray(hidden)[wanted])
        return np.split(logits, list(accumulate(chunk.outputs for chunk in chunks))[:-1])

    def _inputs(self, chunks: list[Chunk], count: int) -> list[Any]:
        tokens, positions = np.zeros((2, count), np.int32)
        slots = np.full(count, SCRATCH_PAGE * PAGE_TOKENS, np.int32)
        singles: list[tuple[int, Chunk]] = []
        prompts: list[tuple[int, Chunk]] = []
        place = 0
        for chunk in chunks:
            own = slice(place, place + len(chunk.tokens))
            tokens[own], slots[own] = chunk.tokens, chunk.slots()
            positions[own] = range(chunk.start, chunk.end)
            (singles if len(chunk.tokens) == 1 else prompts).append((place, chunk))
            place = own.stop
        inputs = [
            self._model.embedding[tokens].astype(np.float32),
            self._model.rope.at(positions),
            slots,
            self._single_tiles.cut(singles, self.limits),
            self._prompt_tiles.cut(prompts, self.limits),
        ]
        return list(jax.device_put(inputs, self._device))

    def _run_layer(
        self,
        layer: Layer,
        cache: Cache,
        hidden: Array,
        rotation: Array,
        slots: Array,
        singles: tuple[Array, Array],
        prompts: tuple[Array, Array],
    ) -> tuple[Cache, Array]:
        work = [(self._single_tiles, *singles), (self._prompt_tiles, *prompts)]
        return self._model.run_layer(layer, cache, hidden, rotation, slots, work)

    def _logits(self, hidden: Floats) -> Floats:
        most = self._head_rows[-1]
        pieces = []
        for start in range(0, len(hidden), most):
            rows = hidden[start : start + most]
            padded = np.zeros((buckets.fit(self._head_rows, len(rows)), rows.shape[1]), np.float32)
            padded[: len(rows)] = rows
            pieces.append(np.asarray(self._head(self._model.head, padded))[: len(rows)])
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate(pieces) if pieces else np.empty((0, 0), np.float32)


def _token_counts(step_tokens: int) -> list[int]:
    """Doubling while reading the weights is the cost, and in finer steps once tokens are."""
    doubling = buckets.geometric(4, step_tokens, 2)
    between = [size * 3 // 2 for size in doubling if 32 <= size < step_tokens * 2 // 3]
    return sorted({*doubling, *between})
