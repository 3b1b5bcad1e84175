"""For whoever has the chip: is each worker right on it, and how fast does it decode?

    python -m benchmarks worker-chip --device gpu [--framework torch]

It writes a model with random weights to a temporary folder (16 GB for 8b), uses no network, and
stops at ten minutes. Each contender has its own process, since a chip serves one at a time.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time

from benchmarks.report import print_header
from benchmarks.workers import chip_stages as stages

CONTINUOUS = "transformers continuous batching"
# GB/s for a whole chip, by a part of its name.
BANDWIDTHS = {"h100 80gb hbm3": 3350, "h200": 4800, "v6 lite": 1638, "v6e": 1638, "7x": 7370}
# In log-probability. A token picked blindly is about 4 below the best.
TOLERANCES = {"float32": 0.002, "bfloat16": 0.4}


def report_to(pipe, stage, arguments):
    pipe.send(stage(*arguments))


def apart(name, seconds, stage, *arguments):
    """The stage's result, or None if it fails or is late."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=report_to, args=(theirs, stage, arguments))
    started, result, outcome = time.monotonic(), None, "RAN OUT OF TIME"
    process.start()
    theirs.close()
    try:
        if ours.poll(max(seconds, 0)):
            result, outcome = ours.recv(), "done"
            process.join(5)
    except EOFError:
        outcome = "FAILED"
    finally:
        process.kill()
        process.join()
    print(f"{name}: {outcome} after {time.monotonic() - started:.0f} s", flush=True)
    return result


def is_right(name, errors, dtype):
    drift, shortfall = max(errors.drifts), max(errors.shortfalls)
    right = all(error <= TOLERANCES[dtype] for error in errors.drifts + errors.shortfalls)
    print(
        f"{name} {'agrees' if right else 'DISAGREES'} with a plain forward pass on "
        f"{len(errors.shortfalls)} tokens: log-probabilities differ by "
        f"{statistics.mean(errors.drifts):.2g} on average and {drift:.2g} at most, and no pick is "
        f"over {shortfall:.2g} below the best (allowed: {TOLERANCES[dtype]})"
    )
    return right


def print_speeds(runs, baseline, limit, options):
    """Says whether the targets are met. That of the bandwidth is for a GPU."""
    print(f"\n| contender | decode tokens/s at batch {options.batch} | times transformers ", end="")
    print_header("of the limit")
    rates = {name: run.rate for name, run in runs.items()}
    for name, rate in (rates | ({CONTINUOUS: baseline} if baseline else {})).items():
        times = f"{rate / baseline:.2f}" if baseline else "unknown"
        share = f"{rate / limit:.0%}" if limit else "unknown"
        print(f"| {name} | {rate:.0f} | {times} | {share} |")
    targets = {"ahead of transformers": baseline}
    if options.device == "gpu":
        targets["half of the bandwidth limit"] = limit and limit / 2
    for target, least in targets.items():
        verdict = (
            "not measured" if not least else "met" if min(rates.values()) > least else "MISSED"
        )
        print(f"Target, {target}: {verdict}")
    return all(min(rates.values()) > least for least in targets.values() if least)


def check(folder, options):
    deadline = time.monotonic() + options.seconds

    def share(part):
        return (deadline - time.monotonic() - 10) * part

    step_bytes = apart("random weights", share(0.3), stages.write_model, folder, options)
    if not step_bytes:
        return False
    frameworks = [options.framework] if options.framework else ["jax", "torch"]
    runs = {}
    for at, framework in enumerate(frameworks):
        name, part = f"crossdock {framework}", 1 / (len(frameworks) - at + 0.7)
        if run := apart(name, share(part), stages.run_worker, folder, framework, options):
            runs[name] = run
    plain = runs and apart("plain pass", share(0.6), stages.run_plain, folder, runs, options)
    if not plain:
        return False
    baseline = apart(CONTINUOUS, share(1), stages.run_continuous, folder, options)

    errors, measured = plain
    device = next(iter(runs.values())).device_name
    print(f"\n{options.size} in {options.dtype} on {device}")
    right = [is_right(name, own, options.dtype) for name, own in errors.items()]
    known = next((it for part, it in BANDWIDTHS.items() if part in device.lower()), None)
    limit = None
    if bandwidth := options.bandwidth or known or measured:
        limit = options.batch * bandwidth * 1e9 / step_bytes
        source = "stated" if options.bandwidth or known else "measured"
        print(
            f"Bandwidth limit: {limit:.0f} tokens/s, from {bandwidth:.0f} GB/s ({source}) and "
            f"{step_bytes / 1e9:.2f} GB of weights, keys and values in a step"
        )
    fast = print_speeds(runs, baseline, limit, options)
    # Continuous batching's shapes keep changing, so on a TPU it may never finish compiling.
    complete = len(runs) == len(frameworks) and (baseline or options.device == "tpu")
    return fast and all(right) and complete


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", required=True, choices=["gpu", "tpu", "cpu"])
    parser.add_argument("--framework", choices=["torch", "jax"], help="Both by default.")
    parser.add_argument("--size", choices=list(stages.SIZES), help="8b, or 135m on a CPU.")
    parser.add_argument("--dtype", choices=list(TOLERANCES), help="bfloat16, or float32 on a CPU.")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--bandwidth", type=float, help="The chip's, in GB/s.")
    parser.add_argument("--seconds", type=float, default=600, help="For the whole run.")


def main(options: argparse.Namespace) -> None:
    if not 1 <= options.batch <= 128:
        sys.exit("--batch must be from 1 to 128.")
    on_cpu = options.device == "cpu"
    options.size = options.size or ("135m" if on_cpu else "8b")
    options.dtype = options.dtype or ("float32" if on_cpu else "bfloat16")
    options.tokens = 24 if on_cpu else 128  # In each prompt, and in each answer.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if check(folder, options) else 1)
