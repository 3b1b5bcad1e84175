"""Chat's first token on a real vLLM whose cache a job fills, with room made for it and without.

    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8001 --max-model-len 1024 \
        --block-size 128 --num-gpu-blocks-override 33 --scheduling-policy priority
    python -m benchmarks full-cache http://127.0.0.1:8001
"""

import argparse
import asyncio
import math
import statistics
import time
from unittest.mock import patch

import uvloop

from benchmarks.processes import log_only_errors
from benchmarks.report import print_header
from benchmarks.scheduling.agents_real_engine import words
from crossdock_policies import tuning
from support.real_engines import MODEL, temporary_stack
from support.stack import Front, chat, job_file, policy, pool

LINES, LINE_WORDS, LINE_TOKENS = 6, 360, 320
CALL_WORDS, CALL_PAUSE = 400, 5
GOAL_SECONDS = 8


async def first_token_seconds(front: Front) -> float:
    began = time.monotonic()
    asked = chat(words(CALL_WORDS), model=MODEL, max_tokens=2, stream=True)
    stream = await front.openai.chat.completions.create(**asked)
    arrivals = [time.monotonic() async for _ in stream]
    return arrivals[0] - began


async def measure(url: str, name: str) -> None:
    engine = pool(url, max_concurrency=16, priority="low_first")
    async with temporary_stack() as stack:
        front = await stack.router(policy(engine, interactive={"ttft_p95": f"{GOAL_SECONDS}s"}))
        idle = statistics.median([await first_token_seconds(front) for _ in range(3)])
        prompts = [words(LINE_WORDS) for _ in range(LINES)]
        data = job_file(prompts, model=MODEL, max_tokens=LINE_TOKENS, ignore_eos=True)
        began, job = time.monotonic(), await front.client.submit_job(data)
        ending, waits = asyncio.create_task(front.client.wait_for_job(job.id)), []
        while not (await asyncio.wait([ending], timeout=CALL_PAUSE))[0]:
            waits.append(await first_token_seconds(front))
        seconds = time.monotonic() - began
        usages = [line["response"]["body"]["usage"] async for line in front.client.results(job.id)]
    if [usage["completion_tokens"] for usage in usages] != [LINE_TOKENS] * LINES:
        raise RuntimeError(f"The lines are not whole: {usages}")
    within = sum(wait <= GOAL_SECONDS for wait in waits)
    print(
        f"| {name} | {idle:.1f} s | {statistics.median(waits):.1f} s | {max(waits):.1f} s "
        f"| {within} of {len(waits)} | {seconds:.0f} s |",
        flush=True,
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", help="a running vLLM")


def main(options: argparse.Namespace) -> None:
    log_only_errors()
    print_header(
        "room is made", "first token, idle", "median", "longest", "within the goal", "the job"
    )
    uvloop.run(measure(options.url, "yes"))
    with patch.object(tuning, "STUCK_ABOVE", math.inf):
        uvloop.run(measure(options.url, "no"))
