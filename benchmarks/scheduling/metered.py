"""A fake engine that records which of its work was kept, and chat bursts to run against it."""

import argparse
import asyncio
import csv
import json
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.scheduling.parallel import Meet
from support.engine import is_test
from support.stack import Front, Stack, chat, collect, job_file, policy, pool, text_of
from support.waiting import until
from support.writer import Generation, Writer, answer_to, encode

PREFILL, TOKEN = 0.1, 0.02


@dataclass
class Turn:
    """One request, as the engine saw it."""

    first: int  # the tokens of the answer that it went on from
    times: list[float]  # of each token that it wrote
    started: float
    ended: float
    prompt: int
    cached: int | None


class Account:
    """A record of which tokens were kept.

    A token is lost if a later request for the same answer resumed from before it.
    """

    def __init__(self) -> None:
        self.turns: dict[str, list[Turn]] = defaultdict(list)

    def _kept(self, kind: str = "") -> Iterator[tuple[Turn, int]]:
        for question, turns in self.turns.items():
            upto = sys.maxsize
            for turn in sorted(turns, key=lambda turn: -turn.started) if kind in question else ():
                yield turn, max(0, min(len(turn.times), upto - turn.first))
                upto = min(upto, turn.first)

    def tokens_kept(self, start: float, end: float) -> float:
        """The share of job lines' tokens that were kept. Chat's tokens are not counted."""
        fates = [
            number < kept
            for turn, kept in self._kept(" line ")
            for number, at in enumerate(turn.times)
            if start <= at < end
        ]
        return sum(fates) / len(fates)

    def seconds(self, start: float, end: float) -> tuple[float, float]:
        """Slot time for work done once, and all that was used. Only a first prefill is kept."""

        def inside(since: float, until: float) -> float:
            return max(0.0, min(until, end) - max(since, start))

        once = used = 0.0
        for turn, kept in self._kept():
            used += inside(turn.started, turn.ended)
            if kept:
                once += inside(turn.times[0] if turn.first else turn.started, turn.times[kept - 1])
        return once, used

    def cached_share(self) -> float | None:
        """The share of resumed requests' prompt tokens that were cached."""
        read = [turn for turn, _ in self._kept() if turn.first and turn.cached is not None]
        return sum(t.cached or 0 for t in read) / sum(t.prompt for t in read) if read else None


class MeteredWriter(Writer):
    """A fake engine that enters each request in an `Account`."""

    def __init__(self, account: Account, **settings) -> None:
        super().__init__(**{"prefill": PREFILL, "token": TOKEN} | settings)
        self.remember, self._account = False, account

    async def write(self, request, generation: Generation):
        started = time.monotonic()
        try:
            return await super().write(request, generation)
        finally:
            if not is_test(request):
                first, prompt = len(encode(generation.before)), len(generation.prompt)
                turn = Turn(
                    first, generation.times, started, time.monotonic(), prompt, generation.cached
                )
                self._account.turns[generation.question].append(turn)


def question(kind: str, number: object, tokens: int, prompt_tokens: int = 0) -> str:
    """A prompt for an answer of `tokens`. No two prompts share a cache block."""
    return f"write {tokens} {kind} {number}" + " sea" * prompt_tokens


def add_trace_arguments(parser: argparse.ArgumentParser, scale: int) -> None:
    parser.add_argument("data", type=Path, help="the folder that has traces/reasoning_lines.csv")
    parser.add_argument("--scale", type=int, default=scale, help="divides every length")


