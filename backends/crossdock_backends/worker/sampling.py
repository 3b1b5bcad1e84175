"""Turns logits into a token. It runs on the host, so a seed means the same on every device."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from crossdock_backends.worker.runner import Floats

_GREEDY_BELOW = 1e-5
_LIKELY_NUCLEUS = 256


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Score:
    """The model's own log-probability of a token, before temperature, penalties and bias."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Sampler:
    def __init__(self, sampling: Sampling, choice: int = 0) -> None:
        self._sampling = sampling
        seed = None if sampling.seed is None else [sampling.seed % 2**64, choice]
        self._random = np.random.default_rng(seed)
        self._counts: Counter[int] = Counter()

    def pick(self, logits: Floats) -> int:
        logits = self._adjust(logits)
        greedy = self._sampling.temperature < _GREEDY_BELOW
        token = int(logits.argmax()) if greedy else self._draw(logits)
        self._counts[token] += 1
        return token

    def _adjust(self, logits: Floats) -> Floats:
        sampling = self._sampling
        if not (sampling.logit_bias or sampling.frequency_penalty or sampling.presence_penalty):
            return logits
        logits = logits.copy()
        logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        counts = np.array(list(self._counts.values()), np.float32)
        logits[list(self._counts)] -= (
            counts * sampling.frequency_penalty + sampling.presence_penalty
        )
        return logits

    def _draw(self, logits: Floats) -> int:
        weights = np.exp((logits - logits.max()) / np.float32(self._sampling.temperature))
        allowed = self._allowed(weights)
        totals = np.cumsum(weights if allowed is None else weights[allowed], dtype=np.float64)
        drawn = int(np.searchsorted(totals, self._random.random() * totals[-1], side="right"))
        return drawn if allowed is None else int(allowed[drawn])

    def _allowed(self, weights: Floats) -> NDArray[np.intp] | None:
        """The tokens that top-k and then top-p leave, or None for all."""
        top_k, top_p = self._sampling.top_k, self._sampling.top_p
        if top_k > 0:
            ranked = _largest(weights, top_k)
            mass = top_p * weights[ranked].sum()
        elif top_p < 1:
            mass = top_p * weights.sum()
            ranked = _largest(weights, _LIKELY_NUCLEUS)  # Spares most sorts of the vocabulary.
            if weights[ranked].sum() < mass:
                ranked = _largest(weights, len(weights))
        else:
            return None
        return ranked[: np.searchsorted(np.cumsum(weights[ranked]), mass) + 1]


def score(logits: Floats, token: int, alternatives: int) -> Score:
    shifted = logits - logits.max()
    # JSON has no infinity; OpenAI writes -9999 for a token that cannot occur.
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), -9999.0)
    top = [(int(other), float(logprobs[other])) for other in _largest(logprobs, alternatives)]
    return Score(token, float(logprobs[token]), top)


def _largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values, largest first."""
    if count <= 1:
        return np.array([values.argmax()])[:count]
    if count >= len(values):
        return np.argsort(-values)
    found = np.argpartition(values, -count)[-count:]
    return found[np.argsort(-values[found])]
