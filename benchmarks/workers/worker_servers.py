"""Both workers beside `transformers serve --continuous-batching` and llama.cpp, over HTTP.

    python -m benchmarks worker-servers [--dtype bfloat16] [--framework jax] [--threads 1]

The other two servers are installed into .tools/ on first use. llama.cpp runs with and without flash
attention, and the faster of the two is its baseline.
"""

import argparse
import asyncio
import os
import statistics
import sys
import time

from benchmarks.processes import cpu_seconds
from benchmarks.workers.timed_chat import chat
from benchmarks.workers.workload import Request, mixed_requests, print_rates, rotated
from support.real_engines import (
    llama_command,
    start_engine,
    temporary_stack,
    transformers_command,
    worker_command,
)

TRANSFORMERS = "transformers serve"


async def measure(
    dtype: str, frameworks: list[str], threads: int, rounds: int
) -> dict[str, list[float]]:
    commands = {
        f"crossdock {name}": worker_command(name, "--dtype", dtype, "--threads", threads)
        for name in frameworks
    }
    commands[TRANSFORMERS] = transformers_command(dtype)
    cache = "f32" if dtype == "float32" else "bf16"
    flags = ("--parallel", 16, "--ctx-size", 8192, "-ctk", cache, "-ctv", cache, "-t", threads)
    for flash in ("on", "off"):
        command = await llama_command(*flags, "--flash-attn", flash, dtype=dtype)
        commands[f"llama.cpp, flash attention {flash}"] = command
    async with temporary_stack() as stack:
        starting = [
            start_engine(stack, command, OMP_NUM_THREADS=str(threads))
            for command in commands.values()
        ]
        engines = dict(zip(commands, await asyncio.gather(*starting), strict=True))

        async def tokens_for(name: str, requests: list[Request]) -> int:
            calls = (chat(stack.session, engines[name].url, request) for request in requests)
            return sum(answer.tokens for answer in await asyncio.gather(*calls))

        for name in engines:
            await tokens_for(name, [Request(request.text, 4) for request in mixed_requests(0, 4)])
        rates = {name: [] for name in engines}
        for round_number in range(1, rounds + 1):
            for name in rotated(list(engines), round_number):
                started, used = (
                    time.perf_counter(),
                    cpu_seconds(engines[name].process.pid, children=True),
                )
                tokens = await tokens_for(name, mixed_requests(round_number))
                seconds = time.perf_counter() - started
                rates[name].append(tokens / seconds)
                # Less CPU time than usual shows that other work took the server's cores.
                used = cpu_seconds(engines[name].process.pid, children=True) - used
                print(
                    f"round {round_number}, {name}: {tokens} tokens in {seconds:.1f} s, "
                    f"with {used:.1f} s of CPU",
                    flush=True,
                )
        return rates


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--framework", choices=["torch", "jax"], help="Both by default.")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="For every server.")


def main(options: argparse.Namespace) -> None:
    frameworks = [options.framework] if options.framework else ["torch", "jax"]
    rates = asyncio.run(measure(options.dtype, frameworks, options.threads, options.rounds))
    llamas = [name for name in rates if name.startswith("llama.cpp")]
    llama = max(llamas, key=lambda name: statistics.median(rates[name]))
    met = [print_rates(rates, TRANSFORMERS, 1.0), print_rates(rates, llama, 0.8)]
    sys.exit(0 if all(met) else 1)
