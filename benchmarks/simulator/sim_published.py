"""The built-in profiles against published runs. `--fit` prints each chip's efficiency anew.

Each run is repeated on the simulator's engine. The runs marked FIT set the efficiencies, and the
others are kept aside. The target for those is throughput within 20%.
"""

import argparse
import math
import random
import sys
from collections import defaultdict
from statistics import median
from typing import NamedTuple

from benchmarks.report import print_header
from crossdock_policies.sim.engine import BatchingEngine, Sequence
from crossdock_policies.sim.hardware.chips import CHIPS, EFFICIENCIES, Efficiency
from crossdock_policies.sim.hardware.models import model_named
from crossdock_policies.sim.profiles import Serving
from crossdock_policies.sim.traces import TraceCall

FIT, ASIDE = True, False
MIN_RUNS_FOR_SPAN = 5
# Few runs cannot settle five numbers, so each is drawn weakly toward these.
PRIOR, PULL = Efficiency(0.5, 0.7, 0.6, 200, 30), 0.05


class Run(NamedTuple):
    """One published measurement, and the setup that produced it."""

    fitted: bool
    source: str
    serving: Serving
    prompt: int
    output: int
    users: int
    calls: int
    chunk: int
    tokens_per_second: float
    """Output tokens, or prompt tokens where the output is one token."""
    shortest: float = 1.0
    """Lengths are drawn from this share of the stated ones, up to those."""


def on(model: str, precision: str, chips: int, chip: str) -> Serving:
    return Serving(model_named(model), chip, chips, precision)


def tensorrt_llm() -> list[Run]:
    """NVIDIA/TensorRT-LLM at 00f3768, docs/source/performance/perf-overview.md.

    It gives no batch limits, so 2,048 sequences and 8,192 tokens a step are assumed.
    """
    shapes = [(1000, 1000, 3000), (2048, 128, 3000)]
    shapes += [(500, 2000, 3000), (2048, 2048, 1500), (5000, 500, 1500)]
    table = [
        (FIT, on("llama-3.1-8b", "fp8", 1, "h100"), 15_220, 3450, 17_660, 9305, 3459),
        (FIT, on("llama-3.1-8b", "fp8", 1, "h200"), 17_744, 3538, 20_770, 12_194, 3902),
        (FIT, on("llama-3.3-70b", "fp8", 2, "h100"), 4205, 762, 5222, 3082, 898),
        (FIT, on("llama-3.3-70b", "fp8", 1, "h200"), 2909, 442, 3666, 2003, 566),
        (FIT, on("llama-3.3-70b", "fp4", 1, "b200"), 7007, 1339, 7762, 4783, 1459),
        (FIT, on("qwen3-235b-a22b", "fp8", 8, "h100"), 14_898, None, 18_351, 9924, 3225),
        (FIT, on("qwen3-235b-a22b", "fp8", 8, "h200"), 23_789, 3331, 28_026, 16_672, 3623),
        (FIT, on("qwen3-235b-a22b", "fp4", 8, "b200"), 42_391, 7329, 57_117, 26_854, 8190),
        (ASIDE, on("llama-3.1-405b", "fp8", 8, "h100"), 2919, 453, 3994, 2296, 610),
        (ASIDE, on("llama-3.1-405b", "fp8", 8, "h200"), 3330, 456, 4724, 2948, 650),
        (ASIDE, on("llama-3.1-405b", "fp4", 4, "b200"), 5209, 749, 6244, 4212, 1048),
        (ASIDE, on("qwen3-30b-a3b", "fp4", 1, "b200"), 25_828, 6251, 27_817, 17_554, 6142),
    ]
    return [
        Run(fitted and index < 2, "TensorRT-LLM", serving, prompt, output, 2048, calls, 8192, rate)
        for fitted, serving, *rates in table
        for index, ((prompt, output, calls), rate) in enumerate(zip(shapes, rates, strict=True))
        if rate
    ]


def nim() -> list[Run]:
    """docs.nvidia.com/nim/benchmarking/llm/1.0.0/performance, for NIM 1.8.0."""
    serving = on("llama-3.3-70b", "fp8", 2, "h100")
    table = [(FIT, 1, 51.67), (ASIDE, 5, 218.48), (FIT, 25, 623.4), (ASIDE, 50, 814.37)]
    return [Run(f, "NIM", serving, 5000, 500, n, 10 * n, 8192, rate) for f, n, rate in table]


def llm_d() -> list[Run]:
    """llm-d/llm-d at 00b41c1, guides/recipes/router/calibration/configuration-matrix.md (vLLM)."""
    table = [
        (FIT, on("qwen3-32b", "bf16", 2, "h100"), 15_928),
        (FIT, on("qwen3-32b", "bf16", 8, "v6e"), 26_290),
        (FIT, on("qwen3-32b", "bf16", 4, "tpu7x"), 27_336),
        (ASIDE, on("qwen3-coder-480b-a35b", "fp8", 4, "tpu7x"), 16_444),
    ]
    return [Run(f, "llm-d", serving, 8192, 1, 1, 5, 8192, rate) for f, serving, rate in table]


