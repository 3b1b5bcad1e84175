"""One step of text generation: schedule, run, sample."""

from collections.abc import Callable

import numpy as np

from crossdock_backends.worker.engine import Load, Outcome
from crossdock_backends.worker.errors import RequestError
from crossdock_backends.worker.runner import Decoder, StepInterruptedError
from crossdock_backends.worker.scheduler import Scheduler
from crossdock_backends.worker.sequence import Delta, Sequence


class Generator:
    def __init__(self, decoder: Decoder, *, prefix_cache: bool = True) -> None:
        self._decoder = decoder
        self._scheduler = Scheduler(decoder.limits, prefix_cache=prefix_cache)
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
        )

    def step(self, outranked: Callable[[int], bool]) -> list[Outcome[Sequence, Delta]]:
        chunks = self._scheduler.schedule()
        if not chunks:
            return []
        least_urgent = max(sequence.priority for sequence in chunks)
        try:
            all_logits = self._decoder.run(list(chunks.values()), lambda: outranked(least_urgent))
        except StepInterruptedError:
            return []

        outcomes: list[Outcome[Sequence, Delta]] = []
        for (sequence, chunk), logits in zip(chunks.items(), all_logits, strict=True):
            if logits.size and not np.isfinite(logits.max()):
                self.remove(sequence)
                message = "The model's logits overflowed. Run the worker with a wider --dtype."
                outcomes.append(Outcome(sequence, RequestError(message, status=500), last=True))
                continue
            self._scheduler.advance(sequence, chunk)
            if delta := sequence.absorb(logits):
                outcomes.append(Outcome(sequence, delta, last=delta.finish_reason is not None))
                if delta.finish_reason:
                    self.remove(sequence)
        return outcomes
