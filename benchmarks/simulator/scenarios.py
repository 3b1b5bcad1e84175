"""Simulated: the scheduler's fixed scenarios. Run it before and after a change to the scheduler.

Each is a fixed fleet that is barely large enough, so that a worse decision shows in its row.
"""

import argparse
import json
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from benchmarks.report import print_header
from benchmarks.simulator import sim_backfill
from crossdock_policies.facts import Facts
from crossdock_policies.policy.load import load_policy
from crossdock_policies.sim.replay import Replay, imagined_endpoints
from crossdock_policies.sim.traces import read_trace
from crossdock_policies.sim.workload import TraceJob, Workload, build_workload

GPU = {"accelerator": "gpu", "chip": "h100", "usd_per_endpoint_hour": 6}
TPU = {"accelerator": "tpu", "chip": "v6e", "usd_per_endpoint_hour": 2.7}
ON_DEMAND = TPU | {"billing": "on_demand"}
GOAL = {"ttft_p95": "500ms"}
SPILL = GOAL | {"spill": ["tpu"]}
BACKFILL = {"backfill": ["gpu"]}


def replay(workload, gpus, tpus, chat, batch, *, tpu=TPU, tenants=(), **options):
    engine = {"engine": "vllm", "priority": "low_first", "endpoints": []}
    data = {
        "version": 1,
        "pools": {"gpu": GPU | engine, "tpu": tpu | engine},
        "lanes": {"interactive": {"pools": ["gpu"]} | chat, "batch": {"pools": ["tpu"]} | batch},
    }
    if tenants:
        data["tenants"] = {name: {"key_env": name} for name in tenants}
    policy = load_policy(json.dumps(data), "scenario")
    endpoints = imagined_endpoints(policy, {"gpu": gpus, "tpu": tpus})
    record = Replay(policy, workload, endpoints, **options).run()
    return record, record.summary(policy)


def scenarios(traces: Path) -> Iterator[tuple]:
    names = ["AzureLLMInferenceTrace_conv.csv", "AzureLLMInferenceTrace_code.csv"]
    names += ["mooncake_conversation_trace.jsonl", "reasoning_lines.csv"]
    chat, code, mooncake, long = (read_trace((traces / name).read_bytes(), name) for name in names)

    def azure(load, lines=code, due=1200):
        times = {"job_every": 600 / load, "deadline": due / load}
        return build_workload(chat, lines, **times, load=load, keep_up=True)

    yield "one GPU for both lanes", *replay(azure(1), 1, 0, SPILL, BACKFILL)
    yield "spill to TPUs", *replay(azure(4), 1, 4, SPILL, BACKFILL)
    yield "spill and backfill", *replay(azure(4), 2, 2, SPILL, BACKFILL)
    yield "tight deadlines", *replay(azure(8), 5, 2, SPILL, BACKFILL)
    yield "backfill alone", *replay(azure(8), 7, 0, GOAL, BACKFILL)
    yield "a goal per token", *replay(azure(4), 4, 0, GOAL | {"tpot_p95": "25ms"}, BACKFILL)
    yield "no goal", *replay(azure(4), 4, 0, {}, BACKFILL)
    yield "on-demand TPUs", *replay(azure(4), 3, 3, GOAL, BACKFILL, tpu=ON_DEMAND)
    yield "chat alone", *replay(azure(8, []), 6, 0, GOAL, {})
    yield "overload", *replay(azure(8, []), 3, 0, GOAL | {"max_wait": "2s"}, {})
    shared = build_workload(mooncake, [], job_every=600, deadline=600, load=2)
    yield "shared prefixes", *replay(shared, 8, 0, {"ttft_p95": "2s"}, {})

    reasoning = Workload(azure(1).calls[:9000], [TraceJob(0, 2400, long[:1500])], 1800)
    yield "reasoning lines beside chat", *replay(reasoning, 2, 0, GOAL, BACKFILL)
    roomy = TPU | {"max_concurrency": 64, "cache_tokens": 113_000}
    shared_tpus = {"pools": ["tpu"], "ttft_p95": "1s"}
    yield "lines fill the cache", *replay(reasoning, 0, 3, shared_tpus, {}, tpu=roomy)
    tail = Workload(chat[:200], [TraceJob(0, 330, long[:100])], 60)
    yield "a long last line on slow TPUs", *replay(tail, 1, 2, GOAL, BACKFILL)

    rng = random.Random(1)
    calls = [
        msgspec.structs.replace(call, facts=Facts(model="simulated", tenant="a", stream=True))
        for call in azure(4).calls[:5000]
    ]
    jobs = [TraceJob(0, 900, code[:6000], "a")]
    for number in range(40):
        at, lines = rng.uniform(0, 200), code[6000 + 60 * number :][: rng.randint(5, 60)]
        jobs.append(TraceJob(at, at + rng.choice([60, 600]), lines, rng.choice("bc")))
    crowd = Workload(calls, jobs, calls[-1].at)
    yield "small jobs beside a large one", *replay(crowd, 3, 1, GOAL, BACKFILL, tenants="abc")

    for tokens in (50, 200):
        bursts = sim_backfill.workload(56, tokens)
        bursts = replace(bursts, jobs=[replace(job, lines=job.lines[:9000]) for job in bursts.jobs])
        steady = {"engine": sim_backfill.SteadyEngine}
        outcome = replay(bursts, 1, 0, {"ttft_p95": "150ms"}, BACKFILL, **steady)
        yield f"bursts, lines of {tokens} tokens", *outcome


def figures(traces: Path) -> Iterator[tuple[str, dict[str, float]]]:
    for name, record, result in scenarios(traces):
        waits = [(job.finished or job.deadline) - job.submitted for job in record.jobs]
        row = {
            "within the goal, %": 100 * (result.within_goal or 0),
            "first token p95, ms": 1000 * result.first_token_p95,
            "token p95, ms": 1000 * result.token_seconds_p95,
            "refused": result.refused,
            "late jobs": result.jobs - result.deadlines_met,
            "lines": result.lines,
            "mean job, s": sum(waits) / max(1, len(waits)),
            "preempted": result.preemptions,
            "cached, %": 100 * result.pools[0].prefix_hits,
            "$": result.usd,
        }
        yield name, row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))


def main(options: argparse.Namespace) -> None:
    for number, (name, row) in enumerate(figures(options.data / "traces")):
        if not number:
            print_header("scenario", *row)
        print(f"| {name} | {' | '.join(f'{value:.4g}' for value in row.values())} |", flush=True)