def tpu_recipes() -> list[Run]:
    """AI-Hypercomputer/tpu-recipes at c8cfe2f, inference/{trillium,ironwood}/vLLM."""
    llama, dense = on("llama-3.3-70b", "bf16", 8, "v6e"), on("qwen3-32b", "fp8", 1, "tpu7x")
    sparse = on("qwen3-coder-480b-a35b", "fp8", 4, "tpu7x")
    return [
        Run(FIT, "tpu-recipes", llama, 1000, 1000, 64, 3000, 512, 2494.8),
        Run(ASIDE, "tpu-recipes", llama, 1000, 1000, 128, 3000, 512, 3544.46),
        Run(FIT, "tpu-recipes", dense, 1024, 1024, 135, 320, 4096, 6556.72, 0.8),
        Run(ASIDE, "tpu-recipes", dense, 1024, 8192, 135, 320, 4096, 3959.56, 0.8),
        Run(FIT, "tpu-recipes", dense, 8192, 1024, 135, 320, 4096, 1382.18, 0.8),
        Run(FIT, "tpu-recipes", sparse, 1024, 1024, 64, 320, 8192, 1996, 0.8),
        Run(ASIDE, "tpu-recipes", sparse, 1024, 8192, 64, 320, 8192, 2075.47, 0.8),
        Run(ASIDE, "tpu-recipes", sparse, 8192, 1024, 64, 320, 8192, 1053.1, 0.8),
    ]


def error(run: Run, efficiency: Efficiency | None = None) -> float:
    """The simulated throughput's relative error, with closed-loop users."""
    profile = run.serving.profile(run.prompt, efficiency)
    engine = BatchingEngine(profile.model_copy(update={"prefill_chunk": run.chunk}), False)
    rng = random.Random(1)
    calls = [
        TraceCall(0, *(round(n * rng.uniform(run.shortest, 1)) for n in (run.prompt, run.output)))
        for _ in range(run.calls)
    ]
    tokens = sum(call.output_tokens if run.output > 1 else call.prompt_tokens for call in calls)
    now, free = 0.0, run.users
    while True:
        for _ in range(min(free, len(calls))):
            engine.submit(Sequence(calls.pop(), False), now)
        if engine.next_event == math.inf:
            return tokens / now / run.tokens_per_second - 1
        now = engine.next_event
        free = len(engine.advance(now)[1])


def fit(runs: list[Run]) -> Efficiency:
    from scipy.optimize import least_squares

    def scaled(logs) -> Efficiency:
        return Efficiency(*(prior * math.exp(x) for prior, x in zip(PRIOR, logs, strict=True)))

    def residuals(logs) -> list[float]:
        return [math.log1p(error(run, scaled(logs))) for run in runs] + list(PULL * logs)

    most = [
        math.log(limit / prior)
        for limit, prior in zip((0.9, 0.95, 1, 900, 300), PRIOR, strict=True)
    ]
    best = least_squares(residuals, [0.0] * len(PRIOR), bounds=(-5, most), ftol=1e-3)
    return Efficiency(*(float(f"{value:.3g}") for value in scaled(best.x)))


def report(runs: list[Run]) -> bool:
    errors = {index: error(run) for index, run in enumerate(runs)}
    print_header("source", "endpoint", "in / out", "users", "published", "error", "")
    for index, run in enumerate(runs):
        print(
            f"| {run.source} | {run.serving} | {run.prompt} / {run.output} | {run.users} "
            f"| {run.tokens_per_second:,.0f} | {errors[index]:+.0%} | {'fitted' * run.fitted} |"
        )
    print(
        "\n| chip | fitted | kept aside | within 20% | median error | worst |\n" + "|---" * 6 + "|"
    )
    for chip in (*EFFICIENCIES, "all"):
        own = [index for index, run in enumerate(runs) if chip in (run.serving.chip, "all")]
        aside = [errors[index] for index in own if not runs[index].fitted]
        near = sum(abs(each) <= 0.2 for each in aside)
        print(
            f"| {chip} | {len(own) - len(aside)} | {len(aside)} | {near} "
            f"| {median(map(abs, aside)):.0%} | {max(aside, key=abs):+.0%} |"
        )
    print_spans(runs, errors)
    return near == len(aside)


def print_spans(runs: list[Run], errors: dict[int, float]) -> None:
    """Prints `ERRORS` of chips.py: the span of the errors of each chip and kind of model."""
    found: dict[tuple[str, bool], list[float]] = defaultdict(list)
    for index, run in enumerate(runs):
        chip, is_sparse = run.serving.chip, bool(run.serving.model.expert_parameters)
        if not run.fitted:
            for group in (chip, "any", "borrowed"):
                found[group, is_sparse].append(errors[index])
        lender = "h100" if CHIPS[chip].accelerator == "gpu" else "v6e"
        if chip != lender:
            found["borrowed", is_sparse].append(error(run, EFFICIENCIES[lender]))
    print()
    for (group, is_sparse), own in sorted(found.items()):
        if len(own) >= MIN_RUNS_FOR_SPAN:
            print(f'    ("{group}", {is_sparse}): ({min(0, *own):.2f}, {max(0, *own):.2f}),')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fit", action="store_true")


def main(options: argparse.Namespace) -> None:
    published = tensorrt_llm() + nim() + llm_d() + tpu_recipes()
    if not options.fit:
        sys.exit(0 if report(published) else 1)
    for name in EFFICIENCIES:
        fitted = fit([run for run in published if run.fitted and run.serving.chip == name])
        print(f'    "{name}": Efficiency{tuple(fitted)},', flush=True)
