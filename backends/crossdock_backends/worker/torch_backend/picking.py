"""Sampling on the device. No value is read on the host, so nothing here blocks."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crossdock_backends.worker.runner import (
    IN_ANSWER,
    LOWEST_LOGPROB,
    SCORED_TOKENS_PER_STEP,
    Floats,
    Ints,
    Picks,
    Seen,
)
from crossdock_backends.worker.torch_backend.transfer import upload


class Needs(NamedTuple):
    """The work that some row of a step asks for."""

    draws: bool = False
    seats: bool = False
    ranks: int = 0  # How many of the likeliest tokens `top_k` and `top_p` look at.
    alternatives: int | None = None
    min_p: bool = False

    @classmethod
    def of(cls, picks: Picks, vocab_size: int) -> "Needs":
        rows = picks.rows
        cutting = rows.top_k[(rows.top_k > 0) | (rows.top_p < 1)]
        ranks = min(int(np.where(cutting, cutting, vocab_size).max(initial=0)), vocab_size)
        draws, seats = bool(rows.temperature.any()), bool(rows.seat.any())
        return cls(draws, seats, ranks, picks.alternatives, bool(rows.min_p.any()))


class Picker:
    """The sampler on the device, with each sequence's logit offsets."""

    def __init__(self, max_batch: int, vocab_size: int, device: torch.device) -> None:
        self._offsets = torch.zeros(max_batch + 1, vocab_size, device=device)
        self._seen = torch.zeros_like(self._offsets, dtype=torch.int8)
        # The newest step's tokens, by row. One more row takes what padding picks.
        rows = max_batch + SCORED_TOKENS_PER_STEP + 1
        self.last = torch.zeros(rows, dtype=torch.int32, device=device)

    def take_seat(self, seat: int, offsets: Floats, seen: Seen) -> None:
        device = self.last.device
        row: Ints = np.array([seat], np.int32)  # As data, since a TPU compiles for each constant.
        self._offsets.index_put_((upload(row, device),), upload(offsets, device))
        self._seen.index_put_((upload(row, device),), upload(seen, device))

    def pick(
        self, logits: Tensor, settings: Tensor, masks: Tensor | None, needs: Needs
    ) -> list[Tensor]:
        """The fields of `Picked`, as far as they are needed."""
        temperature, top_k, top_p, draw, seat, *rest = settings.unbind()
        frequency, presence, given, repetition, min_p = rest
        seat, changed = seat.long(), logits
        if needs.seats:
            scale = torch.where(self._seen[seat] > 0, repetition[:, None], 1)
            changed = torch.where(logits > 0, logits / scale, logits * scale) + self._offsets[seat]
        if masks is not None:
            bits = 1 << torch.arange(32, dtype=torch.int32, device=masks.device)
            allowed = ((masks[:, :, None] & bits) != 0).flatten(1)[:, : logits.shape[1]]
            changed = torch.where(allowed, changed, -math.inf)

        highest, tokens = _likeliest(changed)
        if needs.draws:
            heat = torch.where(temperature > 0, temperature, 1)
            weights = (changed - highest[:, None]).div_(heat[:, None]).exp_()
            if needs.min_p:
                weights = torch.where(weights >= min_p[:, None], weights, 0)
            if needs.ranks:
                weights = _cut(weights, top_k, top_p, needs.ranks)
            tokens = torch.where(temperature > 0, _drawn(weights, draw), tokens)
        tokens = torch.where(given >= 0, given.long(), tokens)

        if needs.seats:
            penalty = frequency + torch.where(self._seen[seat, tokens] == IN_ANSWER, 0, presence)
            self._offsets.index_put_((seat, tokens), self._offsets[seat, tokens] - penalty)
            self._seen.index_put_(
                (seat, tokens), torch.full_like(seat, IN_ANSWER, dtype=torch.int8)
            )
        sound = (highest if changed is logits else logits.amax(1)).isfinite()
        picked = [torch.where(sound, tokens, -1).int()]
        if needs.alternatives is not None:
            logprobs = logits.log_softmax(1)
            picked.append(logprobs.gather(1, tokens[:, None])[:, 0].clamp(min=LOWEST_LOGPROB))
            if needs.alternatives:
                top = logprobs.topk(min(needs.alternatives, logits.shape[1]))
                picked += [top.indices.int(), top.values.clamp(min=LOWEST_LOGPROB)]
        return picked


def _in_runs(values: Tensor) -> Tensor:
    """A search first finds the run and then the token, as a plain reduction is the fastest."""
    return torch.unflatten(values, 1, (-1, math.gcd(values.shape[1], 128)))


def _run_of(runs: Tensor, chosen: Tensor) -> Tensor:
    return runs[torch.arange(len(runs), device=runs.device), chosen]


def _likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    runs = _in_runs(logits)
    highest, run = runs.amax(2).max(1)
    return highest, run * runs.shape[2] + _run_of(runs, run).argmax(1)


def _drawn(weights: Tensor, draw: Tensor) -> Tensor:
    runs = _in_runs(weights)
    sums = runs.sum(2)
    run, rest = _passing(sums, draw * sums.sum(1))
    return run * runs.shape[2] + _passing(_run_of(runs, run), rest)[0]


def _passing(weights: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Where the running sum passes `target`, and how far into that weight."""
    # Whatever the rounding, the place has a weight above zero.
    totals = torch.where(weights > 0, weights.cumsum(1), -math.inf)
    passed = (totals > target[:, None]) | (totals == totals.amax(1, keepdim=True))
    place = passed.int().argmax(1)
    return place, target - (totals - weights).gather(1, place[:, None])[:, 0]


def _cut(weights: Tensor, top_k: Tensor, top_p: Tensor, ranks: int) -> Tensor:
    if ranks < weights.shape[1]:
        ranked = weights.topk(ranks).values
    elif weights.is_cpu and not torch.compiler.is_compiling():
        ranked = torch.from_numpy(np.sort(weights.numpy())).flip(1)  # Torch's is far slower there.
    else:
        ranked = weights.sort(descending=True).values
    kept = torch.where(top_k > 0, top_k, ranks)[:, None]
    totals = torch.where(torch.arange(ranks, device=kept.device) < kept, ranked, 0).cumsum(1)
    last = (totals < top_p[:, None] * totals[:, -1:]).sum(1, keepdim=True)
    threshold = ranked.gather(1, torch.minimum(last, kept.long() - 1).clamp(max=ranks - 1))
    cuts = ((top_k > 0) | (top_p < 1))[:, None]
    return torch.where(weights >= torch.where(cuts, threshold, 0), weights, 0)
