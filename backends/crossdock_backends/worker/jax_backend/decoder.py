"""Launches steps of a Llama model, padded to a few token counts that are compiled at warm-up."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from crossdock_backends.worker import buckets
from crossdock_backends.worker.jax_backend.compilations import CompilationCounter
from crossdock_backends.worker.jax_backend.parameters import Parameters
from crossdock_backends.worker.jax_backend.picking import Results, Seats
from crossdock_backends.worker.jax_backend.step import Batch, Step
from crossdock_backends.worker.runner import (
    Chunk,
    Floats,
    Picked,
    Picks,
    Sample,
    Seen,
    StepInterruptedError,
)

_COMPILERS = 4
WHOLE_STEP_TOKENS = 256
"""On an accelerator, a step of up to this many tokens is never split into legs."""


class JaxDecoder:
    """The `Decoder` for JAX."""

    runs_ahead = True

    def __init__(self, step: Step, parameters: Parameters, *, on_cpu: bool) -> None:
        self._step, self._parameters = step, parameters
        self.limits, self.vocab_size = step.limits, step.model.vocab_size
        self._counter = CompilationCounter()
        # Each leg (a range of layers) of a long step costs about as much as this many whole tokens.
        self._leg_tokens = 8 if on_cpu else WHOLE_STEP_TOKENS
        self._token_counts = token_counts(self.limits.step_tokens)
        self._shapes = {count: step.shapes(parameters, count) for count in self._token_counts}
        self._programs: dict[int, Any] = {}
        self._blanks = {
            count: _zeros((shapes.masks, shapes.hidden)) for count, shapes in self._shapes.items()
        }
        shapes = self._shapes[self.limits.step_tokens]
        self._state, self._picked = _zeros((shapes.state, shapes.picked))
        self._seat = jax.jit(_seated, donate_argnums=0, out_shardings=shapes.picked.sharding)

    @property
    def compilations(self) -> int:
        return self._counter.count

    def warm_up(self) -> None:
        with ThreadPoolExecutor(_COMPILERS) as compilers:
            compiling = {
                count: compilers.submit(self._step.program(shapes).lower(*shapes).compile)
                for count, shapes in self._shapes.items()
            }
        self._programs = {count: each.result() for count, each in compiling.items()}
        self.take_seat(0, np.zeros(self.vocab_size, np.float32), np.zeros(self.vocab_size, np.int8))
        for count, (masks, hidden) in self._blanks.items():
            self._call(self._step.batch([], None, count), masks, hidden, (0, 1, 0))
        jax.block_until_ready(self._state)

    def take_seat(self, seat: int, offsets: Floats, seen: Seen) -> None:
        seats = self._seat(self._state.seats, np.int32(seat), offsets, seen)
        self._state = self._state._replace(seats=seats)

    def launch(self, chunks: list[Chunk], picks: Picks, interrupted: Callable[[], bool]) -> Sample:
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        count, layers = buckets.fit(self._token_counts, tokens), self._step.model.layers
        batch = self._step.batch(chunks, picks, count)
        masks, hidden = self._blanks[count]
        # A running program cannot be interrupted, so a long prefill step runs in several legs.
        stride = layers if tokens == len(chunks) else -(-layers * self._leg_tokens // count)
        if stride >= layers and picks.masks is None:
            if interrupted():
                raise StepInterruptedError
            wait = self._finish(batch, masks, hidden, 0, picks)
            return lambda: wait
        batch = jax.device_put(batch, hidden.sharding)
        begun, _ = self._call(batch, masks, hidden, (0, min(stride, layers), 0))

        # The later legs block the host, so they wait until the previous step's tokens are out.
        def sample() -> Callable[[], Picked]:
            hidden, first = begun, min(stride, layers)
            while first + stride < layers and not interrupted():
                before = hidden
                hidden, _ = self._call(batch, masks, hidden, (first, first := first + stride, 0))
                before.block_until_ready()  # Staying one leg ahead keeps the device busy.
            if first < layers and interrupted():
                raise StepInterruptedError
            return self._finish(batch, masks, hidden, first, picks)

        return sample

    def _finish(
        self, batch: Batch, masks: Any, hidden: Array, first: int, picks: Picks
    ) -> Callable[[], Picked]:
        """Launches the layers from `first` on, if any are left, and the sampling."""
        rows = picks.table.shape[1]
        if picks.masks is not None:
            own = picks.masks[picks.rows.given < 0]
            masks = np.pad(own, ((0, len(masks) - len(own)), (0, 0)))
        _, results = self._call(batch, masks, hidden, (first, self._step.model.layers, rows))
        self._picked = results.tokens
        wanted = results[: 1 if picks.alternatives is None else 4 if picks.alternatives else 2]
        for each in wanted:
            each.copy_to_host_async()
        return lambda: Picked(*(np.asarray(each)[:rows] for each in wanted))

    def _call(
        self, batch: Batch, masks: Any, hidden: Array, extent: tuple[int, int, int]
    ) -> tuple[Array, Results]:
        self._state, hidden, results = self._programs[len(hidden)](
            self._parameters,
            self._state,
            batch,
            masks,
            self._picked,
            hidden,
            np.array(extent, np.int32),
        )
        return hidden, results


def token_counts(step_tokens: int) -> list[int]:
    """The token buckets.

    They double while a step is memory-bound, and are finer once it is compute-bound.
    """
    doubling = buckets.geometric(4, step_tokens, 2)
    between = [size * 3 // 2 for size in doubling if 32 <= size < step_tokens * 2 // 3]
    return sorted({*doubling, *between})


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda it: jnp.zeros(it.shape, it.dtype, device=it.sharding), shapes)


def _seated(seats: Seats, seat: Array, offsets: Array, seen: Array) -> Seats:
    return Seats(seats.offsets.at[seat].set(offsets), seats.seen.at[seat].set(seen))
