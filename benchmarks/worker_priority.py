"""What batch work costs chat on one worker, and what chat costs batch work.

    python benchmarks/worker_priority.py [--framework jax]

Each round runs chat alone, batch work alone, and both. Chat arrives at random times, at the rate
that keeps an otherwise idle worker busy 20% of the time, and both of its runs get the same times.
"""

import argparse
import asyncio
import random
import statistics
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from worker_http import Answer, chat, server, worker_command
from worker_workload import MODEL, story_request

CHAT_LOAD = 0.2
CHAT_TOKENS = 16
BATCH_CALLS = 16
BATCH_PRIORITY = 100


class Scenario:
    def __init__(self, client, model: str) -> None:
        self._client = client
        self._model = model
        self._chance = random.Random(0)  # Every call has new text, so none is already cached.

    async def one_chat(self, sentences: int, after: float = 0.0) -> Answer:
        await asyncio.sleep(after)
        request = story_request(self._chance, sentences, CHAT_TOKENS)
        return await chat(self._client, self._model, request, Answer(), ignore_eos=True)

    async def chats(self, arrivals: list[float], seconds: float) -> list[Answer]:
        calls = [self.one_chat(2 + index % 5, after) for index, after in enumerate(arrivals)]
        *answers, _ = await asyncio.gather(*calls, asyncio.sleep(seconds))
        return answers

    @asynccontextmanager
    async def flood(self) -> AsyncIterator[list[float]]:
        """Keeps batch calls open, and on leaving puts their tokens/s in the list that it gave."""
        answers: list[Answer] = []

        async def keep_calling() -> None:
            while True:
                sizes = self._chance.randint(1, 16), self._chance.randint(16, 128)
                answers.append(Answer())
                request = story_request(self._chance, *sizes)
                extra = {"priority": BATCH_PRIORITY, "ignore_eos": True}
                await chat(self._client, self._model, request, answers[-1], **extra)

        callers = [asyncio.create_task(keep_calling()) for _ in range(BATCH_CALLS)]
        while sum(answer.tokens > 0 for answer in answers) < 2:  # Past the opening prompts.
            await asyncio.wait(callers, timeout=0.1)
            for caller in filter(asyncio.Task.done, callers):
                caller.result()
        rate, started = [], time.perf_counter()
        yield rate
        tokens = sum(at > started for answer in answers for at in answer.chunk_times)
        rate.append(tokens / (time.perf_counter() - started))
        for caller in callers:
            caller.cancel()
        await asyncio.wait(callers)


def describe(name: str, answers: list[Answer]) -> float:
    firsts = [1000 * (answer.chunk_times[0] - answer.sent) for answer in answers]
    p95 = statistics.quantiles(firsts, n=20, method="inclusive")[-1]
    gap = statistics.median(
        1000 * (answer.chunk_times[-1] - answer.chunk_times[0]) / (answer.tokens - 1)
        for answer in answers
    )
    print(
        f"{name}: {len(answers)} calls, first token median {statistics.median(firsts):.0f} ms, "
        f"p95 {p95:.0f} ms, then {gap:.0f} ms a token"
    )
    return p95


async def measure(options: argparse.Namespace) -> bool:
    async with server(worker_command(options.framework, options.model, options.dtype)) as client:
        scenario = Scenario(client, options.model)
        samples = [await scenario.one_chat(4) for _ in range(7)]
        service = min(answer.chunk_times[-1] - answer.sent for answer in samples)
        count = max(2, round(options.seconds * CHAT_LOAD / service))
        idle, loaded, solo, shared = [], [], [], []
        for round_number in range(options.rounds):
            chance = random.Random(round_number)
            arrivals = [chance.uniform(0, options.seconds) for _ in range(count)]
            idle += await scenario.chats(arrivals, options.seconds)
            async with scenario.flood() as rate:
                loaded += await scenario.chats(arrivals, options.seconds)
            shared += rate
            async with scenario.flood() as rate:
                await asyncio.sleep(options.seconds)
            solo += rate

    slowdown = describe("chat with batch work", loaded) / describe("chat alone", idle)
    kept = sum(shared) / sum(solo)
    print(
        f"batch tokens/s: {statistics.mean(solo):.0f} alone, {statistics.mean(shared):.0f} shared"
    )
    print(f"chat p95 first token: {slowdown:.2f} times idle (target: at most 1.5)")
    print(f"batch keeps {kept:.0%} of its throughput (target: at least 50%)")
    return slowdown <= 1.5 and kept >= 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--framework", default="torch", choices=["torch", "jax"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=20, help="of each run in a round")
    sys.exit(0 if asyncio.run(measure(parser.parse_args())) else 1)


if __name__ == "__main__":
    main()
