"""How long `policy apply` takes to reach every replica."""

import argparse
import asyncio
import random
import statistics
import time

import uvloop

from support.real_engines import temporary_stack
from support.stack import Stack, policy
from support.waiting import until

REPLICAS, EDITS = 3, 30


async def measure(stack: Stack) -> list[float]:
    rules, redis = policy(await stack.engine()), await stack.redis()
    path = stack.write_policy(rules)
    fronts = [await stack.router_process(path, redis=redis) for _ in range(REPLICAS)]
    chance, took = random.Random(0), []
    for edit in range(EDITS):
        await asyncio.sleep(chance.random())  # so that edits fall anywhere between heartbeats
        alias, started = f"alias-{edit}", time.monotonic()
        await chance.choice(fronts).apply(rules | {"aliases": {alias: "parrot"}})
        for front in fronts:

            async def serves_alias(front=front, alias=alias) -> bool:
                return (await front.request("GET", f"/v1/models/{alias}")).status == 200

            await until(serves_alias)
        took.append(time.monotonic() - started)
    return took


async def compare() -> None:
    async with temporary_stack() as stack:
        took = await measure(stack)
    middle, most = statistics.median(took), max(took)
    print(f"{EDITS} edits, {REPLICAS} replicas: median {middle:.2f} s, slowest {most:.2f} s.")


def main(options: argparse.Namespace) -> None:
    uvloop.run(compare())
