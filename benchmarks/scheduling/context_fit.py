"""Live: a job whose lines straddle a small pool's context. How many are first tried in vain?

The fake engines count with SmolLM2's tokenizer and refuse as vLLM does. Lines are cut from this
project's own pages and code, from digits, and from Greek words, so the estimate is wrong in turn.
"""

import argparse
import asyncio
import random
import tempfile
from pathlib import Path

from aiohttp import web
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from support.engine import Engine, is_test, prompt_of
from support.stack import Stack, job_file, policy, pool

ROOT = Path(__file__).parents[2]
SMALL, LARGE, LINES, MAX_TOKENS = 2048, 8192, 1000, 64
TOKENIZER = Tokenizer.from_file(
    hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
)


class Counting(Engine):
    """A fake engine that counts real tokens, and refuses a prompt beyond its context."""

    async def answer(self, request, body):
        tokens = 1 if is_test(request) else self.counts[prompt_of(body)]
        if tokens + MAX_TOKENS > self.context:
            self.refused += 1
            error = {"message": f"This model's maximum context length is {self.context} tokens."}
            return web.json_response({"error": error}, status=400)
        await asyncio.sleep(0.1)
        choice = {"index": 0, "message": {"content": "ok"}, "finish_reason": "stop"}
        usage = {"prompt_tokens": tokens, "completion_tokens": 1}
        return web.json_response({"choices": [choice], "usage": usage})


def texts(draw: random.Random) -> dict[str, str]:
    return {
        "prose": "".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md"))),
        "code": "".join(path.read_text() for path in sorted(ROOT.glob("policies/**/*.py"))),
        "digits": " ".join(str(draw.randrange(10**6)) for _ in range(20_000)),
        "Greek": " ".join(draw.choices(["λιμάνι", "πλοίο", "θάλασσα", "και", "φορτίο"], k=20_000)),
    }


def cut(sources: list[list[int]], draw: random.Random) -> str:
    """From half of the small context to one and a half times it."""
    ids, length = draw.choice(sources), draw.randint(SMALL // 2, SMALL * 3 // 2)
    start = draw.randrange(len(ids) - length)
    return TOKENIZER.decode(ids[start : start + length])


async def measure(name: str, prompts: list[str]) -> None:
    counts = {prompt: len(TOKENIZER.encode(prompt)) for prompt in prompts}
    with tempfile.TemporaryDirectory() as folder:
        async with Stack(Path(folder)) as stack:
            engines = [await stack.engine(Counting, context=size) for size in (LARGE, SMALL)]
            for engine in engines:
                engine.counts, engine.refused = counts, 0
            pools = [pool(e, context=e.context, max_concurrency=32) for e in engines]
            front = await stack.router(policy(*pools, batch={"backfill": ["gpu"]}))
            job, _ = await front.run_job(job_file(prompts, max_tokens=MAX_TOKENS))
    fit = sum(counts[prompt] + MAX_TOKENS <= SMALL for prompt in prompts)
    vain, small = engines[1].refused / LINES, job.lines_by_pool["tpu"] / fit
    print(f"| {name} | {job.completed} of {LINES} | {vain:.1%} | {small:.0%} |")


async def compare() -> None:
    draw = random.Random(1)
    sources = {name: [TOKENIZER.encode(text).ids] for name, text in texts(draw).items()}
    sources["all four, mixed"] = [ids for (ids,) in sources.values()]
    print("| text | succeed | first tried in vain | of those that fit the small pool, ran there |")
    for name, ids in sources.items():
        await measure(name, [cut(ids, draw) for _ in range(LINES)])


def main(options: argparse.Namespace) -> None:
    asyncio.run(compare())
