"""Both workers beside `transformers serve --continuous-batching` and llama.cpp, over HTTP.

    python benchmarks/worker_servers.py [--dtype bfloat16] [--llama-server PATH --gguf FILE]

`transformers serve` needs `pip install 'transformers[serving]'`. Give llama.cpp a GGUF file of the
same model and precision.
"""

import argparse
import asyncio
import sys
import time
from contextlib import AsyncExitStack

from worker_http import Answer, chat, server, worker_command
from worker_workload import MODEL, Request, mixed_requests, print_rates, rotated

BASELINE = "transformers serve"


def commands(options: argparse.Namespace) -> dict[str, list[str]]:
    address = ["--host", "127.0.0.1", "--port", "{port}"]
    found = {
        f"crossdock {framework}": [
            *worker_command(framework, options.model, options.dtype),
            "--device=cpu",
        ]
        for framework in ("torch", "jax")
    }
    found[BASELINE] = [
        *[options.transformers, "serve", options.model, *address, "--continuous-batching"],
        *["--device", "cpu", "--dtype", options.dtype],
        # Unless it is told a size, it takes most of the memory, which the others need too.
        *["--cb-num-blocks", "64", "--cb-max-batch-tokens", "256"],
    ]
    if options.gguf:
        sizes = ["--parallel", "16", "--ctx-size", "8192"]
        found["llama.cpp"] = [options.llama_server, "--model", options.gguf, *address, *sizes]
    return found


async def measure(options: argparse.Namespace) -> dict[str, list[float]]:
    async with AsyncExitStack() as stack:
        clients = {}
        for name, command in commands(options).items():
            clients[name] = client = await stack.enter_async_context(server(command))
            warm_up = [Request(request.text, 4) for request in mixed_requests(0)]
            await asyncio.gather(*(chat(client, options.model, it, Answer()) for it in warm_up))
        rates = {name: [] for name in clients}
        for round_number in range(1, options.rounds + 1):
            for name in rotated(list(clients), round_number):
                requests = mixed_requests(round_number)
                started = time.perf_counter()
                answers = await asyncio.gather(
                    *(chat(clients[name], options.model, it, Answer()) for it in requests)
                )
                seconds = time.perf_counter() - started
                tokens = sum(answer.tokens for answer in answers)
                rates[name].append(tokens / seconds)
                print(f"round {round_number}, {name}: {tokens} tokens in {seconds:.1f} s")
        return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--transformers", default="transformers", help="its command")
    parser.add_argument("--llama-server", default="llama-server", help="its command")
    parser.add_argument("--gguf", help="without it, llama.cpp is left out")
    rates = asyncio.run(measure(parser.parse_args()))
    sys.exit(0 if print_rates(rates, BASELINE, 1.0) else 1)


if __name__ == "__main__":
    main()
