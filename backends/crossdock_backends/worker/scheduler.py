"""Decides which tokens each step runs. It keeps two queues and touches no tensor."""

import itertools
from bisect import insort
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


class _Step:
    """A step that is being filled. `before` is the step that the device still runs, if any."""

    def __init__(self, budget: int, before: dict[Sequence, Chunk]) -> None:
        self.budget, self.before = budget, before
        self.chunks: dict[Sequence, Chunk] = {}
        self._scoring_budget = SCORED_TOKENS_PER_STEP
        ends = itertools.accumulate(chunk.outputs for chunk in before.values())
        self._last_rows = {sequence: end - 1 for sequence, end in zip(before, ends, strict=True)}

    def start(self, sequence: Sequence) -> int:
        """The position of the sequence's next chunk."""
        chunk = self.before.get(sequence)
        return chunk.end if chunk and chunk.pages is sequence.pages else sequence.computed

    def unlaunched(self, sequence: Sequence) -> int:
        """The tokens left to run. With none, the step before is sampling the next one."""
        return len(sequence.tokens) - self.start(sequence)

    def add(self, sequence: Sequence) -> None:
        start = self.start(sequence)
        if start == len(sequence.tokens):
            self.chunks[sequence] = Chunk([~self._last_rows[sequence]], start, sequence.pages, 1)
            self.budget -= 1
            return
        size = min(len(sequence.tokens) - start, self.budget)
        if sequence.scoring:
            size = min(size, self._scoring_budget)
            self._scoring_budget -= size
        if size:
            self.chunks[sequence] = sequence.next_chunk(start, size)
            self.budget -= size

    def computes(self, sequence: Sequence, page: int) -> bool:
        """Whether another sequence computes this page now, as happens with `n` above 1."""
        return any(
            # A page whose last token is still on the device has no key yet.
            chunk.start // PAGE_TOKENS <= page < min(chunk.end, len(other.tokens)) // PAGE_TOKENS
            and other.key(page) == sequence.key(page)
            for other, chunk in itertools.chain(self.before.items(), self.chunks.items())
        )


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

    def schedule(self, before: dict[Sequence, Chunk]) -> dict[Sequence, Chunk]:
        """Fills the step after the unfinished `before`, one priority at a time, urgent first."""
        full = self._limits.step_tokens
        step = _Step(full, before)
        priority = self._priority_after(None)
        if priority is not None and priority > 0:
            # Urgent work may arrive at any time, and waits for every step that has been launched.
            step.budget = max(full // (4 if before else 2), self._limits.max_batch)
        while priority is not None:
            self._fill(step, priority)
            if any(not it.generated and step.unlaunched(it) for it in step.chunks):
                break  # A first token is due, and less urgent work would only delay it.
            if step.chunks:
                # Less urgent work shares the step, but prefills only in small chunks.
                riders = sum(sequence.priority > priority for sequence in self.running)
                step.budget = min(step.budget, riders + max(full // 8, 1))
            priority = self._priority_after(priority)
        return step.chunks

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
        for sequence in sorted(peers, key=lambda peer: step.unlaunched(peer) > 1):
            if step.budget and sequence.pages and self._grow(sequence, step):
                step.add(sequence)
        while step.budget and self.waiting and self.waiting[0].priority == priority:
            sequence = self.waiting[0]
            if not self._admit(sequence, step):
                return
            step.add(sequence)

    def _grow(self, sequence: Sequence, step: _Step) -> bool:
        """Allocates a page for the next token, preempting the lowest rank, even this sequence."""
        is_sampling = not step.unlaunched(sequence)
        if is_sampling and sequence.generated + 1 >= sequence.max_tokens:
            return False
        while len(sequence.pages) < pages_for(len(sequence.tokens) + is_sampling):
            if page := self.pool.take([], 1):
                sequence.pages += page
            elif is_sampling and self.running[-1] is sequence:
                return False  # Preempting it now would discard the same token again and again.
            elif self._preempt_last() is sequence:
                return False
        return True

    def _admit(self, sequence: Sequence, step: _Step) -> bool:
        reusable = sequence.reusable_pages if self._prefix_cache else 0
        shared = self.pool.find(map(sequence.key, range(reusable)))
        if len(shared) < reusable and step.computes(sequence, len(shared)):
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
