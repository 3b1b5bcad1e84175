"""The CPU time that the policy package adds to one call and to one job line."""

import argparse
import random
import time
from collections import deque
from collections.abc import Callable

from crossdock_policies.claim import Claim
from crossdock_policies.classify import Classifier
from crossdock_policies.deadlines.demand import JobDemand, JobPart
from crossdock_policies.facts import Facts
from crossdock_policies.fleet.affinity import prefix_hashes
from crossdock_policies.fleet.fleet import EndpointStatus
from crossdock_policies.policy.load import load_policy
from crossdock_policies.scheduler.scheduler import Scheduler

ROUNDS, REPEATS = 7, 5000
NEEDS = frozenset({"chat"})
POLICY = load_policy(
    """
version: 1
pools:
  gpu: {accelerator: gpu, endpoints: []}
  tpu: {accelerator: tpu, endpoints: []}
classify:
  - {name: a, when: '"job" in labels && labels.job == "eval"', lane: batch, eval: true}
  - {name: b, when: 'prompt_tokens > 30000 && !stream', lane: batch}
  - {name: c, when: 'tenant == "crawler"', lane: batch}
  - {name: d, when: 'headers["x-team"] == "research"', lane: batch}
  - {name: e, when: 'model.startsWith("judge-")', lane: batch}
lanes:
  interactive: {pools: [gpu], spill: [tpu], ttft_p95: 500ms}
  batch: {pools: [tpu], backfill: [gpu]}
""",
    "benchmark",
)


def microseconds(step: Callable[[float], object]) -> float:
    rounds = []
    for number in range(ROUNDS):
        started = time.process_time()
        for index in range(REPEATS):
            step((number * REPEATS + index) / 1000)
        rounds.append((time.process_time() - started) / REPEATS * 1e6)
    return sorted(rounds)[ROUNDS // 2]


def scheduler_with(endpoints: int, pool: str = "gpu") -> Scheduler:
    scheduler = Scheduler(POLICY, 0.0)
    for index in range(endpoints):
        status = EndpointStatus(pool, f"http://e{index}", True, frozenset({"m"}), NEEDS)
        scheduler.endpoint_changed(status, 0.0)
    return scheduler


def call_cost(endpoints: int) -> float:
    """Classify, hash a 1 KB prompt, place, first token and finish, with 32 calls in flight."""
    classifier, scheduler = Classifier(POLICY), scheduler_with(endpoints)
    rng = random.Random(1)
    prompts = deque(rng.randbytes(rng.randint(900, 1100)) for _ in range(1000))
    running: deque[Claim] = deque()

    def step(now: float) -> None:
        prompts.rotate()
        tokens = len(prompts[0]) // 4
        facts = Facts(model="m", tenant="search", stream=True, prompt_tokens=tokens)
        lane, prefix = classifier.classify(facts).lane, prefix_hashes(prompts[0])
        claim = Claim(
            lane=lane, model="m", needs=NEEDS, stream=True, prompt_tokens=tokens, prefix=prefix
        )
        scheduler.arrived(claim, now)
        running.append(claim)
        if len(running) > 32:
            scheduler.first_token(running[-8], now)
            scheduler.finished(running.popleft(), now, tokens, 20)

    return microseconds(step)


def line_cost() -> float:
    """Queue, start and finish a line on a full pool, and ask for more after every eighth."""
    scheduler = scheduler_with(1, "tpu")
    part = JobPart("m", NEEDS, 10**6, 10**6, 250, 20)
    scheduler.job_changed(JobDemand("job", "", 1e6, False, None, False, (part,)), 0.0)
    held: deque[Claim] = deque()

    def step(now: float) -> None:
        held.append(Claim(lane="batch", model="m", needs=NEEDS, job="job", prompt_tokens=250))
        scheduler.arrived(held[-1], now)
        if len(held) > 128:
            scheduler.finished(held.popleft(), now, 250, 20)
        if round(now * 1000) % 8 == 0:
            scheduler.wanted_lines(now)

    return microseconds(step)


def main(options: argparse.Namespace) -> None:
    for endpoints in (1, 10, 1000):
        print(f"A call among {endpoints:,} endpoints: {call_cost(endpoints):.1f} µs")
    print(f"A job line: {line_cost():.1f} µs")
    print(f"An idle tick with 1,000 endpoints: {microseconds(scheduler_with(1000).tick):.1f} µs")
