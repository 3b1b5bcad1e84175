"""Simulated: nights of jobs on two spot pools and an on-demand pool, against tuned baselines.

Each night has three jobs, which take 2 to 8 hours each on the whole on-demand pool. They are
submitted at once, and each is due at 1.25, 1.5 or 2 times the least time in which it and the jobs
before it could end. Each pool has at most four endpoints. A start takes ten minutes and is paid
for, spot costs 0.3 of on demand, and a reclaim gives no notice. The production scheduler plans once
a minute, knows nothing of the pools or the jobs at first, and keeps what it learns between nights.

The planner is tuned on generated zones only. With --traces, a folder of skypilot-org/spot-traces
such as availability/1-node/aws-02-15-2023, every pair of its zones is run instead.
"""

import argparse
import itertools
import json
import random
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import print_table
from benchmarks.simulator import spot_baselines as baselines
from crossdock_policies.policy.load import load_policy
from crossdock_policies.sim.autoscaler import Autoscaled
from crossdock_policies.sim.replay import Replay, imagined_endpoints
from crossdock_policies.sim.results import percentile
from crossdock_policies.sim.spot import Availability, generate, read_availability
from crossdock_policies.sim.traces import TraceCall
from crossdock_policies.sim.workload import TraceJob, Workload

ENDPOINTS, SLOTS, START, SPOT_PRICE, TICK = 4, 2, 600, 0.3, 60
FACTORS = (1.25, 1.5, 2.0)
NIGHT_SECONDS = 50 * 3600
"""Nights are this far apart, so that the longest deadline falls before the next submit."""
TOKEN_SECONDS, LINE_TOKENS = 0.1, (600, 1800)
BASELINES = {
    "spot until the last safe moment": [
        partial(baselines.last_safe_moment, at_once=pools, keeps_spot=keeps)
        for pools in (1, 2)
        for keeps in (False, True)
    ],
    "Uniform Progress": [partial(baselines.uniform_progress, at_once=pools) for pools in (1, 2)],
    "on demand only": [baselines.on_demand_only],
}


class Outcome(NamedTuple):
    factor: float
    missed: int
    ours: float
    best_possible: float
    theirs: dict[str, list[float]]


def spot_policy():
    def pool(name, billing, price):
        scale = {"deployment": name, "max": ENDPOINTS}
        profile = {"prefill_tokens_per_second": 1e6, "step_ms": TOKEN_SECONDS * 1000}
        return {
            "accelerator": "tpu",
            "engine": "vllm",
            "endpoints": f"k8s+http://{name}",
            "scale": scale,
            "max_concurrency": SLOTS,
            "start_time": f"{START}s",
            "billing": billing,
            "usd_per_endpoint_hour": price,
            "profile": profile,
        }

    pools = {name: pool(name, "spot", SPOT_PRICE) for name in ("spot-a", "spot-b")}
    pools["paid"] = pool("paid", "on_demand", 1)
    lanes = {"interactive": {"pools": ["paid"]}, "batch": {"pools": list(pools)}}
    return load_policy(json.dumps({"version": 1, "pools": pools, "lanes": lanes}), "spot")


def jobs_of(chance: random.Random, submitted: float, factor: float):
    """Returns the night's jobs, and the hours that each takes on a whole pool."""
    jobs, hours = [], []
    for _ in range(3):
        lines, left = [], chance.uniform(2, 8) * 3600 * ENDPOINTS * SLOTS / TOKEN_SECONDS
        # Jobs differ in the length of their answers, which the planner is not told.
        scale = chance.uniform(0.6, 1.4)
        while left > 0:
            lines.append(TraceCall(0, 100, int(scale * chance.uniform(*LINE_TOKENS))))
            left -= lines[-1].output_tokens
        tokens = sum(line.output_tokens for line in lines)
        hours.append(tokens * TOKEN_SECONDS / ENDPOINTS / SLOTS / 3600)
        jobs.append(TraceJob(submitted, submitted + factor * (START + sum(hours) * 3600), lines))
    return jobs, hours


