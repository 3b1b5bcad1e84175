"""Decides which tokens each step runs. It keeps two queues and touches no tensor."""

import itertools
from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter

from crossdock_backends.worker.pages import PagePool
from crossdock_backends.worker.runner import (
    PAGE_TOKENS,
    SCORED_TOKENS_PER_STEP,
    Chunk,
    Limits,
    pages_for,
)
from crossdock_backends.worker.sequence import Sequence


@dataclass
class _Step:
    budget: int
    scoring_budget: int = SCORED_TOKENS_PER_STEP
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)

    def add(self, sequence: Sequence) -> None:
        size = min(sequence.uncomputed, self.budget)
        if sequence.scoring:
            size = min(size, self.scoring_budget)
            self.scoring_budget -= size
        if size:
            self.chunks[sequence] = sequence.next_chunk(size)
            self.budget -= size


class Scheduler:
    """The waiting and running queues, from which each step's chunks are chosen."""

    def __init__(self, limits: Limits, *, prefix_cache: bool = True) -> None:
        self._limits = limits
        self._prefix_cache = prefix_cache
        self._arrivals = itertools.count()
        self.pool = PagePool(limits.kv_pages)
        # Both queues are in order of rank: most urgent first, then oldest.
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        insort(self.waiting, sequence, key=attrgetter("rank"))

    def remove(self, sequence: Sequence) -> None:
        if sequence.pages:
            self.running.remove(sequence)
            self.pool.release(sequence.pages)
            sequence.pages = []
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> dict[Sequence, Chunk]:
        """Fills a step one priority at a time, the most urgent first."""
        full = self._limits.step_tokens
        step = _Step(full)
        priority = self._priority_after(None)
        if priority is not None and priority > 0:
            # Keep the step short, since urgent work may arrive at any time.
            step.budget = max(full // 2, self._limits.max_batch)
        while priority is not None:
            self._fill(step, priority)
            if any(not sequence.generated for sequence in step.chunks):
                break  # A first token is due, and less urgent work would only delay it.
            if step.chunks:
                # Less urgent work shares the step, but prefills only in small chunks.
                riders = sum(sequence.priority > priority for sequence in self.running)
                step.budget = min(step.budget, riders + max(full // 8, 1))
            priority = self._priority_after(priority)
        return step.chunks

    def schedule_after(self, running: dict[Sequence, Chunk]) -> dict[Sequence, Chunk]:
        """The step after an unfinished one, if both only decode and nothing else is due."""
        staying = [sequence for sequence, chunk in running.items() if sequence.pages is chunk.pages]
        if self.waiting or len(staying) < len(self.running) or self.pool.free < len(staying):
            return {}
        chunks = {}
        for row, (sequence, chunk) in enumerate(running.items()):
            # A grammar's next mask depends on the token that is being picked.
            if sequence.grammar or (len(chunk.tokens), chunk.outputs) != (1, 1):
                return {}
            if sequence.pages is not chunk.pages or sequence.generated + 1 >= sequence.max_tokens:
                continue
            if chunk.end < len(sequence.tokens):
                return {}
            chunks[sequence] = Chunk([~row], chunk.end, sequence.pages, 1)
        for sequence, chunk in chunks.items():
            if len(sequence.pages) < pages_for(chunk.end):
                sequence.pages += self.pool.take([], 1) or []
        return chunks

    def advance(self, sequence: Sequence, chunk: Chunk) -> None:
        """Records that a chunk has run."""
        sequence.computed = chunk.end
        if self._prefix_cache:
            for page in range(chunk.start // PAGE_TOKENS, chunk.end // PAGE_TOKENS):
                self.pool.publish(sequence.pages[page], sequence.key(page))

    def _priority_after(self, done: int | None) -> int | None:
        present = (sequence.priority for sequence in self.running + self.waiting[:1])
        return min((level for level in present if done is None or level > done), default=None)

    def _fill(self, step: _Step, priority: int) -> None:
        peers = [sequence for sequence in self.running if sequence.priority == priority]
        for sequence in sorted(peers, key=lambda peer: peer.uncomputed > 1):
            if step.budget and sequence.pages and self._grow(sequence):
                step.add(sequence)
        while step.budget and self.waiting and self.waiting[0].priority == priority:
            sequence = self.waiting[0]
            if not self._admit(sequence, step):
                return
            step.add(sequence)

    def _grow(self, sequence: Sequence) -> bool:
        """Allocates a page for the next token, preempting the lowest rank, even this sequence."""
        while len(sequence.pages) < pages_for(len(sequence.tokens)):
            if page := self.pool.take([], 1):
                sequence.pages += page
            elif self._preempt_last() is sequence:
                return False
        return True

    def _admit(self, sequence: Sequence, step: _Step) -> bool:
        reusable = sequence.reusable_pages if self._prefix_cache else 0
        shared = self.pool.find(map(sequence.key, range(reusable)))
        if len(shared) < reusable and _is_being_computed(sequence, len(shared), step):
            return False
        fresh = pages_for(len(sequence.tokens)) - len(shared)
        while not (pages := self._has_slot() and self.pool.take(shared, fresh)):
            yielding = [other for other in self.running if other.priority > sequence.priority]
            if not yielding or self.pool.free + sum(len(it.pages) for it in yielding) < fresh:
                return False
            self._preempt_last()
        sequence.pages = pages
        if not sequence.computed:
            sequence.cached_tokens = len(shared) * PAGE_TOKENS
        sequence.computed = len(shared) * PAGE_TOKENS
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=attrgetter("rank"))
        return True

    def _has_slot(self) -> bool:
        return len(self.running) < self._limits.max_batch

    def _preempt_last(self) -> Sequence:
        """Preempts the lowest rank. Its full pages stay cached, so it often resumes cheaply."""
        sequence = self.running[-1]
        self.remove(sequence)
        insort(self.waiting, sequence, key=attrgetter("rank"))
        return sequence


def _is_being_computed(sequence: Sequence, page: int, step: _Step) -> bool:
    """Whether another sequence computes this page now, as happens with `n` above 1."""
    return any(
        chunk.start // PAGE_TOKENS <= page < chunk.end // PAGE_TOKENS
        and other.key(page) == sequence.key(page)
        for other, chunk in step.chunks.items()
    )
