"""Times streamed chat calls to a server."""

import json
import time
from dataclasses import dataclass

import aiohttp

from benchmarks.workers.workload import MODEL, Request


@dataclass(frozen=True)
class Answer:
    """The timings and token counts of one streamed call."""

    sent: float
    first_token_at: float
    ended: float
    prompt_tokens: int
    tokens: int


async def chat(session: aiohttp.ClientSession, url: str, request: Request, **extra) -> Answer:
    body = {
        "model": MODEL,
        "messages": request.messages,
        "max_tokens": request.max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    sent, first_token_at, usage = time.perf_counter(), None, None
    # A server may close a connection that rested while the other contenders ran.
    headers = {"connection": "close"}
    async with session.post(
        f"{url}/v1/chat/completions", json=body | extra, headers=headers
    ) as reply:
        reply.raise_for_status()
        async for line in reply.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if any(choice["delta"].get("content") for choice in event["choices"]):
                    first_token_at = first_token_at or time.perf_counter()
                usage = event.get("usage") or usage
    if not (first_token_at and usage and usage["completion_tokens"] <= request.max_tokens):
        raise SystemExit(f"{url} gave an empty, unfinished or overlong answer; usage: {usage}")
    ended = time.perf_counter()
    return Answer(sent, first_token_at, ended, usage["prompt_tokens"], usage["completion_tokens"])
