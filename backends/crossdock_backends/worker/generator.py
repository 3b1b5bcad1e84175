"""One step of text generation: schedule, launch, sample, collect.

A step's forward pass is launched while the step before it runs. Only its sampling waits for that
step's tokens, since a grammar's mask depends on them.
"""

import math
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
    Rows,
    Sample,
    StepInterruptedError,
)
from crossdock_backends.worker.sampling import Score
from crossdock_backends.worker.scheduler import Scheduler
from crossdock_backends.worker.sequence import Delta, Sequence


class _Step(NamedTuple):
    chunks: dict[Sequence, Chunk]
    masks: Ints | None
    sample: Sample


class Generator:
    """The stepper for models that generate text."""

    def __init__(self, decoder: Decoder, *, prefix_cache: bool = True) -> None:
        self._decoder = decoder
        self._scheduler = Scheduler(decoder.limits, prefix_cache=prefix_cache)
        self._cache_tokens = decoder.limits.kv_pages * PAGE_TOKENS if prefix_cache else 0
        self._ahead: _Step | None = None
        self._most_urgent_since_launch = math.inf
        # Each seat is kept with its sequence's pages. Preemption replaces the pages and may discard
        # a token that the seat has counted, so the seat is then set again.
        self._seats: dict[Sequence, tuple[list[int], int]] = {}
        decoder.warm_up()
        self._warm_compilations = decoder.compilations

    def add(self, work: Sequence) -> None:
        self._scheduler.add(work)
        self._most_urgent_since_launch = min(self._most_urgent_since_launch, work.priority)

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
        current, self._ahead = self._ahead or self._launch({}, outranked), None
        if current is None:
            return []
        _fill_masks(current)
        try:
            wait = current.sample()
        except StepInterruptedError:
            return []
        if self._decoder.runs_ahead:
            self._ahead = self._launch(current.chunks, outranked)
        return self._collect(current, wait())

    def _launch(
        self, before: dict[Sequence, Chunk], outranked: Callable[[int], bool]
    ) -> _Step | None:
        if not (chunks := self._scheduler.schedule(before)):
            return None
        least_urgent, picks = max([sequence.priority for sequence in chunks]), self._picks(chunks)
        self._most_urgent_since_launch = math.inf

        def interrupted() -> bool:
            return self._most_urgent_since_launch < least_urgent or outranked(least_urgent)

        try:
            sample = self._decoder.launch(list(chunks.values()), picks, interrupted)
        except StepInterruptedError:
            return None
        return _Step(chunks, picks.masks, sample)

    def _picks(self, chunks: dict[Sequence, Chunk]) -> Picks:
        rows, has_grammar, alternatives = [], False, None
        for sequence, chunk in chunks.items():
            if not chunk.outputs:
                continue
            rows += sequence.rows(chunk, self._seat(sequence) if sequence.sampler.needs_seat else 0)
            has_grammar |= bool(sequence.grammar) and chunk.end >= len(sequence.tokens)
            if sequence.logprobs is not None:
                alternatives = max(alternatives or 0, sequence.logprobs)
        words = -(-self._decoder.vocab_size // 32)
        masks = np.full((len(rows), words), -1, np.int32) if has_grammar else None
        table = np.array(rows, np.float32).reshape(-1, len(Rows._fields)).T.copy()
        return Picks(table, masks, alternatives)

    def _seat(self, sequence: Sequence) -> int:
        pages, seat = self._seats.get(sequence, (None, 0))
        if pages is not sequence.pages:
            self._seats = {it: held for it, held in self._seats.items() if held[0] is it.pages}
            taken = {number for _, number in self._seats.values()}
            seat = min(set(range(1, len(taken) + 2)) - taken)
            self._seats[sequence] = sequence.pages, seat
            written = sequence.tokens[len(sequence.prompt) :]
            state = sequence.sampler.seat(sequence.prompt, written, self._decoder.vocab_size)
            self._decoder.take_seat(seat, *state)
        return seat

    def _collect(self, step: _Step, picked: Picked) -> list[Outcome[Sequence, Delta]]:
        tokens, end = picked.tokens.tolist(), 0
        outcomes: list[Outcome[Sequence, Delta]] = []
        for sequence, chunk in step.chunks.items():
            rows = range(end, end := end + chunk.outputs)
            if sequence.pages is not chunk.pages:  # It ended or was preempted while this step ran.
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


def _fill_masks(step: _Step) -> None:
    if step.masks is None:
        return
    row = -1
    for sequence, chunk in step.chunks.items():
        row += chunk.outputs
        if sequence.grammar and sequence.pages is chunk.pages and chunk.end == len(sequence.tokens):
            sequence.grammar.fill(step.masks, row)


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
