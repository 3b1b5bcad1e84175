"""Starts inference servers on loopback, and times streamed chat calls to them."""

import asyncio
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp
from worker_workload import Request


@dataclass
class Answer:
    sent: float = field(default_factory=time.perf_counter)
    chunk_times: list[float] = field(default_factory=list)
    tokens: int = 0


def worker_command(framework: str, model: str, dtype: str) -> list[str]:
    options = ["--framework", framework, "--model", model, "--dtype", dtype]
    return [sys.executable, "-m", "crossdock_router", "worker", *options, "--http=127.0.0.1:{port}"]


@asynccontextmanager
async def server(command: list[str]) -> AsyncIterator[aiohttp.ClientSession]:
    """Runs a command that has `{port}` in it, and gives a client once `/health` answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        arguments = [part.replace("{port}", str(port)) for part in command]
        process = subprocess.Popen(arguments, stdout=log, stderr=log)
        try:
            async with aiohttp.ClientSession(
                f"http://127.0.0.1:{port}",
                timeout=aiohttp.ClientTimeout(total=900),
                connector=aiohttp.TCPConnector(force_close=True),
            ) as client:
                while not await _healthy(client):
                    if process.poll() is not None:
                        log.seek(0)
                        raise SystemExit(f"{command[0]} ended:\n{log.read()[-2000:]}")
                    await asyncio.sleep(0.2)
                yield client
        finally:
            process.kill()
            process.wait()


async def _healthy(client: aiohttp.ClientSession) -> bool:
    with suppress(aiohttp.ClientError):
        async with client.get("/health") as reply:
            return reply.ok
    return False


async def chat(
    client: aiohttp.ClientSession, model: str, request: Request, answer: Answer, **extra: object
) -> Answer:
    """Fills in `answer` as the stream arrives."""
    body = {
        "model": model,
        "messages": request.messages,
        "max_tokens": request.max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with client.post("/v1/chat/completions", json=body | extra) as reply:
        reply.raise_for_status()
        async for line in reply.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if event.get("choices"):
                    answer.chunk_times.append(time.perf_counter())
                if event.get("usage"):
                    answer.tokens = event["usage"]["completion_tokens"]
    if not 0 < answer.tokens <= request.max_tokens:
        raise SystemExit(f"An answer had {answer.tokens} tokens of {request.max_tokens} allowed.")
    return answer
