"""The narrow interface between the batching loop and a framework."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

PAGE_TOKENS = 16
SCRATCH_PAGE = 0  # Padding reads and writes this page, which no sequence ever holds.


@dataclass(frozen=True)
class Hardware:
    device: str  # cpu, gpu or tpu
    device_name: str
    framework: str
    dtype: str


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_batch: int
    step_tokens: int
    kv_pages: int  # Not counting the scratch page.


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence, to be run in one step."""

    tokens: list[int]
    start: int  # The position of the first token. Earlier ones are in the KV cache.
    pages: list[int]
    outputs: int  # Logits are wanted for this many of the last tokens.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def slots(self) -> list[int]:
        """Where in the KV cache each token goes."""
        return [
            self.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
            for position in range(self.start, self.end)
        ]


class StepInterruptedError(Exception):
    """A step gave way to more urgent work. Running it again writes the same keys and values."""


class Decoder(Protocol):
    limits: Limits

    @property
    def compilations(self) -> int: ...

    def warm_up(self) -> None: ...

    def run(self, chunks: list[Chunk], interrupted: Callable[[], bool]) -> list[Floats]:
        """Each chunk's logits, as [outputs, vocabulary]. Asks `interrupted` as often as it can."""


class Encoder(Protocol):
    static_shapes: bool

    @property
    def compilations(self) -> int: ...

    def run(self, tokens: Ints, mask: Ints, segments: Ints) -> Floats:
        """The last hidden states of a padded batch, as [rows, length, width].

        A cross-encoder gives its logits instead, as [rows, 1, 1].
        """


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
