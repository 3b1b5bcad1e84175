"""The host's part of sampling: each row's settings and random number. See `Rows` for the rule."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from crossdock_backends.worker.runner import IN_ANSWER, IN_PROMPT, Floats, Rows, Seen

_GREEDY_BELOW = 1e-5
_DRAWS_AT_ONCE = 64


@dataclass(frozen=True)
class Sampling:
    """A request's sampling parameters."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Score:
    """The model's own log-probability of a token, before temperature, penalties and bias."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Sampler:
    """The sampling state of one sequence."""

    def __init__(self, sampling: Sampling, choice: int = 0) -> None:
        self._sampling = sampling
        seed = None if sampling.seed is None else [sampling.seed % 2**64, choice]
        self._random = np.random.default_rng(seed)
        self._draws: list[float] = []
        greedy = sampling.temperature < _GREEDY_BELOW
        self._shape = (
            (0.0, 0, 1.0)
            if greedy
            else (sampling.temperature, min(max(0, sampling.top_k), 2**24), sampling.top_p)
        )
        self._penalties = sampling.frequency_penalty, sampling.presence_penalty
        self.needs_seat = bool(
            sampling.logit_bias or any(self._penalties) or sampling.repetition_penalty != 1
        )

    def row(self, index: int, seat: int) -> Rows[float]:
        """The settings for the answer's token `index`. A repeated step gets the same draw."""
        while index >= len(self._draws):
            self._draws += self._random.random(_DRAWS_AT_ONCE, np.float32).tolist()
        rest = self._sampling.repetition_penalty, self._sampling.min_p
        return Rows(*self._shape, self._draws[index], seat, *self._penalties, -1, *rest)

    def seat(self, prompt: list[int], written: list[int], vocab_size: int) -> tuple[Floats, Seen]:
        """The logit offsets after these tokens, and which tokens have been seen."""
        offsets, seen = np.zeros(vocab_size, np.float32), np.zeros(vocab_size, np.int8)
        seen[prompt] = IN_PROMPT
        bias, (frequency, presence) = self._sampling.logit_bias, self._penalties
        offsets[list(bias)] = list(bias.values())
        for token, count in Counter(written).items():
            offsets[token] -= count * frequency + presence
            seen[token] = IN_ANSWER
        return offsets, seen
