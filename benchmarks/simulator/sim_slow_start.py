"""Simulated: a job on a pool that takes 10 minutes to start from zero, against hindsight.

The production scheduler plans, and an autoscaler polls its figure every 15 s. An endpoint is paid
for from when it is asked for. Hindsight knows every line: at the submit it starts the fewest
endpoints that meet the deadline, and it stops each as its last line ends. Lines have the lengths of
Azure's conversation trace, on a large model.
"""

import argparse
import json
import math
import random
from pathlib import Path

from crossdock_policies.policy.load import load_policy
from crossdock_policies.sim.autoscaler import Autoscaled
from crossdock_policies.sim.replay import Replay, imagined_endpoints
from crossdock_policies.sim.traces import TraceCall, read_trace
from crossdock_policies.sim.workload import TraceJob, Workload

START = 600
SUBMIT = 7200
"""By then an earlier job has ended, and the pool is at zero again."""
CASES = [(15, 3), (15, 12), (30, 2), (30, 8), (60, 1), (60, 5), (120, 3), (240, 2), (480, 1.5)]
"""Minutes to the deadline, and about how many endpoints the job keeps busy until then."""
KNOWN = {
    "given": "`start_time` is given, and the pool has run an earlier job",
    "measured": "both the start and the lines were measured on an earlier job",
    "nothing": "the router has seen neither a start nor a line",
}


def policy_with(**settings):
    profile = {"prefill_tokens_per_second": 3000, "step_ms": 60}
    pool = {"accelerator": "tpu", "engine": "vllm", "endpoints": [], "max_concurrency": 32}
    pool |= {"billing": "on_demand", "profile": profile} | settings
    lanes = {"interactive": {"pools": ["tpu"]}, "batch": {"pools": ["tpu"]}}
    return load_policy(json.dumps({"version": 1, "pools": {"tpu": pool}, "lanes": lanes}), "pool")


def on_fixed_fleet(lines, endpoints: int, seconds: float):
    policy = policy_with()
    fleet = imagined_endpoints(policy, {"tpu": endpoints})
    return Replay(policy, Workload((), [TraceJob(0, seconds, lines)]), fleet).run()


def hindsight(lines, deadline: float, endpoints: int) -> tuple[int, float]:
    """Its endpoints and their hours. `endpoints` is a lower bound."""
    while not (record := on_fixed_fleet(lines, endpoints, deadline - START)).jobs[0].finished:
        endpoints += 1
    return endpoints, sum(START + e.busy_until for e in record.endpoints) / 3600


def planned(lines, deadline: float, earlier, known: str, submit: float):
    policy = policy_with(**({"start_time": "10m"} if known == "given" else {}))
    jobs = [TraceJob(submit, submit + deadline, lines)]
    if known != "nothing":
        jobs.append(TraceJob(0, 3600, earlier))
    record = Replay(policy, Workload((), jobs), [], autoscaled={"tpu": Autoscaled(START)}).run()
    used = [endpoint for endpoint in record.endpoints if endpoint.asked_at >= SUBMIT]
    hours = sum(endpoint.billed_seconds(True, record.seconds) for endpoint in used) / 3600
    return record.jobs[-1].finished is not None, len(used), hours


def measure(data: Path, minutes: list[int], known: list[str], seed: int) -> None:
    name = "AzureLLMInferenceTrace_conv.csv"
    trace = read_trace((data / "traces" / name).read_bytes(), name)
    lengths = [TraceCall(0, call.prompt_tokens, call.output_tokens) for call in trace]
    earlier = random.Random(seed).choices(lengths, k=2000)
    rate = len(earlier) / on_fixed_fleet(earlier, 1, 86_400).seconds
    print("\n".join(f"{name}: {KNOWN[name]}" for name in known))
    print(f"\n| deadline | lines | hindsight's endpoints | its hours | {' | '.join(known)} |")
    print("|---" * (4 + len(known)) + "|")
    for due, size in (case for case in CASES if not minutes or case[0] in minutes):
        chance, deadline = random.Random(f"{seed} {due} {size}"), due * 60
        size *= chance.uniform(0.85, 1.15)
        lines = chance.choices(lengths, k=int(size * rate * (deadline - START)))
        fewest, least = hindsight(lines, deadline, max(1, math.ceil(size * 0.93)))
        submit, cells = SUBMIT + chance.uniform(0, 15), []
        for knowledge in known:
            met, used, hours = planned(lines, deadline, earlier, knowledge, submit)
            cells.append(f"{hours / least:.2f} on {used}{'' if met else ', LATE'}")
        row = f"| {due} min | {len(lines):,} | {fewest} | {least:.2f} | {' | '.join(cells)} |"
        print(row, flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))
    parser.add_argument("--minutes", type=int, nargs="+", default=[], help="only these deadlines")
    parser.add_argument("--known", nargs="+", choices=KNOWN, default=list(KNOWN))
    parser.add_argument("--seed", type=int, default=1)


def main(options: argparse.Namespace) -> None:
    measure(**vars(options))
