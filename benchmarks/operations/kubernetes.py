"""The chart on a real control plane: pod changes, a rollout, scaling, spot and an API outage.

The routers are real processes. The scheduler, the kubelet and the engines are stand-ins.
"""

import argparse
import statistics
from collections.abc import Iterator
from itertools import chain

from benchmarks.report import print_table
from support.kubernetes import scenarios, spot
from support.kubernetes.sandbox import Sandbox

Row = tuple[str, str]


def measure_fixed_pools(options: argparse.Namespace) -> Iterator[Row]:
    with Sandbox() as sandbox:
        sandbox.run(scenarios.install_by_the_guide)
        runs = [sandbox.run(scenarios.replace_a_busy_pod) for _ in range(options.pods)]
        for measure, figure in (
            ("From a pod's Ready until all three routers use it", "ready_seconds"),
            ("From a pod's deletion until its streams and lines have left", "moved_seconds"),
        ):
            seconds = [run[figure] for run in runs]
            yield measure, f"median {statistics.median(seconds):.2f} s, max {max(seconds):.2f} s"
        failed = sum(len(run["failures"]) for run in runs)
        yield "Answers on those pods", f"{sum(len(r['cut']) for r in runs)} moved, {failed} failed"

        found = sandbox.run(scenarios.roll_everything)
        done = f"{found['calls']} calls and {found['lines']} lines right"
        yield "A rolling update of engines and routers", f"{done}, {len(found['failures'])} failed"

        found = sandbox.run(scenarios.lose_the_api_server, options.outage)
        result = f"{found['calls']} calls right, {len(found['failures'])} failed"
        yield f"The API server is down for {options.outage:g} s", result


def measure_scaled_pools() -> Iterator[Row]:
    with Sandbox() as sandbox:
        sandbox.run(scenarios.install_for_scaling)
        found = sandbox.run(scenarios.scale_from_zero_and_back)
        work = found["work_at_removal"]
        removals = f"{sum(work)} running lines on {len(work)} removed pods"
        yield "Scale from zero for a job, and back", f"{_outcome(found)}, {removals}"

        found = sandbox.run(scenarios.run_six_evals)
        loads = f"{len(found['loads'])} model loads, at most {found['peak_pods']} pods"
        yield "Six evals of six models on a quota of two", f"{_outcome(found)}, {loads}"


def measure_spot() -> Iterator[Row]:
    with Sandbox() as sandbox:
        sandbox.run(spot.install)
        for notice in (15, 0):
            found = sandbox.run(spot.lose_spot, notice)
            twice = f"{found['generated_twice']:.1%} of tokens generated twice"
            bill = (
                f"the bill is {found['usd'] / found['simulated_usd']:.2f} times the simulated one"
            )
            yield (
                f"Spot is reclaimed with {notice} s of notice",
                f"{_outcome(found)}, {twice}, {bill}",
            )


def _outcome(found: dict) -> str:
    return f"{found['spare_seconds']:.0f} s to spare, {len(found['failures'])} lines failed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pods", type=int, default=5, help="how many pods to replace")
    parser.add_argument("--outage", type=float, default=60, help="the outage's seconds")


def main(options: argparse.Namespace) -> None:
    rows = chain(measure_fixed_pools(options), measure_scaled_pools(), measure_spot())
    print_table(["measure", "result"], rows)
