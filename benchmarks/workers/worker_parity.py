"""`crossdock parity` between the torch worker in float32 and each other way to run the model."""

import argparse
import asyncio
import json
import sys

from benchmarks.report import print_header
from support.real_engines import llama_command, start_engine, temporary_stack, worker_command


async def measure() -> None:
    commands = {
        f"{framework}-{dtype}": worker_command(framework, "--dtype", dtype, "--threads=1")
        for dtype in ("float32", "bfloat16")
        for framework in ("torch", "jax")
    }
    commands["llamacpp-float32"] = await llama_command("--threads", 1, "--ctx-size", 4096)
    async with temporary_stack() as stack:
        pools = {
            name: {"accelerator": "cpu", "endpoints": [(await start_engine(stack, command)).url]}
            for name, command in commands.items()
        }
        lanes = {"interactive": {"pools": list(pools)}}
        front = await stack.router_process({"version": 1, "pools": pools, "lanes": lanes})
        reference, *others = pools
        print(
            f"| against {reference} | identical answers | part at a near tie | token agreement ",
            end="",
        )
        print_header("drift: mean", "most", "verdict")
        for name in others:
            run = await front.cli("parity", reference, name, "--json")
            found = json.loads(run.out or sys.exit(run.err))
            print(
                f"| {name} | {found['identical']} of {found['prompts']} | {found['near_ties']} "
                f"| {found['token_agreement']:.1%} | {found['mean_drift']:.1g} "
                f"| {found['max_drift']:.2g} | {'fails' if run.code else 'passes'} |",
                flush=True,
            )


def main(options: argparse.Namespace) -> None:
    asyncio.run(measure())
