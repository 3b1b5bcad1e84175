"""Whether a real engine's greedy answers are the same after cuts, through a real router.

    python -m benchmarks resume-real-engines torch jax llamacpp
    python -m benchmarks resume-real-engines http://127.0.0.1:8000    # an engine that is running

Proxies in front of the engine drop its streams. A line is cut three times, and a
streamed call twice.
"""

import argparse
import asyncio
import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import uvloop
from aiohttp import web

from benchmarks.processes import log_only_errors
from crossdock_router.cli.sample_prompts import BULK_PROMPTS
from support.real_engines import MODEL, llama_command, start_engine, temporary_stack, worker_command
from support.stack import Front, Stack, policy
from support.waiting import free_port

Json = dict[str, Any]

TOKENS = 36
SLOTS = 51
HAS_TEXT = re.compile(rb'"(content|text)":"[^"]')
TOPICS = ("tides", "cranes", "canals", "lighthouses", "ferries", "anchors")
FOREIGN = ("港に船が着きました。", "Корабль пришёл в порт. ", "🚢 ⚓ 🌊 ", "Où est le café ? ")


class Answer(NamedTuple):
    """The parts of an answer that must be the same after a cut."""

    text: str
    finish: str
    usage: tuple[int, int]


def asks() -> list[Json]:
    def chat(text: str, **fields: Any) -> Json:
        return {"messages": [{"role": "user", "content": text}]} | fields

    stops = [". It", ". They", ". The", ".\n\n"]  # of several tokens, so a cut can fall inside
    bodies = [
        *map(chat, BULK_PROMPTS),
        *(chat(f"List five facts about {topic}.") for topic in TOPICS),
        *(chat(f"Write a Python class for {topic}.") for topic in TOPICS),
        *(chat(f"Explain {topic} at length.", stop=stops) for topic in TOPICS),
        *({"prompt": f"The history of {topic} begins", "stop": stops} for topic in TOPICS),
        *(chat(f"Repeat this exactly: {text * 3}") for text in FOREIGN),
        *({"prompt": (text * 3).strip()} for text in FOREIGN),
    ]
    usual = {"model": MODEL, "temperature": 0, "max_tokens": TOKENS}
    return [usual | body | {"user": str(number)} for number, body in enumerate(bodies)]


def path_of(body: Json) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


class Cutter:
    """A proxy on several ports. It knows an answer by its `user`, and drops its first streams."""

    def __init__(self, stack: Stack, engine: str) -> None:
        self._stack, self._engine = stack, engine
        self.cuts_each = 0
        self.cuts: Counter[str] = Counter()

    async def start(self, ports: int) -> list[str]:
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._forward)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        self._stack.cleanup.push_async_callback(runner.cleanup)
        for _ in range(ports):
            await web.TCPSite(runner, "127.0.0.1", free_port()).start()
        return [f"http://{host}:{port}" for host, port in runner.addresses]

    def _events_to_pass(self, body: Json) -> int | None:
        if (user := body.get("user")) is None or self.cuts[user] >= self.cuts_each:
            return None
        luck = random.Random(f"{user} {self.cuts[user]}")
        opening = "messages" in body
        return opening + luck.randint(1, 2 if body.get("stream_interval") else 9)

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        raw = await request.read()
        body = json.loads(raw or "{}")
        headers = {"Content-Type": "application/json", "Connection": "close"}
        async with self._stack.session.request(
            request.method, self._engine + request.path, data=raw, headers=headers
        ) as reply:
            kind = {"Content-Type": reply.content_type}
            if reply.content_type != "text/event-stream":
                return web.Response(status=reply.status, body=await reply.read(), headers=kind)
            response = web.StreamResponse(headers=kind)
            await response.prepare(request)
            left, wrote = self._events_to_pass(body), False
            while event := await reply.content.readuntil(b"\n\n"):
                # A line that is cut before it has any new text uses up one of its attempts.
                if left is not None and left <= 0 and wrote:
                    self.cuts[body["user"]] += 1
                    assert request.transport
                    request.transport.close()
                    break
                await response.write(event)
                wrote |= bool(HAS_TEXT.search(event))
                finished = b'"finish_reason":"' in event
                left = None if left is None or finished else left - 1
            return response


def answer_of(parts: list[Json]) -> Answer:
    choices = [choice for part in parts for choice in part.get("choices") or ()]
    if "usage" not in parts[-1]:
        return Answer(json.dumps(parts[-1]), "error", (0, 0))
    pieces = (choice.get("message") or choice.get("delta") or choice for choice in choices)
    text = "".join(piece.get("content") or piece.get("text") or "" for piece in pieces)
    finish = next(choice["finish_reason"] for choice in choices if choice.get("finish_reason"))
    usage = parts[-1]["usage"]
    return Answer(text, finish, (usage["prompt_tokens"], usage["completion_tokens"]))


async def as_calls(front: Front, bodies: list[Json], stream: bool = False) -> list[list[Json]]:
    async def call(body: Json) -> list[Json]:
        fields = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        raw = (await front.post(body | fields, path_of(body))).content_bytes
        events = [line[6:] for line in raw.splitlines() if line.startswith(b"data: {")]
        return [json.loads(part) for part in events or [raw]]

    return await asyncio.gather(*map(call, bodies))


