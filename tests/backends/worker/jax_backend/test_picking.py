import numpy as np
import pytest

from backends.worker.host_picker import HostPicker
from crossdock_backends.worker.jax_backend.picking import Seats, pick
from crossdock_backends.worker.runner import Picks, Rows

ROWS, VOCABULARY = 6, 700


def random_picks(chance) -> Picks:
    """Each feature is absent from some batches, so that every branch runs."""

    def column(dtype, idle, *others):
        return chance.choice([idle, *others][: chance.choice([1, 9, 9])], ROWS).astype(dtype)

    given = column(np.int32, -1, -1, -1, 5)
    seat = np.arange(1, ROWS + 1, dtype=np.int32) * column(np.int32, 0, 1) * (given < 0)
    masks = chance.integers(-(2**31), 2**31, (ROWS, -(-VOCABULARY // 32)), np.int32)
    rows = Rows(
        column(np.float32, 0, 0.3, 1, 2),
        column(np.int32, 0, 1, 7, 300, 9999),
        column(np.float32, 1, 0, 0.37, 0.93),
        chance.random(ROWS, np.float32),
        seat,
        column(np.float32, 0, 0.5, -1) * (seat > 0).astype(np.float32),
        column(np.float32, 0, 2) * (seat > 0).astype(np.float32),
        given,
        np.where(seat > 0, column(np.float32, 1, 0.5, 2), np.float32(1)),
        column(np.float32, 0, 0.07, 1),
    )
    masks = masks if chance.random() < 0.4 else None
    return Picks(np.array(rows, np.float32), masks, [None, 0, 20][chance.integers(3)])


def on_device(logits, picks, seats):
    masked = picks.masks is not None
    mask_of_row = np.arange(ROWS) if masked else np.full(ROWS, -1)
    alternatives = np.full(ROWS, -1 if picks.alternatives is None else picks.alternatives)
    masks = picks.masks if masked else np.zeros((ROWS, -(-VOCABULARY // 32)), np.int32)
    return pick(logits, picks.rows, masks, mask_of_row, alternatives, seats)


def empty_seats():
    return Seats(*(np.zeros((ROWS + 1, VOCABULARY), kind) for kind in (np.float32, np.int8)))


@pytest.mark.parametrize("ties", [False, True])
def test_every_mix_of_features_follows_the_rule(ties):
    chance, host, seats = np.random.default_rng(0), HostPicker(), empty_seats()
    for seat in range(1, ROWS + 1):
        seats.offsets[seat, chance.integers(VOCABULARY, size=9)] = 4
        seats.seen[seat] = chance.integers(3, size=VOCABULARY)
        host.take_seat(seat, seats.offsets[seat], seats.seen[seat])
    for _ in range(200):
        logits = 3 * chance.standard_normal((ROWS, VOCABULARY), np.float32)
        logits = logits.round() + 0.0 if ties else logits
        picks = random_picks(chance)
        seats, found = on_device(logits, picks, seats)
        expected = host.pick(logits, picks)
        assert found.tokens.tolist() == expected.tokens.tolist()
        if picks.alternatives is not None:
            np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-5)
        if picks.alternatives:
            assert found.top_tokens.tolist() == expected.top_tokens.tolist()
            np.testing.assert_allclose(found.top_logprobs, expected.top_logprobs, atol=1e-5)


@pytest.mark.parametrize("draw", [0, 1 - 2**-24])
def test_the_extreme_draws_keep_to_the_mask_and_overflow_fails_its_own_row(draw):
    chance = np.random.default_rng(1)
    logits = chance.standard_normal((ROWS, VOCABULARY), np.float32)
    logits[0, 3], logits[1, 600] = np.nan, np.inf
    masks = np.zeros((ROWS, 22), np.int32)
    masks[:, 7:10] = -1
    ones, zeros = np.ones(ROWS, np.float32), np.zeros(ROWS, np.int32)
    idle = zeros, 0 * ones, 0 * ones, zeros - 1, ones, 0 * ones
    picks = Picks(np.array([ones, zeros, ones, ones * draw, *idle], np.float32), masks, None)
    _, found = on_device(logits, picks, empty_seats())
    assert found.tokens.tolist() == [-1, -1, *[319 if draw else 224] * 4]
