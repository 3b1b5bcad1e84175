"""The simulator against a live run of the same load on one of our workers.

A profile is fitted to the worker as `crossdock simulate --fit` does it. Other requests then run
live through a router, and again through the simulator with the same policy and token counts.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from pathlib import Path
from statistics import median

import aiohttp
from worker_http import chat
from worker_workload import MODEL, Request

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from crossdock_policies.policy.load import load_policy
from crossdock_policies.policy.schema import Profile
from crossdock_policies.sim.replay import Replay, imagined_endpoints
from crossdock_policies.sim.traces import TraceCall
from crossdock_policies.sim.workload import Workload
from crossdock_router.cli.simulate.fit import measure_profile
from support.real_engines import start_engine, temporary_stack, worker_command

SLOTS, STEP_TOKENS = 8, 256
NOUNS = ["harbour", "crane", "ledger", "storm", "pilot", "cargo", "lantern", "tide", "signal"]


async def call(
    session: aiohttp.ClientSession, url: str, start: float, at: float, seed: str
) -> tuple[TraceCall, float, float]:
    """The call as a trace would have it, its first-token time, and when it ended."""
    rng = random.Random(seed)
    words = " ".join(rng.choices(NOUNS, k=rng.randint(20, 150)))
    request = Request(f"{words}\nTell a long tale about these.", rng.randint(16, 48))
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


def simulate(rules: dict, calls: list[TraceCall]) -> tuple[float, float]:
    policy = load_policy(json.dumps(rules), "live")
    result = Replay(policy, Workload(calls), imagined_endpoints(policy)).run().summary(policy)
    return result.seconds, result.first_token_p50


async def measure(framework: str, threads: int) -> None:
    # The trace has no prefixes, so the worker must not reuse the chat template's.
    flags = f"--threads={threads}", f"--step-tokens={STEP_TOKENS}", "--no-prefix-cache"
    async with temporary_stack() as stack:
        url = (await start_engine(stack, worker_command(framework, *flags))).url
        profile = await asyncio.to_thread(measure_profile, url, MODEL, SLOTS, STEP_TOKENS, None)
        print(profile.model_dump(exclude_unset=True))
        rules = policy_for(url, profile)
        front = await stack.router_process(rules)
        print("| worker | load | output tokens/s: live | simulated | error ", end="")
        print("| median first token: live | simulated | error |\n" + "|---" * 8 + "|")
        rng = random.Random(1)
        steady = sorted(rng.uniform(0, 40) for _ in range(20))
        for name, times in {"24 at once": [0.0] * 24, "20 in 40 s": steady}.items():
            start = time.perf_counter()
            calls = (
                call(stack.session, front.url, start, at, f"{name}{n}")
                for n, at in enumerate(times)
            )
            traced, waits, ends = zip(*await asyncio.gather(*calls), strict=True)
            seconds, wait = simulate(rules, list(traced))
            tokens = sum(each.output_tokens for each in traced)
            print(
                f"| {framework} | {name} | {tokens / max(ends):.1f} | {tokens / seconds:.1f} "
                f"| {max(ends) / seconds - 1:+.0%} | {median(waits):.2f} s | {wait:.2f} s "
                f"| {wait / median(waits) - 1:+.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--framework", choices=["torch", "jax"], default="torch")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    asyncio.run(measure(options.framework, options.threads))
