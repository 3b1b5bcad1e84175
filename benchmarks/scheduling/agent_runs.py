"""Live: agents and jobs on fake engines with a finite cache, which prefill prompts in turn.

Tokens and pauses are a fiftieth of the real ones. A token takes its real time: 8,000 a second to
read, and 25 ms to write. `sessions` replays real sessions, all starting at once, beside SMG's
cache-aware policy, or beside no router where there is one endpoint. The scheduler is tuned on the
trace's first 80 sessions only, so that the others can show whether the tuning carries over.
"""

import argparse
import asyncio
import csv
import json
import random
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from benchmarks.gateway.contenders import smg_command
from benchmarks.report import print_table
from benchmarks.scheduling.parallel import Meet, side_by_side
from support.engine import MODEL
from support.stack import Process, Stack, collect, policy, pool
from support.waiting import free_port, until
from support.writer import Writer

SCALE, READ, TOKEN, SLOTS = 50, 1 / 8000, 0.025, 64
MAX_PAUSE_SECONDS = 300  # after a longer one, the person has left and a new session begins
_WORDS = [" port", " ship", " dock", " tide", " mast", " rope", " keel", " bay", " sea", " oar"]


class Reader(Writer):
    """A fake engine that prefills one prompt at a time and reports its KV cache size."""

    def __init__(self, cache: int) -> None:
        super().__init__(read=READ, cache=cache, token=TOKEN)
        self.remember, self.tokens_given, self.scrapes = False, 0, 0
        self._reading = asyncio.Lock()

    def add_routes(self, app: web.Application) -> None:
        super().add_routes(app)
        app.router.add_get("/metrics", self._metrics)

    async def _metrics(self, request: web.Request) -> web.Response:
        self.scrapes += 1
        size = f'block_size="16",num_gpu_blocks="{self._most_blocks}"'
        return web.Response(text=f"vllm:cache_config_info{{{size}}} 1\n")

    async def read_prompt(self, ids: list[int]) -> int:
        self.tokens_given += len(ids)
        async with self._reading:
            return await super().read_prompt(ids)


def hit_rate(engines: list[Reader]) -> float:
    return 1 - sum(e.tokens_read for e in engines) / sum(e.tokens_given for e in engines)


def words(count: int, seed: object) -> list[str]:
    return random.Random(str(seed)).choices(_WORDS, k=count)


def body_of(context: list[str], tokens: int, question: object = "") -> dict:
    messages = [{"role": "system", "content": "".join(context)}]
    messages.append({"role": "user", "content": f"write {tokens} {question}"})
    return {"model": MODEL, "messages": messages, "max_tokens": tokens}


@dataclass
class Turn:
    """One call of an agent's session."""

    pause: float
    read: int
    shared: int
    written: int


async def agent(stack: Stack, url: str, name: str, turns: list[Turn]) -> float:
    """Its time from start to end. It retries as the SDKs do, but without end."""
    began, context = time.monotonic(), []
    for number, turn in enumerate(turns):
        await asyncio.sleep(turn.pause)
        context = context[: turn.shared]
        context += words(turn.read - len(context), (name, number))
        body, headers = body_of(context, turn.written), {"x-crossdock-run": name}
        while True:
            async with stack.session.post(url, json=body, headers=headers) as response:
                if response.status not in (429, 503):
                    assert response.status == 200, await response.text()
                    await response.read()
                    break
            await asyncio.sleep(1)
    return time.monotonic() - began


