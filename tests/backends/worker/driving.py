"""Runs the batching loop without a server, and a decoder whose answers need no model."""

import threading

import numpy as np

from backends.worker.host_picker import HostPicker
from crossdock_backends.worker.runner import PAGE_TOKENS, Limits, StepInterruptedError
from crossdock_backends.worker.sampling import Sampler, Sampling
from crossdock_backends.worker.sequence import Sequence
from crossdock_backends.worker.text_stream import TextStream

PAPER_VOCABULARY = 26


class OtherParity:
    """A grammar whose mask depends on the last token: odd and even tokens take turns."""

    last = 0

    def fill(self, masks, row):
        masks[row] = 0x55555555 if self.last % 2 else ~0x55555555

    def consume(self, token):
        self.last = token


def greedy(prompt, max_tokens, **options) -> Sequence:
    text = TextStream(lambda tokens: "." * len(tokens))
    return Sequence(list(prompt), max_tokens, Sampler(Sampling(temperature=0)), text, **options)


def answer_of(sequence: Sequence) -> list[int]:
    return sequence.tokens[len(sequence.prompt) :]


def run_all(stepper, works=()) -> list:
    for work in works:
        stepper.add(work)
    outcomes = []
    for _ in range(10_000):
        if not (load := stepper.load()).running and not load.waiting:
            return outcomes
        outcomes += stepper.step(lambda priority: False)
    raise AssertionError("the loop makes no progress")


def paper_next(tokens) -> int:
    return sum((at + 1) * (int(token) + 1) for at, token in enumerate(tokens)) % PAPER_VOCABULARY


def paper_answer(prompt, count) -> list[int]:
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(paper_next(tokens))
    return tokens[len(prompt) :]


class PaperDecoder(HostPicker):
    """Keeps tokens in a paged cache and reads them back, so a wrong page gives a wrong answer."""

    compilations = 0
    vocab_size = PAPER_VOCABULARY

    def __init__(self, max_batch=4, step_tokens=32, kv_pages=64, runs_ahead=False) -> None:
        super().__init__()
        self.runs_ahead = runs_ahead
        self.limits = Limits(kv_pages * PAGE_TOKENS, max_batch, step_tokens, kv_pages)
        self._cache = np.zeros((kv_pages + 1, PAGE_TOKENS), int)
        self.steps = []
        self.overlaps = []  # For each step, whether it began before the last was waited for.
        self._unfinished = 0
        self.unpaused = threading.Event()
        self.unpaused.set()
        self.entered = threading.Event()

    def warm_up(self) -> None:
        self._cache[:] = 0

    def launch(self, chunks, picks, interrupted):
        assert len(chunks) <= self.limits.max_batch
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.limits.step_tokens
        for chunk in chunks:
            self._cache.flat[chunk.slots()] = [
                t if t >= 0 else self._last[~t] for t in chunk.tokens
            ]
        self.entered.set()
        self.unpaused.wait()
        if interrupted():
            raise StepInterruptedError
        self.steps.append(chunks)
        self.overlaps.append(self._unfinished > 0)
        logits = np.concatenate([self._logits(chunk) for chunk in chunks])

        def sample():
            if interrupted():
                raise StepInterruptedError
            picked = self.pick(logits, picks)
            self._last = picked.tokens
            self._unfinished += 1

            def wait():
                self._unfinished -= 1
                return picked

            return wait

        return sample

    def _logits(self, chunk):
        seen = self._cache[chunk.pages].ravel()
        ends = range(chunk.end - chunk.outputs + 1, chunk.end + 1)
        return np.eye(PAPER_VOCABULARY, dtype=np.float32)[[paper_next(seen[:end]) for end in ends]]
