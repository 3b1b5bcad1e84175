"""Lowers every step of a Llama-8B-shaped model for a TPU, from shapes alone, and adds its buffers.

Lowering stops before the TPU's own compiler, so temporaries are a bound: every array that one
layer and one round of picking make, as if none were fused or freed.
"""

import argparse
import math
import sys

import jax
import jax.extend

from backends.worker.jax_backend import lowering
from benchmarks.report import print_header
from crossdock_backends.worker.jax_backend.decoder import token_counts
from crossdock_backends.worker.runner import PAGE_TOKENS

# These update their operand in place, or only hand on what the equations inside them made.
_MAKE_NOTHING = {"scatter", "scatter-add", "while", "cond", "jit", "shard_map", "squeeze"}


def made_bytes(jaxpr) -> int:
    own = sum(
        math.prod(made.aval.shape) * made.aval.dtype.itemsize
        for equation in jaxpr.eqns
        if equation.primitive.name not in _MAKE_NOTHING
        for made in equation.outvars
    )
    return own + sum(
        made_bytes(inner)
        for equation in jaxpr.eqns
        if equation.primitive.name != "pallas_call"  # It works in the core's own memory.
        for inner in jax.extend.core.jaxprs_in_params(equation.params)
    )


def main(options: argparse.Namespace) -> None:
    print_header(
        "chip", "steps with Pallas", "cache tokens", "GB a device: arguments", "temporaries", "has"
    )
    met = True
    for chip in (lowering.V6E, lowering.TPU7X):
        step, parameters = lowering.shaped_step(chip)
        counts = token_counts(step.limits.step_tokens)
        with_kernel = sum(
            "@tpu_custom_call" in lowering.lowered(step, parameters, n) for n in counts
        )
        shapes = step.shapes(parameters, counts[-1])
        with jax.sharding.use_abstract_mesh(step.mesh):
            temporaries = made_bytes(step.program(shapes).trace(*shapes).jaxpr.jaxpr)
        arguments = lowering.device_bytes(shapes)
        print(
            f"| {chip.kind} | {with_kernel} of {len(counts)} "
            f"| {step.limits.kv_pages * PAGE_TOKENS:,} | {arguments / 1e9:.1f} "
            f"| {temporaries / 1e9:.1f} | {chip.device_bytes / 1e9:.0f} |"
        )
        met &= with_kernel == len(counts) and arguments + temporaries <= chip.device_bytes
    print(f"\nEvery step lowers with Pallas and fits: {'met' if met else 'MISSED'}")
    sys.exit(0 if met else 1)
