"""GSM8K as an eval job on the JAX worker, while MT-Bench streams over gRPC from the torch worker.

    python -m benchmarks worker-real-input DATA

DATA holds evals/gsm8k_test.jsonl and evals/mt_bench_question.jsonl. The policy allows backfill, so
only the eval's pin keeps its lines off the torch worker.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time
from pathlib import Path

from support.real_engines import MODEL, start_engine, temporary_stack, worker_command
from support.stack import policy, pool, text_of

QUESTIONS, CHATS, NEW_TOKENS = 200, 20, 32


async def stream(front, text: str) -> tuple[float, bool]:
    """The first-token time, and whether the torch worker gave a whole answer."""
    sent, times, pieces = time.perf_counter(), [], []
    async for piece in front.client.stream_generate(
        text, model=MODEL, max_tokens=NEW_TOKENS, temperature=0
    ):
        times.append(time.perf_counter() - sent)
        pieces.append(piece)
    last, route = pieces[-1], pieces[-1].route
    whole = any(piece.text for piece in pieces) and 0 < last.usage.completion_tokens <= NEW_TOKENS
    return times[0], whole and (route.pool, route.engine) == ("gpu", "crossdock-torch")


def ran_on_jax(result: dict) -> bool:
    route = result["crossdock"]["pool"], result["crossdock"]["engine"]
    return not result["error"] and bool(text_of(result)) and route == ("tpu", "crossdock-jax")


async def check(data: Path) -> bool:
    questions = (data / "evals/gsm8k_test.jsonl").read_bytes().splitlines(True)[:QUESTIONS]
    turns = (data / "evals/mt_bench_question.jsonl").read_bytes().splitlines()[:CHATS]
    async with temporary_stack() as stack:
        commands = [worker_command(framework, "--threads=1") for framework in ("torch", "jax")]
        workers = [await start_engine(stack, command) for command in commands]
        pools = [pool(worker, engine="crossdock", max_concurrency=16) for worker in workers]
        front = await stack.router_process(policy(*pools, batch={"backfill": ["gpu"]}))

        options = ("--eval", "--model", MODEL, "--prompt-field", "question", "--temperature", 0)
        submit = await front.cli(
            "batch", "submit", "-", *options, "--max-tokens", NEW_TOKENS, stdin=b"".join(questions)
        )
        job_id, started = submit.out.strip() or sys.exit(submit.err), time.perf_counter()
        chats = [await stream(front, json.loads(turn)["turns"][0]) for turn in turns]
        done_meanwhile = (await front.client.get_job(job_id)).completed
        await front.client.wait_for_job(job_id)
        seconds = time.perf_counter() - started
        output = await front.cli("batch", "results", job_id)
        async with stack.session.get(f"{workers[1].url}/metrics") as reply:
            metrics = (await reply.text()).splitlines()

    results = [json.loads(line) for line in output.out.split("\n") if line]
    first_token = statistics.median(wait for wait, _ in chats)
    print(f"The job took {seconds:.0f} s, and {done_meanwhile} of its lines ended beside chat.")
    print(f"Chat's median first token took {first_token:.2f} s.")
    numbers = [str(number) for number in range(1, QUESTIONS + 1)]
    checks = {
        f"{QUESTIONS} lines have one result each": [it["custom_id"] for it in results] == numbers,
        "every line was answered by the JAX worker": all(map(ran_on_jax, results)),
        f"{CHATS} calls were answered by the torch worker": sum(ok for _, ok in chats) == CHATS,
        "JAX compiled nothing after warm-up": "crossdock_worker_compilations_total 0.0" in metrics,
    }
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED'}: {claim}")
    return all(checks.values())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path)


def main(options: argparse.Namespace) -> None:
    sys.exit(0 if asyncio.run(check(options.data)) else 1)
