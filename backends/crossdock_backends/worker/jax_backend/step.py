"""A step as one program: the embedding, a loop over the layers, and the picking."""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as Split

from crossdock_backends.worker.jax_backend.attention import PlainAttention
from crossdock_backends.worker.jax_backend.kernel_attention import KernelAttention
from crossdock_backends.worker.jax_backend.llama import Llama
from crossdock_backends.worker.jax_backend.parameters import CHIP, Parameters
from crossdock_backends.worker.jax_backend.picking import Results, Seats, pick
from crossdock_backends.worker.runner import (
    IDLE_ROW,
    PAGE_TOKENS,
    SCORED_TOKENS_PER_STEP,
    SCRATCH_PAGE,
    Chunk,
    Limits,
    Picks,
    Rows,
)

Attention = PlainAttention | KernelAttention


class State(NamedTuple):
    """The device arrays that each step updates in place."""

    cache: Array
    seats: Seats


class Batch(NamedTuple):
    """The inputs that the host prepares for one step."""

    tokens: Any  # [3, tokens]: ids, positions and slots.
    plan: Any  # The attention implementation's own plan.
    rows: Any  # The table of `Picks`, and then each row's place in the step, mask and alternatives.


class Arguments(NamedTuple):
    """All inputs of the step's program."""

    parameters: Parameters
    state: State
    batch: Batch
    masks: Any
    picked: Any  # The tokens of the step before.
    hidden: Any  # Read only when the first layer is not 0.
    extent: Any  # The first layer, the layer to stop before, and the rows to pick.


class Step:
    """The builder of a step's inputs, and the program that runs on them."""

    def __init__(
        self,
        model: Llama,
        attention: Attention,
        limits: Limits,
        mesh: Any,
        unrolled_tokens: int = 0,
    ) -> None:
        """A step of up to `unrolled_tokens` runs all of its layers or none."""
        self.model, self.limits, self.mesh = model, limits, mesh
        self._attention, self._unrolled_tokens = attention, unrolled_tokens

    def batch(self, chunks: list[Chunk], picks: Picks | None, count: int) -> Batch:
        """The host's inputs for a step, padded to `count` tokens."""
        tokens = np.zeros((3, count), np.int32)
        tokens[2] = SCRATCH_PAGE * PAGE_TOKENS
        ends = list(accumulate(len(chunk.tokens) for chunk in chunks))
        tokens[:, : ends[-1] if ends else 0] = (
            [token for chunk in chunks for token in chunk.tokens],
            [position for chunk in chunks for position in range(chunk.start, chunk.end)],
            [slot for chunk in chunks for slot in chunk.slots()],
        )
        rows = np.array([[*IDLE_ROW, 0, -1, -1]], np.float32).T.repeat(self._most_rows(count), 1)
        if picks is not None:
            is_drawn = picks.rows.given < 0
            rows[:-3, : len(is_drawn)] = picks.table
            places, mask_of_row, alternatives = rows[-3:, : len(is_drawn)]
            places[:] = [
                place
                for chunk, end in zip(chunks, ends, strict=True)
                for place in range(end - chunk.outputs, end)
            ]
            if picks.masks is not None:
                mask_of_row[is_drawn] = range(is_drawn.sum())
            if picks.alternatives is not None:
                alternatives[:] = picks.alternatives
        return Batch(tokens, self._attention.plan(chunks, count, self.limits), rows)

    def shapes(self, parameters: Parameters, count: int) -> Arguments:
        model, limits = self.model, self.limits

        def shaped(shape: tuple[int, ...], dtype: Any, *split: str) -> Any:
            sharding = NamedSharding(self.mesh, Split(*split))
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

        first, *rest = self._attention.cache_shape(limits.kv_pages + 1)
        seats = limits.max_batch + 1, model.vocab_size
        return Arguments(
            parameters,
            State(
                shaped((model.shares * first, *rest), self._attention.cache_dtype, CHIP),
                Seats(shaped(seats, np.float32), shaped(seats, np.int8)),
            ),
            jax.tree.map(lambda each: shaped(each.shape, each.dtype), self.batch([], None, count)),
            masks=shaped((min(count, limits.max_batch), -(-model.vocab_size // 32)), np.int32),
            picked=shaped((self._most_rows(limits.step_tokens),), np.int32),
            hidden=shaped((count, model.width), np.float32),
            extent=shaped((3,), np.int32),
        )

    def program(self, shapes: Arguments) -> Any:
        """From `Arguments` to the state, the hidden states and the `Results`."""
        splits = jax.tree.map(lambda each: each.sharding.spec, shapes)
        on_each_device = jax.shard_map(
            self._run,
            mesh=self.mesh,
            in_specs=tuple(splits),
            out_specs=(splits.state, Split(), Split()),
            check_vma=False,
        )
        return jax.jit(on_each_device, donate_argnums=Arguments._fields.index("state"))

    def _run(
        self,
        own: Parameters,
        state: State,
        batch: Batch,
        masks: Array,
        picked: Array,
        hidden: Array,
        extent: Array,
    ) -> tuple[State, Array, Results]:
        model = self.model
        ids, positions, slots = batch.tokens
        first, stop, outputs = extent
        ids = jnp.where(ids < 0, picked[~ids], ids)
        hidden = jnp.where(first == 0, own.embedding[ids], hidden)
        rotation = model.rope.at(positions)
        attention = jax.jit(self._attention.attend)  # Unrolled layers then share one trace.

        def run_layer(layer: Any, carried: tuple[Array, Array]) -> tuple[Array, Array]:
            attend = partial(attention, carried[0], batch.plan, slots, layer)
            return model.run_layer(own, layer, carried[1], rotation, attend)

        def run_all(_: Array, carried: tuple[Array, Array]) -> tuple[Array, Array]:
            for layer in range(model.layers):
                carried = run_layer(np.int32(layer), carried)
            return carried

        # A GPU waits for the host at each turn of a loop and at each choice of a layer's weights.
        # A loop of one turn updates the cache in place, which a conditional might not.
        if len(ids) <= self._unrolled_tokens:
            turns = (first < stop).astype(jnp.int32)
            cache, hidden = lax.fori_loop(0, turns, run_all, (state.cache, hidden))
        else:
            cache, hidden = lax.fori_loop(first, stop, run_layer, (state.cache, hidden))
        together = self._rows_together(len(ids))

        def pick_some(turn: Array, carried: tuple[Seats, Results]) -> tuple[Seats, Results]:
            table = lax.dynamic_slice_in_dim(batch.rows, turn * together, together, 1)
            rows, (places, mask_of_row, alternatives) = Rows(*table[:-3]), table[-3:].astype(int)
            logits = model.logits(own, hidden[places])
            seats, some = pick(logits, rows, masks, mask_of_row, alternatives, carried[0])
            insert = partial(lax.dynamic_update_slice_in_dim, start_index=turn * together, axis=0)
            return seats, jax.tree.map(insert, carried[1], some)

        # Only `tokens` has one size in every step, for the next step to read.
        results = Results.blank(batch.rows.shape[1], model.vocab_size)
        results = results._replace(tokens=jnp.zeros_like(picked))
        seats, results = lax.fori_loop(
            0, -(-outputs // together), pick_some, (state.seats, results)
        )
        return State(cache, seats), hidden, results

    def _rows_together(self, count: int) -> int:
        return min(count, self.limits.max_batch)

    def _most_rows(self, count: int) -> int:
        rows = min(count, self.limits.max_batch + SCORED_TOKENS_PER_STEP)
        return rows + -rows % self._rows_together(count)
