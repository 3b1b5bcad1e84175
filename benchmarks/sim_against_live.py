"""The simulator against a live run of the same load on one of our workers.

A profile is fitted to the worker as `crossdock simulate --fit` does it. Other requests then run
live, and again through the simulator with the token counts that the worker reported.
"""

import argparse
import asyncio
import json
import random
import time
from statistics import median

import aiohttp
from worker_http import server, worker_command
from worker_workload import MODEL

from crossdock_policies.load import load_policy
from crossdock_policies.schema import Profile
from crossdock_policies.sim.replay import Replay, imagined_endpoints
from crossdock_policies.sim.traces import TraceCall
from crossdock_policies.sim.workload import Workload
from crossdock_router.cli.simulate_fit import measure_profile

SLOTS, STEP_TOKENS = 8, 256
NOUNS = ["harbour", "crane", "ledger", "storm", "pilot", "cargo", "lantern", "tide", "signal"]


async def call(
    client: aiohttp.ClientSession, slots: asyncio.Semaphore, start: float, at: float, seed: str
) -> tuple[TraceCall, float, float]:
    """The call as a trace would have it, its first-token time, and when it ended."""
    rng = random.Random(seed)
    words = " ".join(rng.choices(NOUNS, k=rng.randint(20, 150)))
    body = {
        "model": MODEL,
        "messages": [{"role": "user", "content": f"{words}\nTell a long tale about these."}],
        "max_tokens": rng.randint(16, 48),
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    await asyncio.sleep(start + at - time.perf_counter())
    first = None
    async with slots, client.post("/v1/chat/completions", json=body) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                if first is None and any(c["delta"].get("content") for c in chunk["choices"]):
                    first = time.perf_counter() - start - at
    usage = chunk["usage"]
    traced = TraceCall(at, usage["prompt_tokens"], usage["completion_tokens"])
    return traced, first, time.perf_counter() - start


def simulate(profile: Profile, calls: list[TraceCall]) -> tuple[float, float]:
    pool = {
        "accelerator": "cpu",
        "endpoints": ["http://worker"],
        "max_concurrency": SLOTS,
        "profile": profile.model_dump(),
    }
    lanes = {"interactive": {"pools": ["cpu"], "max_wait": "1h"}}
    policy = load_policy(json.dumps({"version": 1, "pools": {"cpu": pool}, "lanes": lanes}), "live")
    result = Replay(policy, Workload(calls), imagined_endpoints(policy)).run().summary(policy)
    return result.seconds, result.first_token_p50


async def measure(framework: str, threads: int) -> None:
    command = worker_command(framework, MODEL, "float32")
    # The trace has no prefixes, so the worker must not reuse the chat template's.
    command += [f"--threads={threads}", f"--step-tokens={STEP_TOKENS}", "--no-prefix-cache"]
    async with server([*command, "--device=cpu"]) as client:
        async with client.get("/health") as reply:
            url = str(reply.url.origin())
        profile = await asyncio.to_thread(measure_profile, url, MODEL, SLOTS, STEP_TOKENS, None)
        print(profile.model_dump(exclude_unset=True))
        print("| worker | load | output tokens/s: live | simulated | error ", end="")
        print("| median first token: live | simulated | error |\n" + "|---" * 8 + "|")
        rng, slots = random.Random(1), asyncio.Semaphore(SLOTS)
        steady = sorted(rng.uniform(0, 40) for _ in range(20))
        for name, times in {"24 at once": [0.0] * 24, "20 in 40 s": steady}.items():
            start = time.perf_counter()
            calls = (call(client, slots, start, at, f"{name}{n}") for n, at in enumerate(times))
            traced, waits, ends = zip(*await asyncio.gather(*calls), strict=True)
            seconds, wait = simulate(profile, list(traced))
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
