"""A model of one engine: continuous batching, chunked prefill, priority and a prefix cache.

A step decodes one token of every running sequence and prefills up to one chunk, so its time
grows with load. As in vLLM, priority orders the waiting sequences, and does not interrupt a
prefill. Steps that only decode are taken together, which is what makes replays quick.
"""

import heapq
import math
from collections import OrderedDict, deque

import msgspec

from crossdock_backends.dialects import DIALECTS
from crossdock_policies.claim import Claim
from crossdock_policies.policy.schema import Pool, Profile
from crossdock_policies.sim.profiles import profile_of
from crossdock_policies.sim.traces import BLOCK_TOKENS, TraceCall


class Sequence(msgspec.Struct, eq=False):
    """One request inside a simulated engine."""

    call: TraceCall
    urgent: bool
    claim: Claim | None = None
    prefill_left: int | None = None
    """The prompt tokens left to prefill; None until the engine admits it."""
    last_step: int | None = None
    """The step that ends it, once it is decoding."""
    gone: bool = False


class PrefixCache:
    """An LRU cache of prompt blocks."""

    def __init__(self, tokens: int) -> None:
        self._capacity = tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def use(self, call: TraceCall) -> int:
        """Caches a prompt, and returns how many of its tokens were cached already."""
        hits = 0
        for block in call.prefix:
            if block not in self._blocks:
                break
            hits += 1
        for block in reversed(call.prefix):  # so that a prompt's end is evicted before its start
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)
        return min(hits * BLOCK_TOKENS, max(0, call.prompt_tokens - 1))


