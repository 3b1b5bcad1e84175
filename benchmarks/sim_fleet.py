"""Simulated: the cheapest fleet for Azure's chat and code traces, under each strategy.

The conversation trace is chat with a 500 ms goal. The code trace is cut into a job every ten
minutes, each due in twenty. A load of 4 plays both traces, and those times, four times faster.
"""

import argparse
import time
from pathlib import Path

from crossdock_policies.policy.load import load_policy
from crossdock_policies.policy.schema import Policy
from crossdock_policies.sim.baselines import strategies
from crossdock_policies.sim.hindsight import Hindsight
from crossdock_policies.sim.replay import Replay, imagined_endpoints
from crossdock_policies.sim.sizing import SizedFleet, Sizer, lower_bound
from crossdock_policies.sim.traces import read_trace
from crossdock_policies.sim.workload import Workload, build_workload

GPU_USD = 6.0
POLICY = """
version: 1
pools:
  gpu: {accelerator: gpu, chip: h100, engine: vllm, priority: low_first, endpoints: [],
        usd_per_endpoint_hour: GPU_USD}
  tpu: {accelerator: tpu, chip: v6e, engine: vllm, priority: low_first, endpoints: [],
        usd_per_endpoint_hour: TPU_USD}
lanes:
  interactive: {pools: [gpu], spill: [tpu], ttft_p95: 500ms}
  batch: {pools: [tpu], backfill: [gpu]}
"""


def priced(ratio: float) -> Policy:
    text = POLICY.replace("GPU_USD", str(GPU_USD)).replace("TPU_USD", str(GPU_USD * ratio))
    return load_policy(text, "benchmark")


def cell(fleet: SizedFleet | None, *, all_gpus: bool = False) -> str:
    if fleet is None:
        return "none found"
    gpus, tpus = fleet.endpoints["gpu"], fleet.endpoints["tpu"]
    shape = f"{gpus + tpus}G" if all_gpus else f"{gpus}G+{tpus}T"
    return f"${fleet.usd_per_hour:.2f} ({shape})"


def size(load: float, workload: Workload, ratios: list[float]) -> None:
    sizers = {name: Sizer(variants, workload) for name, variants in strategies(priced(1)).items()}
    for ratio in ratios:
        policy = priced(ratio)
        fleets = {
            name: sizers[name].cheapest(variants[0].policy)
            for name, variants in strategies(policy).items()
        }
        ours, bound = fleets["crossdock"], lower_bound(policy, workload)
        cells = [cell(fleet, all_gpus=name == "gpu-only") for name, fleet in fleets.items()]
        gap = f"{ours.usd_per_hour / bound.usd_per_hour - 1:+.0%}" if ours and bound else "?"
        pace = f"{ours.result.token_seconds_p95 * 1000:.0f} ms" if ours and ours.result else "?"
        row = [f"{load:g}", str(ratio), *cells, cell(bound), gap, pace]
        print(f"| {' | '.join(row)} |", flush=True)


def slack(load: float, workload: Workload) -> None:
    """Replay the smallest fleets on which hindsight could do 20% more work than there is."""
    policy = priced(1)
    hindsight = Hindsight(policy, workload)
    for tpus in sorted({0, round(load / 4), round(load / 2)}):
        fleets = ({"gpu": gpus, "tpu": tpus} for gpus in range(1, 1000))
        counts = next(fleet for fleet in fleets if hindsight.could_serve(fleet, slack=0.2))
        result = Replay(policy, workload, imagined_endpoints(policy, counts)).run().summary(policy)
        print(
            f"load {load:g}, {counts['gpu']}G+{tpus}T: {result.within_goal:.1%} within the goal, "
            f"{result.deadlines_met} of {result.jobs} deadlines met",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))
    parser.add_argument("--loads", type=float, nargs="+", default=[1, 4, 8])
    parser.add_argument("--ratios", type=float, nargs="+", default=[0.25, 0.45, 0.9])
    parser.add_argument("--only", choices=["speed", "slack", "size"])
    options = parser.parse_args()

    started = time.process_time()
    paths = [options.data / f"traces/AzureLLMInferenceTrace_{n}.csv" for n in ("conv", "code")]
    chat, code = (read_trace(path.read_bytes(), str(path)) for path in paths)

    def workload(load: float) -> Workload:
        times = {"job_every": 600 / load, "deadline": 1200 / load}
        return build_workload(chat, code, **times, load=load, keep_up=True)

    if options.only in (None, "speed"):
        policy = priced(1)
        Replay(policy, workload(1), imagined_endpoints(policy, {"gpu": 2, "tpu": 1})).run()
        print(f"An hour of both traces, read and replayed: {time.process_time() - started:.1f} s")
    if options.only in (None, "slack"):
        for load in options.loads:
            slack(load, workload(load))
    if options.only in (None, "size"):
        print("| load | TPU/GPU price | Crossdock | GPU only | static split | gate ", end="")
        print("| lower bound | over the bound | our p95 per token |\n" + "|---" * 9 + "|")
        for load in options.loads:
            size(load, workload(load), options.ratios)


if __name__ == "__main__":
    main()
