"""The narrow interface between the batching loop and a framework."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Seen = NDArray[np.int8]  # For each token of the vocabulary: 0, `IN_ANSWER` or else `IN_PROMPT`.
IN_ANSWER, IN_PROMPT = 1, 2

PAGE_TOKENS = 16
SCRATCH_PAGE = 0  # Padding reads and writes this page, which no sequence ever holds.
MAX_ALTERNATIVES = 20
SCORED_TOKENS_PER_STEP = 256  # Each scored token needs a whole row of logits.
LOWEST_LOGPROB = -9999.0  # JSON has no infinity; OpenAI writes this for a token that cannot occur.


@dataclass(frozen=True)
class Hardware:
    """The device, framework and precision that a model runs with."""

    device: str  # cpu, gpu or tpu
    device_name: str
    framework: str
    dtype: str


@dataclass(frozen=True)
class Limits:
    """The sizes that bound a sequence, a batch, a step and the KV cache."""

    max_model_len: int
    max_batch: int
    step_tokens: int
    kv_pages: int  # Not counting the scratch page.


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence, to be run in one step."""

    # A lone negative token is not on the host yet: it is the previous step's sample in row
    # `~token`.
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


Column = TypeVar("Column")


class Rows(NamedTuple, Generic[Column]):
    """The sampling settings of a row of logits, as numbers, or of a step's rows, as arrays.

    A row applies its repetition penalty to the tokens that its seat has seen, adds the seat's
    offsets, drops what its mask forbids, and divides by its temperature. It drops tokens that are
    less than `min_p` times as likely as the likeliest. Of its `top_k` likeliest tokens it keeps the
    fewest that hold `top_p` of their mass, and any that tie with the last. It picks the first, in
    order of id, at which their running sum passes `draw` times their total. Its seat's offset for
    that token then falls by the frequency and presence penalties.
    """

    temperature: Column  # 0 picks the likeliest token.
    top_k: Column  # 0 keeps all.
    top_p: Column
    draw: Column  # From the host, so that a seed means the same on every device.
    # The row of per-sequence logit offsets to use. Seat 0 has no offsets and no penalties.
    seat: Column
    frequency_penalty: Column
    presence_penalty: Column  # Only for a token that is not in the answer yet.
    given: Column  # A prompt's token to score in place of a pick, or -1.
    repetition_penalty: Column  # It divides a positive logit and multiplies a negative one.
    min_p: Column


IDLE_ROW = Rows[float](*[0] * len(Rows._fields))._replace(top_p=1, given=-1, repetition_penalty=1)
"""A row that picks the likeliest token and changes nothing."""


class Picks(NamedTuple):
    """What a step samples. Its rows are the chunks' outputs, in order."""

    # [fields of `Rows`, rows]. Its integers are at most 2**24, which float32 holds exactly.
    table: Floats
    # [rows, vocabulary / 32]. Bit t % 32 of word t // 32 allows token t. A mask depends on the
    # previous step's token, so the array is filled only after `launch`, before `Sample` is called.
    masks: Ints | None
    # The max top logprobs that any row wants, or None if no row wants logprobs.
    alternatives: int | None

    @property
    def rows(self) -> Rows[Floats]:
        return Rows(*self.table)


class Picked(NamedTuple):
    """The sampled tokens of a step, with logprobs from before temperature and penalties."""

    tokens: Ints  # -1 where the logits overflowed.
    logprobs: Floats | None = None
    top_tokens: Ints | None = None  # [rows, at least `alternatives`], likeliest first.
    top_logprobs: Floats | None = None


Sample = Callable[[], Callable[[], Picked]]
"""Launches the rest of a step, and returns a function that waits for the step."""


class StepInterruptedError(Exception):
    """A step that yielded to more urgent work. It is safe to run it again."""


class Decoder(Protocol):
    """A framework's runner of a text generation model."""

    limits: Limits
    vocab_size: int
    runs_ahead: bool  # `launch` returns at once, so the next step can be prepared meanwhile.

    @property
    def compilations(self) -> int: ...

    def warm_up(self) -> None: ...

    def take_seat(self, seat: int, offsets: Floats, seen: Seen) -> None:
        """Sets the logit offsets of a seat, from 1 to `max_batch`, for all later steps."""

    def launch(self, chunks: list[Chunk], picks: Picks, interrupted: Callable[[], bool]) -> Sample:
        """Starts a step's forward pass. The previous step has been sampled, but may still run.

        Both this and `Sample` may call `interrupted` at any time before the step samples.
        """


class Encoder(Protocol):
    """A framework's runner of an embedding or reranking model."""

    static_shapes: bool

    @property
    def compilations(self) -> int: ...

    def run(self, tokens: Ints, mask: Ints, segments: Ints) -> Floats:
        """The last hidden states of a padded batch, as [rows, length, width].

        A cross-encoder gives its logits instead, as [rows, 1, 1].
        """


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
