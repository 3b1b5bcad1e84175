"""The simulator against a live run of the same load, on our worker or on a running vLLM.

    python -m benchmarks sim-against-live
    python -m benchmarks sim-against-live --model distilbert/distilgpt2 --calls 60
    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8001 --max-model-len 2048 \\
        --max-num-batched-tokens 256 --max-num-seqs 8 --no-enable-prefix-caching
    python -m benchmarks sim-against-live --vllm http://127.0.0.1:8001

A profile is fitted as `crossdock simulate --fit` does it. Other requests then run live through a
router, and again through the simulator with the same policy and token counts.
"""

import argparse
import asyncio
import json
import os
import random
import time
from pathlib import Path

import aiohttp

from benchmarks.report import print_header
from benchmarks.workers.timed_chat import chat
from benchmarks.workers.workload import MODEL, Request
from crossdock_backends.worker.download import fetch_model
from crossdock_policies.policy.load import load_policy
from crossdock_policies.policy.schema import Profile
from crossdock_policies.sim.replay import Replay, imagined_endpoints
from crossdock_policies.sim.results import Summary, percentile
from crossdock_policies.sim.traces import TraceCall
from crossdock_policies.sim.workload import Workload
from crossdock_router.cli.simulate.fit import measure_profile
from support.real_engines import start_engine, temporary_stack, worker_command

SLOTS, STEP_TOKENS = 8, 256
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}Once upon a time there"
NOUNS = ["harbour", "crane", "ledger", "storm", "pilot", "cargo", "lantern", "tide", "signal"]


async def call(
    session: aiohttp.ClientSession, url: str, start: float, at: float, seed: str
) -> tuple[TraceCall, float, float]:
    """The call as a trace would have it, its first-token time, and when it ended."""
    rng = random.Random(seed)
    words = " ".join(rng.choices(NOUNS, k=rng.randint(10, 60)))
    request = Request(f"{words}\nTell a long tale about these.", rng.randint(6, 16))
    await asyncio.sleep(start + at - time.perf_counter())
    answer = await chat(session, url, request)
    traced = TraceCall(at, answer.prompt_tokens, answer.tokens)
    return traced, answer.first_token_at - start - at, answer.ended - start


def policy_for(url: str, profile: Profile) -> dict:
    pool = {"accelerator": "cpu", "endpoints": [url], "max_concurrency": SLOTS}
    pools = {"cpu": pool | {"profile": profile.model_dump(exclude_unset=True)}}
    return {
        "version": 1,
        "pools": pools,
        "lanes": {"interactive": {"pools": ["cpu"], "max_wait": "1h"}},
    }


def simulate(rules: dict, calls: list[TraceCall]) -> Summary:
    policy = load_policy(json.dumps(rules), "live")
    return Replay(policy, Workload(calls), imagined_endpoints(policy)).run().summary(policy)


async def compare(session, url: str, rules: dict, name: str, times: list[float]) -> float:
    """Prints one row, and returns the seconds that the live run took."""
    start = time.perf_counter()
    calls = (call(session, url, start, at, f"{name}{n}") for n, at in enumerate(times))
    traced, waits, ends = zip(*await asyncio.gather(*calls), strict=True)
    result, tokens = simulate(rules, list(traced)), sum(each.output_tokens for each in traced)
    pairs = [
        (tokens / max(ends), tokens / result.seconds),
        (percentile(sorted(waits), 0.5), result.first_token_p50),
        (percentile(sorted(waits), 0.95), result.first_token_p95),
    ]
    cells = " | ".join(f"{live:.3g}, {ours:.3g} ({ours / live - 1:+.0%})" for live, ours in pairs)
    print(f"| {name} | {cells} | {os.getloadavg()[0]:.1f} |", flush=True)
    return max(ends)


def chat_model(name: str, folder: Path) -> Path:
    """Links a model's files into `folder`, with a plain chat template if the model has none."""
    folder.mkdir()
    for file in fetch_model(name).iterdir():
        (folder / file.name).symlink_to(file.resolve())
    settings = "".join(file.read_text() for file in folder.glob("tokenizer_config.json"))
    if "chat_template" not in settings and not any(folder.glob("chat_template.*")):
        (folder / "chat_template.jinja").write_text(PLAIN_TEMPLATE)
    return folder


async def measure(framework: str, threads: int, vllm: str | None, model: str, calls: int) -> None:
    # The trace has no prefixes, so the worker must not reuse the chat template's.
    flags = [f"--threads={threads}", f"--step-tokens={STEP_TOKENS}", "--no-prefix-cache"]
    async with temporary_stack() as stack:
        if not (url := vllm):
            flags += (
                f"--model={chat_model(model, stack.folder / 'model')}",
                f"--served-name={MODEL}",
            )
            url = (await start_engine(stack, worker_command(framework, *flags))).url
        profile = await asyncio.to_thread(measure_profile, url, MODEL, SLOTS, STEP_TOKENS, None)
        print(profile.model_dump(exclude_unset=True), f"at a load of {os.getloadavg()[0]:.1f}")
        rules = policy_for(url, profile)
        front = await stack.router_process(rules)
        print("Each cell is live, simulated (error).")
        print_header("calls", "output tokens/s", "first token p50, s", "p95, s", "machine's load")
        timeout = aiohttp.ClientTimeout(total=3600)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            busy = await compare(session, front.url, rules, f"{calls} at once", [0.0] * calls)
            rng = random.Random(1)
            steady = sorted(rng.uniform(0, busy / 0.6) for _ in range(calls))
            await compare(session, front.url, rules, f"{calls} at 60% of that rate", steady)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--framework", choices=["torch", "jax"], default="torch")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--model", default=MODEL, help="The model that our worker loads.")
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--vllm", metavar="URL", help="A running vLLM, in place of our worker.")


def main(options: argparse.Namespace) -> None:
    asyncio.run(
        measure(options.framework, options.threads, options.vllm, options.model, options.calls)
    )
