"""Chat calls at a steady random rate, for tests and benchmarks that disturb a router meanwhile."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

import aiohttp

from crossdock import CrossdockError
from support.stack import Front, chat

PROMPT = "one two three four five"


@dataclass
class Calls:
    first_token: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def milliseconds(self, quantile: float) -> float:
        return 1000 * sorted(self.first_token)[int(quantile * len(self.first_token))]

    def __str__(self) -> str:
        return f"{len(self.first_token) + len(self.failures):,} calls, {len(self.failures)} failed"


async def over_http(session: aiohttp.ClientSession, front: Front) -> float:
    """Returns when the first token came. Nothing is retried."""
    body = chat(PROMPT, stream=True)
    async with session.post(f"{front.url}/v1/chat/completions", json=body) as response:
        text, first = await response.content.readany(), time.perf_counter()
        text += await response.content.read()
    if response.status != 200 or b" five" not in text or not text.endswith(b"[DONE]\n\n"):
        raise ValueError(f"{response.status}: {text[-200:]!r}")
    return first


async def over_grpc(front: Front) -> float:
    pieces = [
        (reply.text, time.perf_counter()) async for reply in front.client.stream_generate(PROMPT)
    ]
    if (text := "".join(piece for piece, _ in pieces)) != PROMPT:
        raise ValueError(text)
    return next(at for piece, at in pieces if piece)


@contextlib.asynccontextmanager
async def steady_chat(call: Callable[[], Awaitable[float]], rate: float) -> AsyncIterator[Calls]:
    """Calls start on schedule whatever became of earlier ones, so a stall delays many."""
    calls, chance, running = Calls(), random.Random(0), set()

    async def one() -> None:
        started = time.perf_counter()
        try:
            async with asyncio.timeout(30):
                calls.first_token.append(await call() - started)
        except (aiohttp.ClientError, CrossdockError, TimeoutError, ValueError) as error:
            calls.failures.append(repr(error))

    async def arrive() -> None:
        due = time.perf_counter()
        while True:
            due += chance.expovariate(rate)
            await asyncio.sleep(due - time.perf_counter())
            running.add(task := asyncio.create_task(one()))
            task.add_done_callback(running.discard)

    arrivals = asyncio.create_task(arrive())
    try:
        yield calls
    finally:
        arrivals.cancel()
        await asyncio.gather(*running)
