"""Simulated: prefix hits of the Mooncake trace on 8 endpoints, against one shared cache."""

import argparse
from pathlib import Path

from benchmarks.report import print_header
from crossdock_policies.policy.load import load_policy
from crossdock_policies.sim.engine import PrefixCache
from crossdock_policies.sim.profiles import profile_of
from crossdock_policies.sim.replay import Replay, imagined_endpoints
from crossdock_policies.sim.traces import read_trace
from crossdock_policies.sim.workload import build_workload

ENDPOINTS = 8
POLICY = """
version: 1
pools:
  gpu: {accelerator: gpu, chip: CHIP, engine: vllm, endpoints: []}
lanes:
  interactive: {pools: [gpu]}
affinity: {enabled: ENABLED}
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))


def main(options: argparse.Namespace) -> None:
    path = options.data / "traces/mooncake_conversation_trace.jsonl"
    calls = read_trace(path.read_bytes(), str(path))
    print_header(
        "chip",
        "load",
        "affinity",
        "hits",
        "of one shared cache",
        "busiest endpoint / mean",
        "first token p50",
    )
    for chip, load, enabled in [
        ("h100", 1, "off"),
        ("h100", 1, "on"),
        ("h100", 2, "on"),
        ("h200", 1, "on"),
        ("h200", 2, "on"),
    ]:
        policy = load_policy(POLICY.replace("CHIP", chip).replace("ENABLED", enabled), "benchmark")
        shared = PrefixCache(ENDPOINTS * profile_of(policy.pools["gpu"])[0].cache_tokens)
        best = sum(map(shared.use, calls)) / sum(call.prompt_tokens for call in calls)
        workload = build_workload(calls, [], job_every=600, deadline=600, load=load)
        endpoints = imagined_endpoints(policy, {"gpu": ENDPOINTS})
        result = Replay(policy, workload, endpoints).run().summary(policy)
        pool = result.pools[0]
        print(
            f"| {chip} | {load} | {enabled} | {pool.prefix_hits:.1%} "
            f"| {pool.prefix_hits / best:.0%} | {pool.peak_to_mean_load:.2f} "
            f"| {result.first_token_p50:.2f} s |",
            flush=True,
        )
