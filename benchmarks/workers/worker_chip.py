"""For whoever has the chip: is each worker right on it, and does it meet its speed targets?

    python -m benchmarks worker-chip --device gpu [--only torch http jax]

It runs from a checkout with no install, uses no network, and ends within ten minutes. It writes a
model with random weights to a temporary folder (16 GB for 8b). Each stage has its own process and
time limit. A stage that lacks one of its packages is skipped:

    all     torch, transformers (which brings numpy, safetensors and tokenizers)
    torch   structlog, llguidance; triton for the GPU's kernels
    http    structlog, llguidance, aiohttp, msgspec, prometheus_client; triton likewise
    jax     structlog, llguidance, jax

The targets are for 8b in bfloat16 on an H100 or H200. The exit status is 0 only if every figure
was measured, both workers agree with transformers, and no target that applies was missed.
"""

import argparse
import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import print_table
from benchmarks.workers import chip_stages as stages
from benchmarks.workers.chip_stages import Case
from benchmarks.workers.random_model import SIZES

# GB/s for a whole chip, by a part of its name.
BANDWIDTHS = {"h100 80gb hbm3": 3350, "h200": 4800, "v6 lite": 1638, "v6e": 1638, "7x": 7370}
# In log-probability. A token picked blindly is about 4 below the best.
TOLERANCES = {"float32": 0.002, "bfloat16": 0.4}

_LOGPROBS = {Case("logprobs", 4, 128): None}
_DECODES = {
    Case("decode", *sizes): 0.68 for sizes in [(1, 1000), (64, 1000), (128, 1000), (16, 12_000)]
}
_MODEL_PACKAGES = ("torch", "transformers")
_WORKER_PACKAGES = ("structlog", "llguidance")
# These are the shares of the time for the stages around the workers'.
_WEIGHTS_SHARE, _REFERENCE_SHARE = 0.25, 0.12


class Stage(NamedTuple):
    """A way to run a worker, and its cases with their targets."""

    run: object
    framework: str
    packages: tuple[str, ...]
    targets: dict[Case, float | None]


STAGES = {
    "torch": Stage(
        stages.run_engine,
        "torch",
        _WORKER_PACKAGES,
        _LOGPROBS | _DECODES | {Case("prefill", 1, 8192): 32_000, Case("ttft", 1, 128): 12},
    ),
    "http": Stage(
        stages.run_server,
        "torch",
        (*_WORKER_PACKAGES, "aiohttp", "msgspec", "prometheus_client"),
        {Case("ttft", 1, 128): None} | _DECODES,
    ),
    "jax": Stage(
        stages.run_engine,
        "jax",
        (*_WORKER_PACKAGES, "jax"),
        _LOGPROBS | {Case("decode", 64, 1000): 0.55},
    ),
}


def report_to(pipe, stage, arguments):
    stages.end_with_parent()
    for result in stage(*arguments):
        pipe.send(result)
    pipe.send(None)


def apart(name, seconds, stage, *arguments):
    """The results that a stage yields in its own process, before it ends, fails or is late."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=report_to, args=(theirs, stage, arguments))
    started, results, outcome = time.monotonic(), {}, "RAN OUT OF TIME"
    process.start()
    theirs.close()
    try:
        while ours.poll(max(started + seconds - time.monotonic(), 0)):
            if (result := ours.recv()) is None:
                outcome = "done"
                break
            key, value = result
            results[key] = value
            if key == "loaded":
                print(f"{name}: warm after {time.monotonic() - started:.0f} s", flush=True)
            elif isinstance(value, stages.Figure) and value.value:
                print(f"{name}: {key}: {_with_unit(key, value.value)}", flush=True)
    except EOFError:
        outcome = "FAILED"
        process.join(2)  # The traceback may not be printed yet.
    finally:
        process.kill()
        process.join()
    print(f"{name}: {outcome} after {time.monotonic() - started:.0f} s", flush=True)
    return results


def measure_cases(name, seconds, stage, cases, *arguments):
    """Like `apart`, but the cases after one that fails get a new process."""
    deadline, results = time.monotonic() + seconds, {}
    while cases and (left := deadline - time.monotonic()) > 0:
        found = apart(name, left, stage, *arguments, cases)
        results |= found
        cases = [case for case in cases if case not in found][1:] if "loaded" in found else []
    return results


def has_packages(name, packages):
    if missing := [package for package in packages if not importlib.util.find_spec(package)]:
        print(f"{name}: SKIPPED, since it needs {', '.join(missing)}", flush=True)
    return not missing


def targets_of(name, options):
    return {
        case._replace(tokens=max(case.tokens // options.shrink, 8)): target
        for case, target in STAGES[name].targets.items()
    }


def samples_of(results):
    """The greedy answers by stage and case, the shortest first in case time runs out."""
    found = {
        (name, case): figure.samples
        for name, own in results.items()
        for case, figure in own.items()
        if isinstance(case, Case) and figure.samples
    }
    return dict(sorted(found.items(), key=lambda item: item[0][1].tokens))


def is_right(name, errors, dtype):
    """Prints whether the errors are within rounding. None stands for a case with no check."""
    checked = [own for own in errors if own]
    drifts = [drift for own in checked for drift in own.drifts]
    shortfalls = [shortfall for own in checked for shortfall in own.shortfalls]
    if not shortfalls:
        print(f"{name} was NOT CHECKED against transformers")
        return False
    right = all(error <= TOLERANCES[dtype] for error in drifts + shortfalls)
    print(
        f"{name} {'agrees' if right else 'DISAGREES'} with transformers in {len(checked)} of "
        f"{len(errors)} cases: {len(drifts)} log-probabilities differ by at most "
        f"{max(drifts, default=0):.2g}, and none of {len(shortfalls)} greedy tokens is over "
        f"{max(shortfalls):.2g} below the best (allowed: {TOLERANCES[dtype]})"
    )
    return right and len(checked) == len(errors)


def _with_unit(case, value):
    return f"{value:.1f} ms" if case.kind == "ttft" else f"{value:,.0f} tokens/s"


def judge(case, figure, target, bandwidth, options):
    """A row's cells for the figure and the target, and its verdict."""
    is_decode, goal = case.kind == "decode", ""
    if target:
        goal = f"{target:.0%} of the limit" if is_decode else _with_unit(case, target)
    if not figure:
        return "", goal, "NOT MEASURED"
    value, measured = figure.value, _with_unit(case, figure.value)
    if is_decode and not bandwidth:
        return measured, goal, "NO BANDWIDTH"
    if is_decode:
        cached_tokens = case.sequences * figure.context_tokens
        step_bytes = SIZES[options.size].step_bytes(options.dtype, cached_tokens)
        value = figure.value / case.sequences * step_bytes / (bandwidth * 1e9)
        measured += f", {value:.1%} of the limit"
    setup = options.device, options.size, options.dtype, options.shrink
    if not target or setup != ("gpu", "8b", "bfloat16", 1):
        return measured, goal, "not judged"
    is_met = value <= target if case.kind == "ttft" else value >= target
    return measured, goal, "met" if is_met else "MISSED"


