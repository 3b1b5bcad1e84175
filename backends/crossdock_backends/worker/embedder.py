"""One step of embedding or reranking: batch texts of like length, encode, pool."""

from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from crossdock_backends.worker import buckets
from crossdock_backends.worker.engine import Load, Outcome
from crossdock_backends.worker.pooling import Pooling, Scoring
from crossdock_backends.worker.runner import Encoder, Floats


@dataclass(eq=False)
class Passage:
    """One tokenized input that waits to be embedded or scored."""

    tokens: list[int]
    priority: int = 0
    segments: list[int] | int = 0  # For a query and a document: which of them each token is in.


class Embedder:
    """The stepper for embedding and reranking models."""

    def __init__(
        self, encoder: Encoder, pooling: Pooling | Scoring, max_len: int, step_tokens: int
    ) -> None:
        self._encoder = encoder
        self._pooling = pooling
        self._step_tokens = step_tokens
        self._lengths = buckets.geometric(16, max_len, 2)
        self._waiting: list[Passage] = []
        self._running = 0
        for length in self._lengths if encoder.static_shapes else self._lengths[:1]:
            for rows in self._row_counts(length):
                self._embed([Passage([0] * length)] * rows, length)
        self._warm_compilations = encoder.compilations

    def add(self, work: Passage) -> None:
        insort(self._waiting, work, key=attrgetter("priority"))

    def remove(self, work: Passage) -> None:
        if work in self._waiting:
            self._waiting.remove(work)

    def load(self) -> Load:
        compilations = self._encoder.compilations - self._warm_compilations
        return Load(self._running, len(self._waiting), 0.0, compilations)

    def step(self, outranked: Callable[[int], bool]) -> list[Outcome[Passage, Floats]]:
        first = self._waiting[0]
        length = buckets.fit(self._lengths, len(first.tokens))
        max_rows = self._row_counts(length)[-1]
        batch: list[Passage] = []
        for passage in self._waiting:
            if passage.priority != first.priority or len(batch) == max_rows:
                break
            if buckets.fit(self._lengths, len(passage.tokens)) == length:
                batch.append(passage)
        for passage in batch:
            self._waiting.remove(passage)
        self._running = len(batch)
        vectors = self._embed(batch, length)
        self._running = 0
        return [Outcome(*pair, last=True) for pair in zip(batch, vectors, strict=True)]

    def _row_counts(self, length: int) -> list[int]:
        return sorted({1, max(1, self._step_tokens // length)})

    def _embed(self, batch: list[Passage], length: int) -> list[Floats]:
        if self._encoder.static_shapes:
            shape = buckets.fit(self._row_counts(length), len(batch)), length
        else:
            shape = len(batch), max(len(passage.tokens) for passage in batch)
        tokens, mask, segments = (np.zeros(shape, np.int32) for _ in range(3))
        mask[:, 0] = 1  # A row of padding must attend to something.
        for row, passage in enumerate(batch):
            tokens[row, : len(passage.tokens)] = passage.tokens
            mask[row, : len(passage.tokens)] = 1
            segments[row, : len(passage.tokens)] = passage.segments
        hidden = self._encoder.run(tokens, mask, segments)
        return [
            self._pooling.pool(hidden[row, : len(passage.tokens)])
            for row, passage in enumerate(batch)
        ]