class BatchingEngine:
    """A simulated engine. The replay calls `advance` at `next_event`.

    An engine that `runs_ahead` schedules each step while the one before it runs, as vLLM's
    asynchronous scheduling does. A request that finds it busy therefore waits one more step.
    """

    def __init__(self, profile: Profile, honours_priority: bool, runs_ahead: bool = False) -> None:
        self.next_event = math.inf
        self.working_seconds = 0.0
        """Time spent on tokens, which leaves out each step's fixed time."""
        self.cached_tokens = 0
        self._profile = profile
        self._fixed_seconds = profile.step_ms / 1000
        self._cache = PrefixCache(profile.cache_tokens)
        self._urgent: deque[Sequence] = deque()
        self._deferrable: deque[Sequence] = deque() if honours_priority else self._urgent
        self._runs_ahead = runs_ahead
        self._unseen: deque[tuple[int, Sequence]] = deque()
        """Arrivals, each with the first step that may hold it."""
        self._prefilling: Sequence | None = None
        self._is_full = False
        self._prefilled: list[Sequence] = []
        self._endings: list[tuple[int, int, Sequence]] = []
        self._decoding = self._context = self._memory = self._step = self._admitted = 0
        # The run of equal steps that is under way.
        self._began = self._step_seconds = 0.0
        self._steps = 0

    @property
    def kv_usage(self) -> float:
        return self._memory / self._profile.cache_tokens

    def submit(self, sequence: Sequence, now: float) -> None:
        step = self._step
        if self._runs_ahead and self._steps:
            step += min(self._steps, math.ceil((now - self._began) / self._step_seconds)) + 1
        self._unseen.append((step, sequence))
        self._interrupt(now)

    def abort(self, sequence: Sequence, now: float) -> int:
        """Drops a sequence, and returns the tokens that it had generated."""
        generated = 0
        if sequence.last_step is not None:
            step = self._step + int((now - self._began) / self._step_seconds)
            generated = sequence.call.output_tokens - max(0, sequence.last_step - step)
        self._release(sequence)
        self._interrupt(now)
        return generated

    def remember(self, call: TraceCall) -> None:
        """Caches an aborted call's tokens, unless waiting sequences need the memory."""
        if not self._is_full:
            self._cache.use(call)

    def advance(self, now: float) -> tuple[list[Sequence], list[Sequence]]:
        """Returns the sequences that get their first token now, and those that end."""
        self._step += self._steps
        self._context += self._decoding * self._steps
        self.working_seconds += (self._step_seconds - self._fixed_seconds) * self._steps
        started = [sequence for sequence in self._prefilled if not sequence.gone]
        self._prefilled.clear()
        for sequence in started:
            sequence.last_step = self._step + max(0, sequence.call.output_tokens - 1)
            self._admitted += 1
            heapq.heappush(self._endings, (sequence.last_step, self._admitted, sequence))
            self._decoding += 1
            self._context += sequence.call.prompt_tokens
        ended = []
        while self._endings and (self._endings[0][0] <= self._step or self._endings[0][2].gone):
            sequence = heapq.heappop(self._endings)[2]
            if not sequence.gone:
                self._release(sequence)
                ended.append(sequence)
        self._begin(now)
        return started, ended

    def _interrupt(self, now: float) -> None:
        """Look at the queue again as soon as the current step ends."""
        if self.next_event == math.inf:
            self._begin(now)
        elif self._steps > 1:
            self._steps = min(self._steps, math.ceil((now - self._began) / self._step_seconds))
            self.next_event = max(now, self._began + self._steps * self._step_seconds)

    def _begin(self, now: float) -> None:
        profile = self._profile
        is_busy = self._decoding or self._prefilling
        while self._unseen and (self._unseen[0][0] <= self._step or not is_busy):
            sequence = self._unseen.popleft()[1]
            (self._urgent if sequence.urgent else self._deferrable).append(sequence)
        tokens = self._prefill() if self._prefilling or self._urgent or self._deferrable else 0
        if not tokens and not self._decoding:
            self.next_event, self._steps = math.inf, 0
            return
        self._steps = 1 if tokens or self._unseen else max(1, self._endings[0][0] - self._step)
        milliseconds = (
            self._decoding * profile.sequence_ms + self._context * profile.context_ms / 1e3
        )
        self._step_seconds = (
            self._fixed_seconds + milliseconds / 1000 + tokens / profile.prefill_tokens_per_second
        )
        self._began = now
        self.next_event = now + self._steps * self._step_seconds

    def _prefill(self) -> int:
        budget = self._profile.prefill_chunk
        while budget and (sequence := self._prefilling or self._admit()):
            taken = min(budget, sequence.prefill_left or 0)
            budget -= taken
            sequence.prefill_left = (sequence.prefill_left or 0) - taken
            self._prefilling = sequence if sequence.prefill_left else None
            if not sequence.prefill_left:
                self._prefilled.append(sequence)
        return self._profile.prefill_chunk - budget

    def _admit(self) -> Sequence | None:
        while queue := self._urgent or self._deferrable:
            if queue[0].gone:
                queue.popleft()
                continue
            call = queue[0].call
            size = call.prompt_tokens + call.output_tokens
            self._is_full = self._memory > 0 and self._memory + size > self._profile.cache_tokens
            if self._is_full:
                return None
            self._memory += size
            cached = self._cache.use(call) if call.prefix else 0
            self.cached_tokens += cached
            queue[0].prefill_left = max(1, call.prompt_tokens - cached)
            return queue.popleft()
        self._is_full = False
        return None

    def _release(self, sequence: Sequence) -> None:
        call, sequence.gone = sequence.call, True
        if sequence.prefill_left is not None:
            self._memory -= call.prompt_tokens + call.output_tokens
        if sequence is self._prefilling:
            self._prefilling = None
        if sequence.last_step is not None:
            decoded = max(0, call.output_tokens - 1) - (sequence.last_step - self._step)
            self._decoding -= 1
            self._context -= call.prompt_tokens + decoded


def engine_for(pool: Pool) -> BatchingEngine:
    sends_priority = bool(DIALECTS[pool.engine].priorities(pool.priority))
    # A CPU has no device work to overlap the scheduler with.
    return BatchingEngine(profile_of(pool)[0], sends_priority, pool.accelerator != "cpu")
