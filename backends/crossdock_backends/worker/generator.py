"""One step of text generation: schedule, launch, collect. A step can start before the last ends."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from crossdock_backends.worker.engine import Load, Outcome
from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.runner import (
    PAGE_TOKENS,
    Chunk,
    Decoder,
    Ints,
    Picked,
    Picks,
    StepInterruptedError,
)
from crossdock_backends.worker.sampling import Score
from crossdock_backends.worker.scheduler import Scheduler
from crossdock_backends.worker.sequence import Delta, Sequence

_COLUMNS = (
    np.float32,
    np.int32,
    np.float32,
    np.float32,
    np.int32,
    np.float32,
    np.float32,
    np.int32,
    np.float32,
    np.float32,
)


class _Step(NamedTuple):
    chunks: dict[Sequence, Chunk]
    result: Callable[[], Picked]


class Generator:
    """The stepper for models that generate text."""

    def __init__(self, decoder: Decoder, *, prefix_cache: bool = True) -> None:
        self._decoder = decoder
        self._scheduler = Scheduler(decoder.limits, prefix_cache=prefix_cache)
        self._cache_tokens = decoder.limits.kv_pages * PAGE_TOKENS if prefix_cache else 0
        self._ahead: _Step | None = None
        self._seats: dict[Sequence, int] = {}
        decoder.warm_up()
        self._warm_compilations = decoder.compilations

    def add(self, work: Sequence) -> None:
        self._scheduler.add(work)

    def remove(self, work: Sequence) -> None:
        self._scheduler.remove(work)

    def load(self) -> Load:
        pool = self._scheduler.pool
        return Load(
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting),
            kv_usage=1 - pool.free / pool.size,
            compilations=self._decoder.compilations - self._warm_compilations,
            cache_tokens=self._cache_tokens,
        )

    def step(self, outranked: Callable[[int], bool]) -> list[Outcome[Sequence, Delta]]:
        current = self._ahead or self._launch(self._scheduler.schedule(), outranked)
        if current is None:
            return []
        if self._decoder.runs_ahead:
            self._ahead = self._launch(self._scheduler.schedule_after(current.chunks), outranked)
        return self._collect(current)

    def _launch(
        self, chunks: dict[Sequence, Chunk], outranked: Callable[[int], bool]
    ) -> _Step | None:
        if not chunks:
            return None
        least_urgent = max([sequence.priority for sequence in chunks])
        try:
            result = self._decoder.launch(
                list(chunks.values()), self._picks(chunks), lambda: outranked(least_urgent)
            )
        except StepInterruptedError:
            return None
        return _Step(chunks, result)

    def _picks(self, chunks: dict[Sequence, Chunk]) -> Picks:
        rows, grammars, alternatives = [], {}, None
        for sequence, chunk in chunks.items():
            if not chunk.outputs:
                continue
            rows += sequence.rows(chunk, self._seat(sequence) if sequence.sampler.needs_seat else 0)
            if sequence.grammar and chunk.end == len(sequence.tokens):
                grammars[len(rows) - 1] = sequence.grammar
            if sequence.logprobs is not None:
                alternatives = max(alternatives or 0, sequence.logprobs)
        masks: Ints | None = None
        if grammars:
            masks = np.full((len(rows), -(-self._decoder.vocab_size // 32)), -1, np.int32)
            for row, grammar in grammars.items():
                grammar.fill(masks, row)
        table = np.array(rows, np.float64).reshape(-1, len(_COLUMNS)).T
        return Picks._make([*map(np.ndarray.astype, table, _COLUMNS), masks, alternatives])

    def _seat(self, sequence: Sequence) -> int:
        if sequence not in self._seats:
            self._seats = {other: seat for other, seat in self._seats.items() if other.pages}
            taken = set(self._seats.values())
            seat = self._seats[sequence] = min(set(range(1, len(taken) + 2)) - taken)
            written = sequence.tokens[len(sequence.prompt) :]
            self._decoder.take_seat(
                seat, *sequence.sampler.seat(sequence.prompt, written, self._decoder.vocab_size)
            )
        return self._seats[sequence]

    def _collect(self, step: _Step) -> list[Outcome[Sequence, Delta]]:
        picked = step.result()
        tokens, end = picked.tokens.tolist(), 0
        outcomes: list[Outcome[Sequence, Delta]] = []
        for sequence, chunk in step.chunks.items():
            rows = range(end, end := end + chunk.outputs)
            if sequence.pages is not chunk.pages:  # it ended while this step ran
                continue
            try:
                own = [(tokens[row], _score(picked, row, sequence.logprobs)) for row in rows]
                if any(token < 0 for token, _ in own):
                    message = "The model's logits overflowed. Run the worker with a wider --dtype."
                    raise RequestError(message, status=500)
                self._scheduler.advance(sequence, chunk)
                delta = sequence.absorb(own)
            except RequestError as error:
                self.remove(sequence)
                outcomes.append(Outcome(sequence, error, last=True))
                continue
            if delta:
                outcomes.append(Outcome(sequence, delta, last=delta.finish_reason is not None))
                if delta.finish_reason:
                    self.remove(sequence)
        return outcomes


def _score(picked: Picked, row: int, alternatives: int | None) -> Score | None:
    if alternatives is None:
        return None
    assert picked.logprobs is not None
    top = []
    if alternatives:
        assert picked.top_tokens is not None and picked.top_logprobs is not None
        lists = (
            each[row, :alternatives].tolist() for each in (picked.top_tokens, picked.top_logprobs)
        )
        top = list(zip(*lists, strict=True))
    return Score(int(picked.tokens[row]), float(picked.logprobs[row]), top)
