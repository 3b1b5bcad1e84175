"""Both workers beside `transformers serve --continuous-batching` and llama.cpp, over HTTP.

    python benchmarks/worker_servers.py [--dtype bfloat16]

The other two servers are installed into .tools/ on first use.
"""

import argparse
import asyncio
import sys
import time
from pathlib import Path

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

BASELINE = "transformers serve"


async def measure(dtype: str, rounds: int) -> dict[str, list[float]]:
    cache = "f32" if dtype == "float32" else "bf16"
    llama_flags = ("--parallel", 16, "--ctx-size", 8192, "-ctk", cache, "-ctv", cache)
    commands = {
        "crossdock torch": worker_command("torch", "--dtype", dtype),
        "crossdock jax": worker_command("jax", "--dtype", dtype),
        BASELINE: transformers_command(dtype),
        "llama.cpp": await llama_command(*llama_flags, dtype=dtype),
    }
    async with temporary_stack() as stack:
        urls = {name: (await start_engine(stack, it)).url for name, it in commands.items()}

        async def tokens_for(name: str, requests: list[Request]) -> int:
            calls = (chat(stack.session, urls[name], request) for request in requests)
            return sum(answer.tokens for answer in await asyncio.gather(*calls))

        for name in urls:
            await tokens_for(name, [Request(request.text, 4) for request in mixed_requests(0, 4)])
        rates = {name: [] for name in urls}
        for round_number in range(1, rounds + 1):
            for name in rotated(list(urls), round_number):
                started = time.perf_counter()
                tokens = await tokens_for(name, mixed_requests(round_number))
                seconds = time.perf_counter() - started
                rates[name].append(tokens / seconds)
                print(
                    f"round {round_number}, {name}: {tokens} tokens in {seconds:.1f} s", flush=True
                )
        return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=3)
    rates = asyncio.run(measure(**vars(parser.parse_args())))
    sys.exit(0 if print_rates(rates, BASELINE, 1.0) else 1)


if __name__ == "__main__":
    main()