async def as_lines(front: Front, bodies: list[Json]) -> list[list[Json]]:
    async def job(path: str) -> dict[str, Json]:
        lines = [
            json.dumps({"custom_id": body["user"], "method": "POST", "url": path, "body": body})
            for body in bodies
            if path_of(body) == path
        ]
        job = await front.client.submit_job("\n".join(lines).encode())
        await front.client.wait_for_job(job.id, timeout=900)
        return {
            result["custom_id"]: result["error"] or result["response"]["body"]
            async for result in front.client.results(job.id)
        }

    jobs = await asyncio.gather(*map(job, set(map(path_of, bodies))))
    results = {name: result for each in jobs for name, result in each.items()}
    return [[results[body["user"]]] for body in bodies]


def report(name: str, wanted: list[Answer], runs: list[list[Json]], cuts: int) -> None:
    pairs = list(zip(wanted, map(answer_of, runs), strict=True))
    texts = sum(a[:2] == b[:2] for a, b in pairs)
    usages = sum(a.usage == b.usage for a, b in pairs)
    print(f"  {name}: {cuts} cuts; of {len(pairs)}, same text {texts}, same usage {usages}")
    for number, (a, b) in enumerate(pairs):
        if a != b:
            print(f"    {number}: {tuple(a)}\n    {number}: {tuple(b)}")


def differences(plain: Any, line: Any, place: str = "") -> Iterator[str]:
    if isinstance(plain, dict) and isinstance(line, dict):
        for key in plain.keys() - line.keys():
            yield f"{place}.{key} is only in the call ({json.dumps(plain[key])[:30]})"
        for key in line.keys() - plain.keys():
            yield f"{place}.{key} is only in the line ({json.dumps(line[key])[:30]})"
        for key in (plain.keys() & line.keys()) - {"id", "created"}:
            yield from differences(plain[key], line[key], f"{place}.{key}")
    elif isinstance(plain, list) and isinstance(line, list) and len(plain) == len(line):
        for a, b in zip(plain, line, strict=True):
            yield from differences(a, b, f"{place}[]")
    elif plain != line and not (type(plain) is type(line) is float and abs(plain - line) < 1e-3):
        yield f"{place} differs"


async def compare_keys(front: Front, cutter: Cutter) -> None:
    scores = {"/v1/completions": {"logprobs": 2}}
    bodies = [
        body | scores.get(path_of(body), {"logprobs": True, "top_logprobs": 2})
        for body in (asks()[number] for number in (0, 30, 36, 42, 48))
    ]
    calls = await as_calls(front, bodies)
    for cutter.cuts_each in (0, 3):
        cutter.cuts.clear()
        found: dict[str, set[str]] = {}
        for body, call, line in zip(bodies, calls, await as_lines(front, bodies), strict=True):
            for difference in differences(call[0], line[0]):
                found.setdefault(difference, set()).add(body["user"])
        print(f"  With logprobs, plain calls beside lines cut {cutter.cuts_each} times:")
        for difference, users in sorted(found.items()):
            print(f"    {difference}: {', '.join(sorted(users))}")


async def url_of(stack: Stack, engine: str) -> str:
    if "://" in engine:
        return engine
    if engine == "llamacpp":
        flags = ("--threads", 1, "--parallel", SLOTS, "--ctx-size", 256 * SLOTS)
        command = await llama_command(*flags, "-ctk", "f32", "-ctv", "f32")
    else:
        command = worker_command(engine, "--threads=1", f"--max-batch={SLOTS}")
    return (await start_engine(stack, command, OMP_NUM_THREADS="1")).url


async def measure(engine: str, runs: list[str], every: int) -> None:
    async with temporary_stack() as stack:
        cutter = Cutter(stack, await url_of(stack, engine))
        pool = {"accelerator": "cpu", "endpoints": await cutter.start(3), "max_concurrency": SLOTS}
        front = await stack.router(policy(pool, interactive={"max_wait": "10m"}))
        bodies = asks()[::every]
        print(engine)
        if set(runs) - {"keys"}:
            wanted = list(map(answer_of, await as_calls(front, bodies)))
            assert all(answer.finish != "error" for answer in wanted), wanted
            foreign = sum(not answer.text.isascii() for answer in wanted)
            stopped = sum(answer.finish == "stop" for answer in wanted)
            print(f"  Plain calls: {foreign} are not ASCII, and {stopped} stop before their limit")
        for name, cutter.cuts_each in (("unbroken", 0), ("lines", 3), ("streams", 2)):
            if name in runs:
                cutter.cuts.clear()
                run = (
                    as_calls(front, bodies, True) if name == "streams" else as_lines(front, bodies)
                )
                report(name, wanted, await run, cutter.cuts.total())
        if "keys" in runs:
            await compare_keys(front, cutter)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("engines", nargs="+", help="torch, jax, llamacpp or a URL")
    parser.add_argument("--runs", default="unbroken,lines,streams", help="these, and keys")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth prompt")


def main(options: argparse.Namespace) -> None:
    log_only_errors()
    for name in options.engines:
        uvloop.run(measure(name, options.runs.split(","), options.every))
