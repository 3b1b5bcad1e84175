"""Whether healthy engines are left to finish 60 s prefills and ten-minute unstreamed answers.

Each engine runs one request at a time, so the router's probe request waits behind the work. An
idle spill pool stands by, to which the router would move work that it took for lost.
"""

import argparse
import asyncio

import aiohttp
import uvloop

from benchmarks.report import print_table
from support.engine import Engine, is_test, prompt_of
from support.real_engines import temporary_stack
from support.stack import Stack, chat, policy, pool

PREFILL_SECONDS, PROMPT_TOKENS = 60, 100_000
ANSWER_SECONDS, ANSWER_TOKENS = 595, 20_000


class OneAtATime(Engine):
    """Takes `seconds` over a long prompt, and no time over a short one."""

    seconds = 0.0

    async def answer(self, request, body):
        if not is_test(request) and len(prompt_of(body)) > 100:
            await asyncio.sleep(self.seconds)
        return await super().answer(request, body)


async def run(stack: Stack, name: str, seconds: float, path: str, body: dict) -> list[object]:
    busy, spare = await stack.engine(OneAtATime, slots=1), await stack.engine()
    busy.seconds, redis = seconds, await stack.redis()
    rules = policy(pool(busy), spare, interactive={"spill": ["tpu"]})
    front, _ = [await stack.router(rules, redis) for _ in range(2)]
    await front.post(chat("a fast prompt", stream=True))
    forever = aiohttp.ClientTimeout(total=None)
    reply = await front.request("POST", path, json=body, timeout=forever)
    is_whole = reply.status == 200 and len(busy.seen) == 2 and not spare.seen
    return [name, f"{seconds} s", "finished where it began" if is_whole else "CUT"]


async def measure() -> None:
    prompt, path = "the " * PROMPT_TOKENS, "/v1/chat/completions"
    cases = [
        ("a streamed prefill", PREFILL_SECONDS, chat(prompt, stream=True, max_tokens=5)),
        ("an unstreamed prefill", PREFILL_SECONDS, chat(prompt, max_tokens=5)),
        ("an unstreamed answer", ANSWER_SECONDS, chat("a " * 100, max_tokens=ANSWER_TOKENS)),
        ("the same with no max_tokens", ANSWER_SECONDS, chat("a " * 100)),
    ]
    async with temporary_stack() as stack:
        rows = await asyncio.gather(*(run(stack, *case[:2], path, case[2]) for case in cases))
    print_table(["work", "takes", "result"], rows)


def main(options: argparse.Namespace) -> None:
    uvloop.run(measure())
