"""Whether healthy engines are left to finish 60 s prefills and ten-minute unstreamed answers.

Each engine runs one request at a time, so the router's probe request waits behind the work. An
idle spill pool stands by, to which the router would move work that it took for lost.
"""

import argparse
import asyncio

import aiohttp
import structlog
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


async def is_left_alone(stack: Stack, seconds: float, body: dict) -> bool:
    busy, spare = await stack.engine(OneAtATime, slots=1), await stack.engine()
    busy.seconds, redis = seconds, await stack.redis()
    rules = policy(pool(busy), spare, interactive={"spill": ["tpu"]})
    front, _ = [await stack.router(rules, redis) for _ in range(2)]
    await front.post(chat("a fast prompt", stream=True))
    forever = aiohttp.ClientTimeout(total=None)
    reply = await front.request("POST", "/v1/chat/completions", json=body, timeout=forever)
    return reply.status == 200 and len(busy.seen) == 2 and not spare.seen


async def run(name: str, seconds: float, body: dict) -> list[object]:
    async with temporary_stack() as stack:
        is_whole = await is_left_alone(stack, seconds, body)
    return [name, f"{seconds} s", "finished where it began" if is_whole else "CUT"]


async def measure() -> None:
    prompt = "the " * PROMPT_TOKENS
    cases = [
        ("a streamed prefill", PREFILL_SECONDS, chat(prompt, stream=True, max_tokens=5)),
        ("an unstreamed prefill", PREFILL_SECONDS, chat(prompt, max_tokens=5)),
        ("an unstreamed answer", ANSWER_SECONDS, chat("a " * 100, max_tokens=ANSWER_TOKENS)),
        ("the same with no max_tokens", ANSWER_SECONDS, chat("a " * 100)),
    ]
    rows = await asyncio.gather(*(run(*case) for case in cases))
    print_table(["work", "takes", "result"], rows)


def main(options: argparse.Namespace) -> None:
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    uvloop.run(measure())
