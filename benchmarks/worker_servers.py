"""Both workers beside `transformers serve --continuous-batching` and llama.cpp, over HTTP.

    python benchmarks/worker_servers.py [--dtype bfloat16] [--framework jax] [--threads 1]

The other two servers are installed into .tools/ on first use. llama.cpp runs with and without flash
attention, and the faster of the two is its baseline.
"""

import argparse
import asyncio
import os
import statistics
import sys
import time
from pathlib import Path

import psutil
from worker_http import chat
from worker_workload import Request, mixed_requests, print_rates, rotated

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.real_engines import (
    llama_command,
    start_engine,
    temporary_stack,
    transformers_command,
    worker_command,
)

TRANSFORMERS = "transformers serve"


def cpu_seconds(engine) -> float:
    """Beside the time that passed, it shows whether other work took the server's cores."""
    parent = psutil.Process(engine.process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in [parent, *parent.children(recursive=True)])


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
                started, used = time.perf_counter(), cpu_seconds(engines[name])
                tokens = await tokens_for(name, mixed_requests(round_number))
                seconds = time.perf_counter() - started
                rates[name].append(tokens / seconds)
                print(
                    f"round {round_number}, {name}: {tokens} tokens in {seconds:.1f} s, "
                    f"with {cpu_seconds(engines[name]) - used:.1f} s of CPU",
                    flush=True,
                )
        return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--framework", choices=["torch", "jax"], help="Both by default.")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="For every server.")
    options = parser.parse_args()
    frameworks = [options.framework] if options.framework else ["torch", "jax"]
    rates = asyncio.run(measure(options.dtype, frameworks, options.threads, options.rounds))
    llamas = [name for name in rates if name.startswith("llama.cpp")]
    llama = max(llamas, key=lambda name: statistics.median(rates[name]))
    met = [print_rates(rates, TRANSFORMERS, 1.0), print_rates(rates, llama, 0.8)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
