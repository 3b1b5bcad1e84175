"""Runs a step as compiled passes of fixed shapes, as XLA needs on a TPU."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from torch import Tensor

from crossdock_backends.worker import buckets
from crossdock_backends.worker.runner import (
    IDLE_ROW,
    MAX_ALTERNATIVES,
    Chunk,
    Floats,
    Ints,
    Limits,
    Picked,
    Picks,
    Sample,
    StepInterruptedError,
)
from crossdock_backends.worker.torch_backend.attention.blocks import (
    BlockAttention,
    blocks_for,
    lay_out_blocks,
)
from crossdock_backends.worker.torch_backend.batch import Batch, lay_out, padding
from crossdock_backends.worker.torch_backend.compiler import Compiled
from crossdock_backends.worker.torch_backend.paged_model import PagedModel
from crossdock_backends.worker.torch_backend.picking import Needs, Picker
from crossdock_backends.worker.torch_backend.transfer import download, upload

_PROMPT_OUTPUTS = 16  # Reading the head's weights costs more than this many rows of logits.


class _Shape(NamedTuple):
    rows: int
    queries: int
    rounds: int


class _Pass(NamedTuple):
    logits: Tensor
    settings: Tensor
    targets: Tensor  # The row of the step that each output is.
    tokens: Tensor


class StaticDecoder:
    """The `Decoder` with static shapes. Decodes share one pass, and each prefill has its own.

    A pass picks by temperature alone. A step that asks for more picks again from the same logits,
    in a small program of its own, so that the model is not compiled for each kind of request.
    """

    def __init__(self, model: PagedModel, limits: Limits) -> None:
        self._model = model
        self._picker = Picker(limits.max_batch, model.vocab_size, model.device)
        self.limits = limits
        self.vocab_size = model.vocab_size
        self.runs_ahead = model.device.type != "cpu"
        self.take_seat = self._picker.take_seat
        self._rows = buckets.geometric(4, max(4, limits.max_batch), 4)
        self._queries = buckets.geometric(32, min(limits.step_tokens, limits.max_model_len), 4)
        self._rounds = buckets.geometric(1, blocks_for(limits.max_model_len), 4)
        self._prompt_outputs = min(_PROMPT_OUTPUTS, self._rows[-1])
        self._forward = Compiled(self._run_and_pick, model.device)
        self._again = Compiled(self._pick, model.device)

    @property
    def compilations(self) -> int:
        return self._forward.compilations + self._again.compilations

    def warm_up(self) -> None:
        self.take_seat(1, np.zeros(self.vocab_size, np.float32), np.zeros(self.vocab_size, np.int8))
        nothing = np.zeros((len(IDLE_ROW), 0), np.float32)
        shapes = [(rows, 1) for rows in self._rows] + [(1, queries) for queries in self._queries]
        every = list(product(shapes, reversed(self._rounds)))
        # Where `kernels` is installed, the first scan changes a global that its own graph guards.
        for (rows, queries), rounds in [*every, every[0]]:
            done = self._pass([], _Shape(rows, queries, rounds), nothing, [])
            for ranks, alternatives in product((0, 1), (None, 1)):
                needs = Needs(ranks=ranks, alternatives=alternatives)
                download(self._pick_again(done, None, [], needs))()

    def launch(self, chunks: list[Chunk], picks: Picks, interrupted: Callable[[], bool]) -> Sample:
        passes = []
        for own, shape, rows in self._plan(chunks):
            if shape.queries > 1 and interrupted():
                raise StepInterruptedError
            passes.append((self._pass(own, shape, picks.table, rows), rows))
        return partial(self._sample, passes, picks)

    def _sample(self, passes: list[tuple[_Pass, list[int]]], picks: Picks) -> Callable[[], Picked]:
        needs = Needs.of(picks, self.vocab_size)
        plain = picks.masks is None and needs._replace(draws=False) == Needs()
        waits = [
            download([done.tokens] if plain else self._pick_again(done, picks.masks, rows, needs))
            for done, rows in passes
        ]

        def wait() -> Picked:
            # Padding is cut on the host, because on the device each length would be a new shape.
            counts = [len(rows) for _, rows in passes]
            order = np.argsort([row for _, rows in passes for row in rows])
            fields = zip(*(each() for each in waits), strict=True)
            cut = ([it[:n] for it, n in zip(parts, counts, strict=True)] for parts in fields)
            return Picked(*[np.concatenate(parts)[order] for parts in cut])

        return wait

    def _plan(self, chunks: list[Chunk]) -> list[tuple[list[Chunk], _Shape, list[int]]]:
        """Each pass's chunks, its shape, and the rows of the step that it gives."""
        single_rows: list[int] = []
        singles, passes, row = [], [], 0
        for chunk in chunks:
            if len(chunk.tokens) == 1:
                singles.append(chunk)
                single_rows += range(row, row := row + chunk.outputs)
                continue
            for piece in _pieces(chunk, self._prompt_outputs):
                shape = self._shape([piece], 1, buckets.fit(self._queries, len(piece.tokens)))
                passes.append(([piece], shape, list(range(row, row := row + piece.outputs))))
        if singles:
            shape = self._shape(singles, buckets.fit(self._rows, len(singles)), 1)
            passes.insert(0, (singles, shape, single_rows))
        return passes

    def _shape(self, chunks: list[Chunk], rows: int, queries: int) -> _Shape:
        blocks = sum(blocks_for(chunk.end) for chunk in chunks)
        return _Shape(rows, queries, buckets.fit(self._rounds, -(-blocks // rows)))

    def _pass(self, chunks: list[Chunk], shape: _Shape, settings: Floats, rows: list[int]) -> _Pass:
        outputs = shape.rows if shape.rows > 1 else self._prompt_outputs
        spare = shape.rows * shape.queries - sum(len(chunk.tokens) for chunk in chunks)
        *columns, wanted = lay_out(chunks, chunks + [padding()] * spare)
        own = np.array([IDLE_ROW] * outputs, np.float32).T.copy()
        own[:, : len(rows)] = settings[:, rows]
        targets = np.full(outputs, len(self._picker.last) - 1, np.int32)
        targets[: len(rows)] = rows
        blocks = lay_out_blocks(chunks, shape.rounds, shape.rows)
        arrays = np.stack(columns), np.resize(wanted, outputs), blocks, own, targets
        inputs = [upload(array, self._model.device) for array in arrays]
        logits, tokens = self._forward(*inputs)
        return _Pass(logits, inputs[3], inputs[4], tokens)

    def _pick_again(
        self, done: _Pass, masks: Ints | None, rows: list[int], needs: Needs
    ) -> list[Tensor]:
        own = np.full((len(done.logits), -(-self.vocab_size // 32)), -1, np.int32)
        if masks is not None:
            own[: len(rows)] = masks[rows]
        alternatives = None if needs.alternatives is None else MAX_ALTERNATIVES
        needs = Needs(True, True, self.vocab_size if needs.ranks else 0, alternatives, True)
        allowed = upload(own, self._model.device)
        picked: list[Tensor] = self._again(done.logits, done.settings, done.targets, allowed, needs)
        return picked

    def _run_and_pick(
        self, columns: Tensor, wanted: Tensor, blocks: Tensor, settings: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        batch = Batch(columns[0], columns[1], columns[2], columns[3], wanted)
        attention = BlockAttention(blocks, batch.positions)
        logits = self._model.logits(batch, self._picker.last, attention)
        return logits, self._pick(logits, settings, targets, None, Needs(draws=True))[0]

    def _pick(
        self, logits: Tensor, settings: Tensor, targets: Tensor, masks: Tensor | None, needs: Needs
    ) -> list[Tensor]:
        picked = self._picker.pick(logits, settings, masks, needs)
        self._picker.last.index_put_((targets,), picked[0])
        return picked


def _pieces(chunk: Chunk, max_outputs: int) -> Iterator[Chunk]:
    done, silent = 0, len(chunk.tokens) - chunk.outputs
    while done < len(chunk.tokens):
        first = max(done, silent)
        end = min(first + max_outputs, len(chunk.tokens))
        yield Chunk(chunk.tokens[done:end], chunk.start + done, chunk.pages, end - first)
        done = end
