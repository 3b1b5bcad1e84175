"""The narrow interface between the batching loop and a framework."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

PAGE_TOKENS = 16
SCRATCH_PAGE = 0  # Padding reads and writes this page, which no sequence ever holds.
MOST_ALTERNATIVES = 20
SCORED_TOKENS_PER_STEP = 256  # Each needs a whole row of logits.
LOWEST_LOGPROB = -9999.0  # JSON has no infinity; OpenAI writes this for a token that cannot occur.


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

    # A lone token below zero is not on the host yet: it is the step before's pick in row `~token`.
    tokens: list[int]
    start: int  # The position of the first token. Earlier ones are in the KV cache.
    pages: list[int]
    outputs: int  # This many of the last tokens each have a row of `Picks`.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def slots(self) -> list[int]:
        """Where in the KV cache each token goes."""
        return [
            self.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
            for position in range(self.start, self.end)
        ]


class Picks(NamedTuple):
    """What to do with each row of logits. The rows are the chunks' outputs, in order.

    A row adds its seat's offsets, drops what its mask forbids, and divides by its temperature. Of
    its `top_k` likeliest tokens it keeps the fewest that hold `top_p` of their mass, and any that
    tie with the last. It picks the first, in order of id, at which their running sum passes `draw`
    times their total. Its seat's offset for that token then falls by the penalties.
    """

    temperature: Floats  # 0 picks the likeliest token.
    top_k: Ints  # 0 keeps all.
    top_p: Floats
    draw: Floats  # From the host, so that a seed means the same on every device.
    seat: Ints  # 0 has no offsets, and its rows have no penalties.
    frequency_penalty: Floats
    presence_penalty: Floats  # Only for a token that the seat has not seen.
    given: Ints  # A prompt's token to score in place of a pick, or -1.
    masks: Ints | None  # [rows, vocabulary / 32]. Bit t % 32 of word t // 32 allows token t.
    alternatives: int | None  # The most that any row wants, or None if none wants a score.


class Picked(NamedTuple):
    """All that comes back from a step. Scores are the model's own, before any of `Picks`."""

    tokens: Ints  # -1 where the logits overflowed.
    logprobs: Floats | None
    top_tokens: Ints | None  # [rows, at least `alternatives`], likeliest first.
    top_logprobs: Floats | None


class StepInterruptedError(Exception):
    """A step gave way to more urgent work. Running it again writes the same keys and values."""


class Decoder(Protocol):
    limits: Limits
    vocab_size: int
    runs_ahead: bool  # `launch` returns at once, so the next step can be prepared meanwhile.

    @property
    def compilations(self) -> int: ...

    def warm_up(self) -> None: ...

    def take_seat(self, seat: int, offsets: Floats, seen: NDArray[np.bool_]) -> None:
        """Sets seat 1 to `max_batch` on the device, for the steps launched from now on."""

    def launch(
        self, chunks: list[Chunk], picks: Picks, interrupted: Callable[[], bool]
    ) -> Callable[[], Picked]:
        """Starts a step, and returns what waits for it. It may ask `interrupted` until it picks."""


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
