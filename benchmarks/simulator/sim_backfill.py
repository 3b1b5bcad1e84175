"""Simulated: bursts of chat and a flood of batch lines on one engine with 64 slots.

The engine takes 100 ms to a first token and 20 ms for each further one, whatever its load.
"""

import argparse
import heapq
import math
import random
from itertools import count

from benchmarks.report import print_header
from crossdock_policies.policy.load import load_policy
from crossdock_policies.sim.baselines import strategies
from crossdock_policies.sim.engine import Sequence
from crossdock_policies.sim.replay import Replay, imagined_endpoints
from crossdock_policies.sim.traces import TraceCall
from crossdock_policies.sim.workload import TraceJob, Workload

SECONDS = 120
PREFILL_SECONDS = 0.1
TOKEN_SECONDS = 0.02
POLICY = """
version: 1
pools:
  gpu: {accelerator: gpu, engine: vllm, endpoints: [http://gpu], max_concurrency: 64}
  tpu: {accelerator: tpu, endpoints: []}
lanes:
  interactive: {pools: [gpu], ttft_p95: 150ms}
  batch: {pools: [tpu], backfill: [gpu]}
"""


class SteadyEngine:
    """A stand-in for `BatchingEngine` whose speed does not depend on its load."""

    kv_usage = 0.0

    def __init__(self, pool: object) -> None:
        self.working_seconds, self.cached_tokens = 0.0, 0
        self._events: list[tuple[float, int, bool, Sequence]] = []
        self._order = count()
        self._first: dict[Sequence, float] = {}

    @property
    def next_event(self) -> float:
        return self._events[0][0] if self._events else math.inf

    def submit(self, sequence: Sequence, now: float) -> None:
        first = self._first[sequence] = now + PREFILL_SECONDS
        last = first + TOKEN_SECONDS * (sequence.call.output_tokens - 1)
        heapq.heappush(self._events, (first, next(self._order), False, sequence))
        heapq.heappush(self._events, (last, next(self._order), True, sequence))

    def abort(self, sequence: Sequence, now: float) -> int:
        sequence.gone = True
        return max(0, math.floor((now - self._first.pop(sequence)) / TOKEN_SECONDS) + 1)

    def remember(self, call: TraceCall) -> None:
        """It has no cache: every start takes the whole prefill."""

    def advance(self, now: float) -> tuple[list[Sequence], list[Sequence]]:
        _, _, is_last, sequence = heapq.heappop(self._events)
        due = [] if sequence.gone else [sequence]
        return ([], due) if is_last else (due, [])


def workload(burst: int, line_tokens: int) -> Workload:
    """A burst every five seconds on average, its calls spread over 200 ms."""
    rng = random.Random(1)
    starts = [5 * index + rng.uniform(0, 3) for index in range(SECONDS // 5)]
    times = sorted(start + rng.uniform(0, 0.2) for start in starts for _ in range(burst))
    calls = [TraceCall(at, 200, rng.randint(25, 75)) for at in times]
    sizes = (rng.randint(line_tokens // 2, line_tokens * 3 // 2) for _ in range(40_000))
    lines = [TraceCall(0, 200, size) for size in sizes]
    return Workload(calls, [TraceJob(0, SECONDS, lines)], SECONDS)


def main(options: argparse.Namespace) -> None:
    print_header(
        "calls in a burst", "tokens a line", "strategy", "chat p95 / idle", "slot time kept"
    )
    found = strategies(load_policy(POLICY, "benchmark"))
    for burst, line_tokens in [(16, 50), (32, 50), (32, 200), (56, 50), (56, 200)]:
        for strategy in [*found["crossdock"], *found["saturation-gate"][3::2]]:
            policy = strategy.policy
            replay = Replay(
                policy,
                workload(burst, line_tokens),
                imagined_endpoints(policy),
                placement=strategy.placement,
                engine=SteadyEngine,
            )
            result = replay.run().summary(policy)
            print(
                f"| {burst} | {line_tokens} | {strategy.name} {strategy.setting}".rstrip()
                + f" | {result.first_token_p95 / PREFILL_SECONDS:.2f} "
                f"| {result.pools[0].slot_use:.1%} |"
            )