def reasoning_lines(options: argparse.Namespace, tokens: float) -> list[str]:
    """A sample of the trace whose answers have about so many tokens in all."""
    with (options.data / "traces/reasoning_lines.csv").open() as file:
        rows = list(csv.DictReader(file))
    chance, lines = random.Random(2), []
    while tokens > 0:
        row = chance.choice(rows)
        read, written = (int(row[k]) // options.scale for k in ("ContextTokens", "GeneratedTokens"))
        lines.append(question("line", len(lines), max(1, written), read))
        tokens -= written
    return lines


def features(resume: bool) -> list[str]:
    return [] if resume else ["-resume"]


async def finish_and_check(
    front: Front, job_id: str, lines: list[str], engines: Iterable[Writer]
) -> None:
    """Hurries the job to its end, which settles what was kept."""
    for engine in engines:
        engine.prefill = engine.token = engine.read = 0
    await front.client.wait_for_job(job_id, timeout=120)
    results = await collect(front.client.results(job_id))
    for line, result in zip(lines, results, strict=True):
        if result["error"] or text_of(result) != answer_to(line):
            raise RuntimeError(f"Wrong result for {line[:30]!r}: {json.dumps(result)[:500]}")


async def read_stream(stack: Stack, front: Front, text: str) -> list[float] | None:
    """When each piece of the answer came, or None unless it came whole."""
    times, pieces, url = [], [], f"{front.url}/v1/chat/completions"
    async with stack.session.post(url, json=chat(text, stream=True)) as response:
        async for piece in response.content.iter_any():
            times.append(time.monotonic())
            pieces.append(piece)
    *events, last = [b"", *(e for e in b"".join(pieces).split(b"\n\n") if e.startswith(b"data"))]
    choices = [c for event in events[1:] for c in json.loads(event[5:]).get("choices", ())]
    said = "".join(choice["delta"].get("content") or "" for choice in choices)
    return times if last == b"data: [DONE]" and said == answer_to(text) else None


@dataclass
class Backfill:
    """Bursts of chat on one engine, first alone and then beside a job."""

    slots: int
    calls: int
    every: float
    bursts: int
    lines: list[str]
    resume: bool
    chat_prompt: int = 0
    read: float = 0.0
    cache: int = 10**6
    prefill: float = PREFILL
    spread: float = 0.2
    """The seconds over which a burst's calls arrive."""

    async def run(self, stack: Stack, meet: Meet) -> dict[str, float | None]:
        account = Account()
        settings = {"slots": self.slots, "read": self.read, "cache": self.cache}
        settings["prefill"] = self.prefill
        engine = await stack.engine(MeteredWriter, account=account, **settings)
        goal = 1.5 * (self.prefill + self.read * self.chat_prompt)
        rules = policy(
            pool(engine, max_concurrency=self.slots, features=features(self.resume)),
            pool(),
            interactive={"ttft_p95": f"{goal * 1000:.0f}ms"},
            batch={"backfill": ["gpu"]},
        )
        front = await stack.router_process(rules)
        await self._chat_p95(stack, front, "warm", 1)  # or new connections would slow `idle`
        await meet()
        idle = await self._chat_p95(stack, front, "idle", 2)
        await meet()
        job = await front.client.submit_job(job_file(self.lines))
        await until(lambda: engine.running == self.slots)
        await meet()
        start = time.monotonic()
        end = start + self.bursts * self.every
        # The last burst is outside the window. It decides the fate of lines that began inside.
        loaded = await self._chat_p95(stack, front, "busy", self.bursts + 1)
        await meet()
        await finish_and_check(front, job.id, self.lines, [engine])
        if min(turn.started for turn in account.turns[self.lines[-1]]) < end:
            raise RuntimeError("The job ran out of lines inside the window.")
        once, used = account.seconds(start, end)
        return {
            "idle": idle,
            "loaded": loaded,
            "tokens": account.tokens_kept(start, end),
            "of_used": once / used,
            "of_slots": once / (self.slots * (end - start)),
            "cached": account.cached_share(),
        }

    async def _chat_p95(self, stack: Stack, front: Front, phase: str, bursts: int) -> float:
        """A burst comes at any time in the first 60% of its turn."""
        chance = random.Random(1)

        async def first_token(number: int, delay: float, tokens: int) -> float:
            await asyncio.sleep(delay)
            started = time.monotonic()
            text = question(phase, number, tokens, self.chat_prompt)
            if not (times := await read_stream(stack, front, text)):
                raise RuntimeError("A chat call failed.")
            return times[0] - started

        starts = [self.every * (burst + chance.uniform(0, 0.6)) for burst in range(bursts)]
        calls = [
            first_token(number, start + chance.uniform(0, self.spread), chance.randint(25, 75))
            for number, start in enumerate(start for start in starts for _ in range(self.calls))
        ]
        return statistics.quantiles(await asyncio.gather(*calls), n=20)[-1]


def first_token_cell(figures: dict) -> str:
    loaded, idle = figures["loaded"], figures["idle"]
    return f"{loaded / idle:.2f} ({loaded * 1000:.0f} / {idle * 1000:.0f} ms)"