def read_sessions(data: Path, most_turns: int) -> list[list[Turn]]:
    sessions = defaultdict(list)
    with (data / "traces/agent_sessions.csv").open() as file:
        for row in csv.DictReader(file):
            sizes = [int(row[f"{n}_tokens"]) // SCALE for n in ("input", "shared", "output")]
            pause = min(float(row["think_seconds"]), MAX_PAUSE_SECONDS) / SCALE
            sessions[row["session"]].append(Turn(pause, *sizes[:2], max(1, sizes[2])))
    return [turns[:most_turns] for turns in sessions.values()]


class Row(NamedTuple):
    """One setting of `sessions`."""

    label: str
    sessions: range
    endpoints: int
    holds: float
    """The mean contexts that fit in each cache."""


ROWS = [
    Row("tuned on", range(40), 1, 10),
    Row("half held out", range(160), 4, 10),
    Row("tuned on", range(40), 4, 10),
    Row("tuned on", range(40), 4, 2.5),
    Row("held out", range(80, 120), 1, 10),
    Row("held out", range(80, 160), 2, 10),
    Row("held out", range(80, 120), 4, 10),
    Row("held out", range(80, 120), 4, 2.5),
]


@dataclass
class Sessions:
    """The case that replays recorded agent sessions."""

    through: str
    sessions: list[list[Turn]]
    endpoints: int
    holds: float

    async def run(self, stack: Stack, meet: Meet) -> list[float]:
        size = statistics.mean(statistics.mean(t.read for t in s) for s in self.sessions)
        cache = int(size * self.holds)
        engines = [await stack.engine(Reader, cache=cache) for _ in range(self.endpoints)]
        url = f"{await self._front(stack, engines)}/v1/chat/completions"
        await meet()
        times = await asyncio.gather(
            *(agent(stack, url, f"run{n}", turns) for n, turns in enumerate(self.sessions))
        )
        return [statistics.mean(times), max(times), hit_rate(engines)]

    async def _front(self, stack: Stack, engines: list[Reader]) -> str:
        if self.through == "Crossdock":
            return f"{(await router(stack, engines)).url}/batch"
        if self.through == "no router":
            return engines[0].url
        port = free_port()
        command = smg_command(port, [engine.url for engine in engines], ("--policy", "cache_aware"))
        smg = Process(command, stack.path("log"), HF_HUB_OFFLINE="1")
        smg.spawn()
        stack.cleanup.callback(smg.kill)
        await smg.listening(port)

        async def has_its_workers() -> bool:
            async with stack.session.get(f"http://127.0.0.1:{port}/workers") as response:
                found = (await response.json())["workers"]
            return sum(worker["is_healthy"] for worker in found) == len(engines)

        await until(has_its_workers, 60)
        return f"http://127.0.0.1:{port}"


async def router(stack: Stack, engines: list[Reader], slots: int = SLOTS):
    front = await stack.router_process(policy(pool(*engines, max_concurrency=slots)))
    await until(lambda: all(engine.scrapes for engine in engines))
    return front


def job_of(bodies: list[dict]) -> bytes:
    lines = [{"custom_id": str(n), "body": body} for n, body in enumerate(bodies)]
    return "\n".join(json.dumps(line | {"url": "/v1/chat/completions"}) for line in lines).encode()


@dataclass
class BesideJob:
    """The case that runs agents beside a job."""

    deadline: int

    async def run(self, stack: Stack, meet: Meet) -> list[float]:
        engine = await stack.engine(Reader, cache=10**6)
        front = await router(stack, [engine], slots=16)
        url = f"{front.url}/batch/v1/chat/completions"
        turns = [Turn(0.02, 400 + 20 * n, 380 + 20 * n, 4) for n in range(30)]
        await meet()
        alone = await agent(stack, url, "alone", turns)
        lines = [body_of([], 20 + n % 40, n) for n in range(3000)]
        await front.client.submit_job(job_of(lines), deadline=self.deadline)
        await until(lambda: engine.answered > len(turns) + 32)

        async def job_rate(meanwhile, agents_tokens: int) -> float:
            began, before = time.monotonic(), engine.tokens_written
            await meanwhile
            return (engine.tokens_written - before - agents_tokens) / (time.monotonic() - began)

        undisturbed = await job_rate(asyncio.sleep(5), 0)
        beside = asyncio.create_task(agent(stack, url, "beside", turns))
        rate = await job_rate(beside, sum(turn.written for turn in turns))
        return [alone, beside.result(), rate / undisturbed]


@dataclass
class Documents:
    """The case whose job lines share long documents as prefixes."""

    endpoints: int

    async def run(self, stack: Stack, meet: Meet) -> list[float]:
        documents, questions, tokens = 20, 50, 2000
        engines = [await stack.engine(Reader, cache=4 * tokens) for _ in range(self.endpoints)]
        front = await router(stack, engines)
        texts = [words(tokens, number) for number in range(documents)]
        bodies = [body_of(text, 4, number) for text in texts for number in range(questions)]
        random.Random(0).shuffle(bodies)
        await meet()
        job = await front.client.submit_job(job_of(bodies))
        await front.client.wait_for_job(job.id, timeout=600)
        results = await collect(front.client.results(job.id))
        assert [result["custom_id"] for result in results] == [str(n) for n in range(len(bodies))]
        best = documents * (questions - 1) * tokens / sum(e.tokens_given for e in engines)
        return [hit_rate(engines), best]


def compare_sessions(sessions: list[list[Turn]], rows: list[Row]) -> None:
    cases = [
        Sessions(through, [sessions[n] for n in row.sessions], row.endpoints, row.holds)
        for row in rows
        for through in ("Crossdock", "SMG" if row.endpoints > 1 else "no router")
    ]
    results, table = side_by_side(cases), []
    for row, peer, ours, theirs in zip(rows, cases[1::2], results[::2], results[1::2], strict=True):
        setting = [f"{len(row.sessions)}, {row.label}", f"{row.endpoints} of {row.holds}"]
        times = [f"{ours[n]:.1f} s, {theirs[n]:.1f} s ({ours[n] / theirs[n]:.2f})" for n in (0, 1)]
        table.append([*setting, peer.through, *times, f"{ours[2]:.0%}, {theirs[2]:.0%}"])
    heads = ["sessions", "caches", "beside", "mean run: ours, theirs", "last run ends"]
    print_table([*heads, "cache hits"], table)


def measure(options: argparse.Namespace) -> None:
    if options.what == "beside-job":
        jobs = [BesideJob(86400), BesideJob(220)]  # it needs about 190 s, so one is urgent
        rows = [
            [f"{job.deadline} s", f"{alone:.1f} s", f"{beside / alone:.2f}", f"{kept:.0%}"]
            for job, (alone, beside, kept) in zip(jobs, side_by_side(jobs), strict=True)
        ]
        print_table(["job's deadline", "agent alone", "times that beside it", "job's rate"], rows)
    elif options.what == "documents":
        jobs = [Documents(1), Documents(4)]
        rows = [
            [job.endpoints, f"{hits:.1%}", f"{hits / best:.1%}"]
            for job, (hits, best) in zip(jobs, side_by_side(jobs), strict=True)
        ]
        print_table(["endpoints", "cache hits", "of the best possible"], rows)
    else:
        rows = [ROWS[number - 1] for number in options.rows]
        compare_sessions(read_sessions(options.data, options.turns), rows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=["sessions", "beside-job", "documents"])
    parser.add_argument("data", type=Path, nargs="?", help="holds traces/agent_sessions.csv")
    parser.add_argument("--turns", type=int, default=20, help="the first so many of a session")
    numbers = range(1, len(ROWS) + 1)
    parser.add_argument(
        "--rows", type=int, nargs="+", choices=numbers, default=numbers, help="these run at once"
    )


def main(options: argparse.Namespace) -> None:
    measure(options)
