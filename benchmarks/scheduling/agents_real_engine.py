"""Cache hits of agents on a real vLLM whose cache is too small for them, with runs and without.

    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8001 --max-model-len 1024 \
        --block-size 128 --num-gpu-blocks-override 17 --enable-prompt-tokens-details
    python -m benchmarks agents-real-engine http://127.0.0.1:8001

The policy states no cache size, so the router has only the engine's metrics to go by.
"""

import argparse
import asyncio
import random
import statistics
import time
import uuid
from typing import NamedTuple

import uvloop

from benchmarks.processes import log_only_errors
from benchmarks.report import print_header
from support.real_engines import MODEL, temporary_stack
from support.stack import Front, policy, pool
from support.waiting import until

# Each is one token.
WORDS = [
    "ship",
    "port",
    "crane",
    "dock",
    "tide",
    "rope",
    "sail",
    "cargo",
    "pilot",
    "lamp",
    "storm",
    "chart",
    "deck",
    "anchor",
]
TASK_WORDS = 340
RESULT_WORDS = 50
ANSWER_TOKENS = 6
TOOL_SECONDS = 0.2


class Agent(NamedTuple):
    """The outcome of one agent's run."""

    seconds: float
    prompts: list[int]
    cached: int


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


async def run_agent(front: Front, steps: int, named: bool) -> Agent:
    name = uuid.uuid4().hex[:8]
    headers = {"x-crossdock-lane": "batch"} | ({"x-crossdock-run": name} if named else {})
    messages = [{"role": "system", "content": f"{name} {words(TASK_WORDS)}"}]
    started, prompts, cached = time.monotonic(), [], 0
    for step in range(steps):
        await asyncio.sleep(TOOL_SECONDS if step else 0)
        messages.append({"role": "user", "content": words(RESULT_WORDS)})
        answer = await front.openai.chat.completions.create(
            model=MODEL,
            messages=messages,
            temperature=0,
            max_tokens=ANSWER_TOKENS,
            extra_headers=headers,
        )
        messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        prompts.append(answer.usage.prompt_tokens)
        details = answer.usage.prompt_tokens_details
        cached += details.cached_tokens if details else 0
    return Agent(time.monotonic() - started, prompts, cached)


async def measure(url: str, count: int, steps: int, named: bool) -> None:
    async with temporary_stack() as stack:
        front = await stack.router(policy(pool(url, max_concurrency=32)))
        (endpoint,) = front.router.endpoints.all()
        size = await until(lambda: endpoint.status().cache_tokens)
        agents = await asyncio.gather(*(run_agent(front, steps, named) for _ in range(count)))
    held = size / statistics.mean(agent.prompts[-1] for agent in agents)
    share = sum(agent.cached for agent in agents) / sum(sum(agent.prompts) for agent in agents)
    seconds = [agent.seconds for agent in agents]
    print(
        f"| {'with' if named else 'without'} | {size:,} tokens, {held:.1f} of {count} last prompts "
        f"| {share:.1%} | {statistics.mean(seconds):.0f} s | {max(seconds):.0f} s |",
        flush=True,
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", help="of a vLLM that is running")
    parser.add_argument("--agents", type=int, default=12)
    parser.add_argument("--steps", type=int, default=5)


def main(options: argparse.Namespace) -> None:
    log_only_errors()
    print_header(
        "runs", "cache, as the router read it", "prompt tokens cached", "mean run", "last end"
    )
    for named in (True, False):
        uvloop.run(measure(options.url, options.agents, options.steps, named))
