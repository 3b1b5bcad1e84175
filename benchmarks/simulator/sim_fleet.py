"""Simulated: the cheapest fleet for a day of chat, jobs and agents, beside each baseline."""

import argparse
import csv
import statistics
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

from benchmarks.report import print_header
from crossdock_policies.policy.load import load_policy
from crossdock_policies.policy.schema import Policy
from crossdock_policies.sim.day.fleet import DayFleet, replay_day
from crossdock_policies.sim.day.load import DayLoad, build_day
from crossdock_policies.sim.day.sizing import BASELINES, DaySizer
from crossdock_policies.sim.hardware.models import model_named
from crossdock_policies.sim.profiles import Serving

GPU_CHIP_USD = 6.0
RATIOS = (0.25, 0.45, 0.9)
CHIPS = {"gpu": "h100", "tpu": "v6e"}
MODELS = ("qwen3-32b", "llama-3.1-8b")
LOADS = {
    "chat": DayLoad(20, job_lines=100_000, agent_runs=4000),
    "even": DayLoad(10, job_lines=200_000, agent_runs=4000),
    "jobs": DayLoad(5, job_lines=400_000, agent_runs=4000),
}
POLICY = """
version: 1
pools:
  gpu: {accelerator: gpu, engine: vllm, priority: low_first, endpoints: []}
  tpu: {accelerator: tpu, engine: vllm, priority: low_first, endpoints: []}
lanes:
  interactive: {pools: [gpu], ttft_p95: 1s, tpot_p95: 50ms}
  batch: {pools: [tpu]}
"""


def read_shape(data: Path) -> list[float]:
    """The file has no clock. Its busy hours begin four hours before its end, which is our 08:00."""
    with (data / "traces/day_rates.csv").open() as file:
        rates = [float(row["requests_per_second"]) for row in csv.DictReader(file)]
    return rates[-24:] + rates[:-24]


def serving(model: str, pool: str) -> Serving:
    return Serving.roomy(model_named(model), CHIPS[pool], "bf16")


def prices(model: str, ratio: float) -> dict[str, float]:
    per_chip = {"gpu": GPU_CHIP_USD, "tpu": GPU_CHIP_USD * ratio}
    return {pool: usd * serving(model, pool).chips for pool, usd in per_chip.items()}


def policy_for(model: str, billing: str) -> Policy:
    pools = {
        pool: {
            "profile": serving(model, pool).profile(),
            "usd_per_endpoint_hour": usd,
            "billing": billing,
        }
        for pool, usd in prices(model, RATIOS[1]).items()
    }
    return load_policy(POLICY, "benchmark").with_pools(pools)


def cell(fleet: DayFleet | None) -> str:
    if fleet is None:
        return "none"
    return f"{fleet.usd_per_hour:.0f} ({fleet.endpoints['gpu']}+{fleet.endpoints['tpu']})"


def size(models: list[str], loads: dict[str, DayLoad], billing: str) -> None:
    titles = ["model", "load", "price", "Crossdock", *BASELINES, "saving", "over the bound"]
    print_header(*titles)
    savings, gaps, seconds = [], [], {}
    for model, (name, load) in product(models, loads.items()):
        started, sizer = time.process_time(), DaySizer(policy_for(model, billing), load)
        for ratio in RATIOS:
            sizing = sizer.size(prices(model, ratio))
            ours, best, bound = sizing.fleets["crossdock"], sizing.best_baseline, sizing.lower_bound
            row = [model, name, str(ratio), *map(cell, sizing.fleets.values())]
            if ours and best:
                savings.append(1 - ours.usd_per_hour / best[1].usd_per_hour)
                row.append(f"{savings[-1]:.0%}")
            if ours and bound:
                gaps.append(ours.usd_per_hour / bound.usd_per_hour - 1)
                row.append(f"{gaps[-1]:.0%}")
            print(f"| {' | '.join(row)} |", flush=True)
        seconds[f"{model}, {name}"] = round(time.process_time() - started)
    for title, shares in (("Saving against the best baseline", savings), ("Over the bound", gaps)):
        if shares:
            median = statistics.median(shares)
            print(f"{title}: median {median:.1%}, from {min(shares):.1%} to {max(shares):.1%}")
    print(f"CPU seconds to size: {seconds}")


def whole_day(model: str, load: DayLoad, billing: str) -> None:
    """Whether the fleet that a short day chose holds for 24 hours."""
    fleet = DaySizer(policy_for(model, billing), load).size(against=()).fleets["crossdock"]
    assert fleet
    started = time.process_time()
    record = replay_day(fleet.strategy, fleet.endpoints, build_day(load))
    print(f"{model} on {fleet.endpoints}: {time.process_time() - started:.0f} CPU seconds")
    for title, result in (
        ("short", fleet.result),
        ("whole", record.summary(fleet.strategy.policy)),
    ):
        print(
            f"{title} day: {result.calls:,} calls, {result.within_goal:.1%} within the first-token "
            f"goal, {result.within_token_goal:.1%} within the per-token goal, "
            f"{result.refused} refused, {result.deadlines_met} of {result.jobs} deadlines met"
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--billing", choices=["reserved", "on_demand"], default="reserved")
    parser.add_argument("--whole-day", action="store_true", help="of the first model and load")


def main(options: argparse.Namespace) -> None:
    shape = read_shape(options.data)
    loads = {name: replace(LOADS[name], shape=shape) for name in options.loads}
    if options.whole_day:
        whole_day(options.models[0], loads[options.loads[0]], options.billing)
    else:
        size(options.models, loads, options.billing)
