"""200 answers under a JSON schema on each worker, beside the same prompts with no schema.

Each free answer is made as long as its bound twin, so both sides do the same steps, in turns.
"""

import argparse
import asyncio
import json
import random
import time

import jsonschema

from benchmarks.report import print_header
from benchmarks.workers.workload import MODEL, story_request
from support.real_engines import start_engine, temporary_stack, worker_command

TURNS, EACH = 8, 25
SCHEMA = {
    "type": "object",
    "properties": {
        "who": {"type": "string"},
        "things": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
        "mood": {"enum": ["happy", "sad", "neutral"]},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "required": ["who", "things", "mood", "stars"],
    "additionalProperties": False,
}
BOUND = {"type": "json_schema", "json_schema": {"name": "note", "schema": SCHEMA}}


async def measure(framework: str, flags: list[str]) -> None:
    async with temporary_stack() as stack:
        worker = await start_engine(stack, worker_command(framework, "--no-prefix-cache", *flags))

        async def ask(body: dict) -> dict:
            async with stack.session.post(f"{worker.url}/v1/chat/completions", json=body) as reply:
                reply.raise_for_status()
                return await reply.json()

        async def timed(bodies: list[dict]) -> tuple[list[dict], float]:
            began = time.monotonic()
            return await asyncio.gather(*map(ask, bodies)), time.monotonic() - began

        chance, valid, cut, seconds = random.Random(0), 0, 0, [0.0, 0.0]
        for turn in range(TURNS):
            notes = (story_request(chance, 1, 0).text.partition(" Write")[0] for _ in range(EACH))
            asked = [
                {
                    "model": MODEL,
                    "messages": [{"role": "user", "content": f"{note} Sum it up as JSON."}],
                    "seed": turn * EACH + number,
                }
                for number, note in enumerate(notes)
            ]
            answers, took = await timed(
                [a | {"response_format": BOUND, "max_tokens": 64} for a in asked]
            )
            seconds[0] += took
            for body, answer in zip(asked, answers, strict=True):
                body |= {"max_tokens": answer["usage"]["completion_tokens"], "ignore_eos": True}
                (choice,) = answer["choices"]
                if choice["finish_reason"] == "length":
                    cut += 1
                else:
                    jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)
                    valid += 1
            seconds[1] += (await timed(asked))[1]
        print(f"| {framework} | {valid} | {cut} | {seconds[1] / seconds[0]:.2f} |", flush=True)


async def compare(flags: list[str]) -> None:
    print_header("worker", "valid", "cut at 64 tokens", "speed against no schema")
    for framework in ("torch", "jax"):
        await measure(framework, flags)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("flags", nargs="*", help="for `crossdock worker`, after --")


def main(options: argparse.Namespace) -> None:
    asyncio.run(compare(options.flags))