def run_pair(seed: str, zones: tuple[Availability, Availability], nights: int) -> list[Outcome]:
    chance, policy = random.Random(seed), spot_policy()
    factors = [FACTORS[number % 3] for number in range(nights)]
    chance.shuffle(factors)
    each_night = [jobs_of(chance, n * NIGHT_SECONDS, factor) for n, factor in enumerate(factors)]
    scaled = partial(Autoscaled, START, 0, ENDPOINTS, TICK, notice_seconds=0)
    autoscaled = {"spot-a": scaled(zones[0]), "spot-b": scaled(zones[1]), "paid": scaled()}
    workload = Workload((), [job for jobs, _ in each_night for job in jobs])
    fleet = imagined_endpoints(policy, dict.fromkeys(policy.pools, 0))
    record = Replay(policy, workload, fleet, autoscaled=autoscaled, tick_seconds=TICK).run()
    outcomes = []
    for number, (jobs, hours) in enumerate(each_night):
        began = number * NIGHT_SECONDS
        usd = sum(
            each.billed_seconds(True, record.seconds)
            * policy.pools[each.pool].usd_per_endpoint_hour
            for each in record.endpoints
            if began <= each.asked_at < began + NIGHT_SECONDS
        )
        minutes = range(began, began + NIGHT_SECONDS, TICK)
        states = [[zone.at(minute) > 0 for minute in minutes] for zone in zones]
        deadlines = [(job.deadline - began) / 3600 for job in jobs]
        night = baselines.Night(hours, deadlines, states, START / 3600, SPOT_PRICE)
        missed = sum(job.finished is None for job in record.jobs[3 * number : 3 * number + 3])
        theirs = {name: [tuned(night) for tuned in each] for name, each in BASELINES.items()}
        ours = usd / 3600 / ENDPOINTS
        outcomes.append(Outcome(factors[number], missed, ours, baselines.hindsight(night), theirs))
    return outcomes


def row(label: str, outcomes: list[Outcome]) -> list[str]:
    gaps = sorted(each.ours / each.best_possible - 1 for each in outcomes)
    jobs = 3 * len(outcomes)
    cells = [label, f"{jobs - sum(each.missed for each in outcomes):,} of {jobs:,}"]
    cells.append(f"{percentile(gaps, 0.5):.0%}, {percentile(gaps, 0.9):.0%}")
    for name, settings in BASELINES.items():
        # The baseline gets the setting that was best on these very nights.
        best = min(range(len(settings)), key=lambda n: sum(o.theirs[name][n] for o in outcomes))
        saved = statistics.median(1 - each.ours / each.theirs[name][best] for each in outcomes)
        total = 1 - sum(o.ours for o in outcomes) / sum(o.theirs[name][best] for o in outcomes)
        cells.append(f"{saved:.0%} ({total:.0%})")
    return cells


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--traces", type=Path, help="a folder of availability traces")
    parser.add_argument("--pairs", type=int, default=36, help="the pairs of zones to generate")
    parser.add_argument("--nights", type=int, default=12, help="the nights on each pair")


def main(options: argparse.Namespace) -> None:
    seconds = options.nights * NIGHT_SECONDS
    if options.traces:
        files = sorted(options.traces.glob("*.json"))
        zones = [read_availability(path.read_text(), path.name) for path in files]
        spare = min(zone.times[-1] for zone in zones) - seconds
        chance, pairs = random.Random(1), []
        for pair in itertools.combinations(zones, 2):
            start = chance.uniform(0, spare)
            pairs.append(
                tuple(Availability([at - start for at in z.times], z.shares) for z in pair)
            )
    else:
        pairs = [tuple(generate(f"{n} {z}", seconds) for z in "ab") for n in range(options.pairs)]
    with ProcessPoolExecutor() as processes:
        seeds = map(str, range(len(pairs)))
        found = processes.map(run_pair, seeds, pairs, itertools.repeat(options.nights))
        outcomes = [each for pair in found for each in pair]
    rows = [row(f"{f} times", [o for o in outcomes if o.factor == f]) for f in FACTORS]
    heads = ["deadlines", "met", "above hindsight: median, p90"]
    heads += [f"saved against {name}: median (total)" for name in BASELINES]
    print_table(heads, [*rows, row("all", outcomes)])
