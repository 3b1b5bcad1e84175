"""Sampling on the device. Each costly part runs only if a row asks for it, and nothing sorts."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from crossdock_backends.worker.runner import IN_ANSWER, LOWEST_LOGPROB, MAX_ALTERNATIVES, Rows

_BLOCK = 256  # A search along a whole vocabulary is slow, so a pick first finds its block.
_BITS = 30  # The bits of a float32 from 0 to 1. Read as an integer, they sort as the float does.


class Seats(NamedTuple):
    """The logit offsets and seen tokens of each sequence that has penalties or a bias."""

    offsets: Array  # [seats, vocabulary]
    seen: Array


class Results(NamedTuple):
    """The fields of `Picked`, while they are on the device."""

    tokens: Array
    logprobs: Array
    top_tokens: Array
    top_logprobs: Array

    @classmethod
    def blank(cls, rows: int, vocab_size: int) -> "Results":
        top = rows, min(MAX_ALTERNATIVES, vocab_size)
        return cls(
            jnp.zeros(rows, jnp.int32), jnp.zeros(rows), jnp.zeros(top, jnp.int32), jnp.zeros(top)
        )


@jax.jit  # So that steps of many sizes share one trace.
def pick(
    logits: Array,
    rows: Rows[Array],
    masks: Array,
    mask_of_row: Array,
    alternatives: Array,
    seats: Seats,
) -> tuple[Seats, Results]:
    """A row has -1 in `mask_of_row` if it has no mask, and in `alternatives` for no score."""
    rows = rows._replace(seat=rows.seat.astype(jnp.int32), given=rows.given.astype(jnp.int32))
    adjusted = lax.cond(
        ((rows.seat > 0) | (mask_of_row >= 0)).any(),
        lambda: _allowed(_penalized(logits, rows, seats), masks, mask_of_row),
        lambda: logits,
    )
    tokens = lax.cond((rows.temperature > 0).any(), _draw, _likeliest, adjusted, rows)
    tokens = jnp.where(rows.given >= 0, rows.given, tokens)

    place = rows.seat, tokens
    is_repeat = seats.seen[place] == IN_ANSWER
    penalty = rows.frequency_penalty + jnp.where(is_repeat, 0, rows.presence_penalty)
    # The second write waits for the first's read of `seen`. Otherwise XLA copies the whole table.
    mark = jnp.where(jnp.isnan(penalty), 0, IN_ANSWER).astype(seats.seen.dtype)
    seats = Seats(seats.offsets.at[place].add(-penalty), seats.seen.at[place].set(mark))

    blank = Results.blank(*logits.shape)
    scores = lax.cond(
        (alternatives >= 0).any(),
        lambda: _scores(logits, tokens, alternatives, blank),
        lambda: blank,
    )
    # XLA's maximum may pass over a NaN, but its sum does not.
    sound = jnp.isfinite(logits.max(axis=1)) & ~jnp.isnan(logits.sum(axis=1))
    return seats, scores._replace(tokens=jnp.where(sound, tokens, -1))


def _penalized(logits: Array, rows: Rows[Array], seats: Seats) -> Array:
    scale = jnp.where(seats.seen[rows.seat] > 0, rows.repetition_penalty[:, None], 1)
    return jnp.where(logits > 0, logits / scale, logits * scale) + seats.offsets[rows.seat]


def _allowed(logits: Array, masks: Array, chosen: Array) -> Array:
    words = jnp.where(chosen[:, None] >= 0, masks[chosen], -1)
    bits = (words[:, :, None] >> jnp.arange(32)) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]], logits, -jnp.inf)


def _likeliest(logits: Array, rows: Rows[Array]) -> Array:
    blocks = _in_blocks(logits, -jnp.inf)
    block = blocks.max(axis=2).argmax(axis=1)
    return block * blocks.shape[2] + blocks[jnp.arange(len(blocks)), block].argmax(axis=1)


def _in_blocks(values: Array, filler: float) -> Array:
    size = max(math.gcd(values.shape[1], _BLOCK), 32)  # Padding is a copy, so it is avoided.
    padded = jnp.pad(values, ((0, 0), (0, -values.shape[1] % size)), constant_values=filler)
    return padded.reshape(len(values), -1, size)


def _draw(logits: Array, rows: Rows[Array]) -> Array:
    warm = rows.temperature > 0
    shifted = logits - logits.max(axis=1, keepdims=True)
    weights = jnp.exp(shifted / jnp.where(warm, rows.temperature, 1)[:, None])
    weights = jnp.where(weights >= rows.min_p[:, None], weights, 0)
    # A greedy row keeps only its peak, and its draw of 0 takes the first of a tie.
    weights = jnp.where(warm[:, None], weights, shifted == 0)
    floor = lax.cond(
        ((rows.top_k > 0) | (rows.top_p < 1)).any(),
        lambda: _least_kept(weights, rows),
        lambda: jnp.zeros(len(logits)),
    )
    blocks = _in_blocks(jnp.where(weights >= floor[:, None], weights, 0), 0)
    sums = blocks.sum(axis=2)
    block, rest = _passing(sums, jnp.where(warm, rows.draw, 0) * sums.sum(axis=1))
    within, _ = _passing(blocks[jnp.arange(len(blocks)), block], rest)
    return block * blocks.shape[2] + within


def _passing(weights: Array, target: Array) -> tuple[Array, Array]:
    """Where the running sum passes the target, and how much of the target is left there.

    However the sums round, the place has a weight: a forbidden token is never drawn.
    """
    totals = weights.cumsum(axis=1)
    places = jnp.arange(weights.shape[1])
    last = jnp.where(weights > 0, places, 0).max(axis=1, keepdims=True)
    place = jnp.where((weights > 0) & (totals > target[:, None]), places, last).min(axis=1)
    return place, target - (totals - weights)[jnp.arange(len(weights)), place]


def _least_kept(weights: Array, rows: Rows[Array]) -> Array:
    def reaching(floor: Array, values: Array | float) -> Array:
        return jnp.where(weights >= floor[:, None], values, 0).sum(axis=1)

    by_count = _highest(rows.top_k > 0, lambda floor: reaching(floor, 1.0) >= rows.top_k)
    ties = jnp.where(rows.top_k > 0, reaching(by_count, 1.0) - rows.top_k, 0)
    wanted = rows.top_p * (reaching(by_count, weights) - ties * by_count)
    by_mass = _highest(rows.top_p < 1, lambda floor: reaching(floor, weights) >= wanted)
    return jnp.maximum(by_count, by_mass)


def _highest(asked: Array, suffices: Callable[[Array], Array]) -> Array:
    """For each row that asked, the highest floor up to 1 that suffices, found bit by bit."""

    def refine(turn: Array, floor: Array) -> Array:
        bits = lax.bitcast_convert_type(floor, jnp.int32) | (1 << (_BITS - 1 - turn))
        higher = lax.bitcast_convert_type(bits, jnp.float32)
        return jnp.where(asked & (higher <= 1) & suffices(higher), higher, floor)

    floor: Array = lax.fori_loop(0, asked.any() * _BITS, refine, jnp.zeros(len(asked)))
    return floor


def _scores(logits: Array, tokens: Array, alternatives: Array, blank: Results) -> Results:
    peak = logits.max(axis=1, keepdims=True)
    total = jnp.log(jnp.exp(logits - peak).sum(axis=1, keepdims=True))
    top, top_tokens = lax.cond(
        (alternatives > 0).any(),
        lambda: tuple(lax.top_k(logits, blank.top_tokens.shape[1])),
        lambda: (blank.top_logprobs, blank.top_tokens),
    )
    own = jnp.take_along_axis(logits, tokens[:, None], axis=1)
    own, top = (jnp.maximum(each - peak - total, LOWEST_LOGPROB) for each in (own, top))
    return Results(tokens, own[:, 0], top_tokens, top)
