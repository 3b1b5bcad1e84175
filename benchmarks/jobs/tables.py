"""Jobs that read and write tables, and how well --sample predicts the cost of a job.

million: a Parquet file in and out, with 100,000 and 1,000,000 rows, on a fake engine.
embeddings: 2,000 short rows as a job on the torch worker, beside calling it in batches.
sample: how often the range of --sample 100 holds the true cost. A FILE is GSM8K's JSON Lines, whose
answers stand for a model's, or a trace in Azure's CSV format. It needs no router.
"""

import argparse
import asyncio
import csv
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.workers.workload import story_request
from crossdock.estimate import total_of
from support.engine import MODEL
from support.real_engines import start_engine, temporary_stack
from support.stack import CROSSDOCK, policy, pool

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
# A child's peak memory starts at its parent's size, so a small parent stands between.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


async def million() -> None:
    """As embeddings, which a router relays fastest, so that the client's part shows."""
    print("| rows | client's peak memory, MB | seconds |")
    for rows in (100_000, 1_000_000):
        async with temporary_stack() as stack:
            front = await stack.router_process(policy(pool((await stack.engine_process()).url)))
            source, target = stack.folder / "in.parquet", stack.folder / "out.parquet"
            texts = [f"Review {n}: the ferry was late, but the tea was hot." for n in range(rows)]
            pq.write_table(pa.table({"id": range(rows), "text": texts}), source)
            command = [
                sys.executable,
                "-c",
                PEAK,
                *CROSSDOCK,
                "batch",
                "submit",
                source,
                "--model",
                MODEL,
            ]
            command += ["--prompt-field", "text", "--route", "embeddings", "--output", target]
            began, server = time.monotonic(), os.environ | {"CROSSDOCK_SERVER": front.grpc}
            peak = await asyncio.to_thread(subprocess.check_output, command, env=server)
            seconds = time.monotonic() - began
            written = pq.read_table(target)
            assert written["text"].to_pylist() == texts and not written["embedding"].null_count
            print(f"| {rows:,} | {int(peak) / 1000:.0f} | {seconds:.0f} |", flush=True)


async def embeddings() -> None:
    chance = random.Random(0)
    texts = [story_request(chance, 1, 0).text.partition(" Write")[0] for _ in range(2000)]
    async with temporary_stack() as stack:
        command = [*CROSSDOCK, "worker", "--framework=torch", "--model", EMBEDDER, "--threads=1"]
        worker = await start_engine(stack, [*command, "--http=127.0.0.1:{port}"])
        front = await stack.router_process(policy(pool(worker.url, engine="crossdock")))

        async def batch(start: int) -> None:
            body = {"model": EMBEDDER, "input": texts[start : start + 100]}
            async with stack.session.post(f"{worker.url}/v1/embeddings", json=body) as reply:
                assert len((await reply.json())["data"]) == 100

        async def directly() -> None:
            await asyncio.gather(*map(batch, range(0, len(texts), 100)))

        async def as_job() -> None:
            asked = {"model": EMBEDDER, "prompt_field": "text", "route": "embeddings"}
            job = await front.client.submit_job(pa.table({"text": texts}), **asked)
            await front.client.wait_for_job(job.id)
            assert not (await front.client.results_table(job.id))["embedding"].null_count

        seconds = dict.fromkeys((directly, as_job), 0.0)
        for run in (directly, as_job, as_job, directly):
            began = time.monotonic()
            await run()
            seconds[run] += time.monotonic() - began
        print(f"A job has {seconds[directly] / seconds[as_job]:.0%} of the direct rate.")


def sample(path: Path) -> None:
    with path.open() as file:
        if path.suffix == ".csv":
            sizes = [
                (int(r["ContextTokens"]), int(r["GeneratedTokens"])) for r in csv.DictReader(file)
            ]
        else:
            sizes = [(len(r["question"]) / 4, len(r["answer"]) / 4) for r in map(json.loads, file)]
    costs = [prompt + 4 * answer for prompt, answer in sizes]
    found = [total_of(random.Random(seed).sample(costs, 100), len(costs)) for seed in range(2000)]
    held = [each.low <= sum(costs) <= each.high for each in found]
    width = sum(each.high / each.low for each in found) / len(found)
    seeds = f"{sum(held[:20])} of 20 seeds, {sum(held) / 20:.1f}% of 2,000"
    print(f"{path.name}: {seeds}; high / low {width:.2f}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("measure", choices=["million", "embeddings", "sample"])
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="for sample")


def main(options: argparse.Namespace) -> None:
    if options.measure != "sample":
        asyncio.run(million() if options.measure == "million" else embeddings())
    elif not options.files:
        sys.exit("sample needs at least one FILE.")
    for file in options.files:
        sample(file)