def report(results, reference, options):
    """Prints every figure beside its target, and returns whether the check passed."""
    loaded = {name: own["loaded"] for name, own in results.items() if "loaded" in own}
    device = next((own.device_name for own in loaded.values()), options.device)
    print(f"\n{options.size} in {options.dtype} on {device}")
    known = next((it for part, it in BANDWIDTHS.items() if part in device.lower()), None)
    if bandwidth := options.bandwidth or known or reference.get("bandwidth"):
        source = "stated" if options.bandwidth or known else "measured"
        print(f"Bandwidth limit: weights and KV cache read once at {bandwidth:.0f} GB/s ({source})")
    passed, samples = True, samples_of(results)
    for name, own in loaded.items():
        if own.path:
            print(f"{name} ran the path '{own.path}'")
            errors = [reference.get(key) for key in samples if key[0] == name]
            passed &= is_right(name, errors, options.dtype)
    rows = [
        (name, case, *judge(case, own.get(case), target, bandwidth, options))
        for name, own in results.items()
        for case, target in targets_of(name, options).items()
        if case.kind != "logprobs" or case not in own
    ]
    print("\nThe http stage is the torch worker, sampling with top_p 0.95.\n")
    print_table(["stage", "case", "measured", "target", "verdict"], rows)
    return passed and all(row[-1] in ("met", "not judged") for row in rows)


def check(folder, options):
    started = time.monotonic()

    def seconds_left():
        return started + options.seconds - time.monotonic()

    if not has_packages("every stage", _MODEL_PACKAGES):
        return False
    results = {name: {} for name in STAGES if name in options.only}
    runnable = [name for name in results if has_packages(name, STAGES[name].packages)]
    limit = options.seconds * _WEIGHTS_SHARE
    if not (runnable and apart("weights", limit, stages.write_weights, folder, options)):
        return False
    for at, name in enumerate(runnable):
        # A stage may take more than an even share, since most stages end well within theirs.
        spare = seconds_left() - options.seconds * _REFERENCE_SHARE
        limit = spare / (1 + 0.7 * (len(runnable) - at - 1))
        stage, cases = STAGES[name], list(targets_of(name, options))
        arguments = folder, stage.framework, options
        results[name] = measure_cases(name, limit, stage.run, cases, *arguments)
    arguments = folder, options, samples_of(results)
    reference = apart("transformers", seconds_left(), stages.run_reference, *arguments)
    return report(results, reference, options)


def print_versions():
    versions = [f"Python {platform.python_version()}"]
    for package in ("torch", "triton", "jax", "transformers", "numpy"):
        try:
            versions.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            versions.append(f"no {package}")
    print(", ".join(versions), flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", required=True, choices=["gpu", "tpu", "cpu"])
    parser.add_argument("--only", nargs="+", choices=list(STAGES), default=list(STAGES))
    parser.add_argument("--size", choices=list(SIZES), help="8b, or tiny on a CPU.")
    parser.add_argument("--dtype", choices=list(TOLERANCES), help="bfloat16, or float32 on a CPU.")
    parser.add_argument("--shrink", type=int, help="Divides every length: 1 on a GPU, or else 8.")
    parser.add_argument("--threads", type=int, help="For a worker on a CPU.")
    parser.add_argument("--bandwidth", type=float, help="The chip's, in GB/s.")
    parser.add_argument("--seconds", type=float, default=560, help="For the whole run.")


def main(options: argparse.Namespace) -> None:
    on_cpu = options.device == "cpu"
    options.size = options.size or ("tiny" if on_cpu else "8b")
    options.dtype = options.dtype or ("float32" if on_cpu else "bfloat16")
    options.shrink = options.shrink or (1 if options.device == "gpu" else 8)
    if options.shrink < 1:
        sys.exit("--shrink must be at least 1.")
    # Installing Crossdock would need the router's packages. The stages inherit this path.
    sys.path.insert(0, str(Path(__file__).parents[2] / "backends"))
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", PYTHONUNBUFFERED="1")
    # The weights are large, so they must be removed even if something else stops the run.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    print_versions()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if check(folder, options) else 1)
