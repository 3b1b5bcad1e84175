"""Live: an engine is killed under 100 streams, and endpoints vanish under a job.

The fake engines take 100 ms to a first token and 20 ms for each further one.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import time
from dataclasses import dataclass

from resume_account import (
    PREFILL,
    TOKEN,
    Account,
    Meet,
    MeteredWriter,
    add_trace_arguments,
    features,
    finish_and_check,
    print_table,
    question,
    read_stream,
    reasoning_lines,
    side_by_side,
)

from support.stack import Stack, job_file, policy, pool
from support.waiting import until

STREAMS = 100
ENDPOINTS, SLOTS = 8, 4


@dataclass
class Kill:
    resume: bool

    async def run(self, stack: Stack, meet: Meet) -> list[str]:
        flags = ("--prefill", PREFILL, "--token", TOKEN)
        doomed, spare = [
            await stack.engine_process(*flags, module="support.writer") for _ in range(2)
        ]

        def rules(*engines) -> dict:
            return policy(pool(*engines, max_concurrency=STREAMS, features=features(self.resume)))

        # The spare joins late, so that every stream starts on the engine that is killed.
        front = await stack.router_process(rules(doomed))
        texts = [question("chat", number, 300, 100) for number in range(STREAMS)]
        streams = asyncio.gather(*(read_stream(stack, front, text) for text in texts))

        async def all_run() -> bool:
            return await front.running() == STREAMS

        await until(all_run)
        await front.apply(rules(doomed, spare))
        await asyncio.sleep(2)
        killed = time.monotonic()
        doomed.kill()
        whole = [times for times in await streams if times]
        if not all(times[0] < killed < times[-1] for times in whole):
            raise RuntimeError("The kill missed a stream.")
        pauses = [max(b - a for a, b in itertools.pairwise(times)) for times in whole]
        cells = [f"{pick(pauses):.2f} s" if pauses else "" for pick in (statistics.median, max)]
        return [f"{len(whole)} of {STREAMS}", *cells]


@dataclass
class Vanish:
    resume: bool
    lines: list[str]
    seconds: float

    async def run(self, stack: Stack, meet: Meet) -> list[str]:
        account, losses = Account(), []
        engines = [await stack.engine(MeteredWriter, account=account) for _ in range(ENDPOINTS)]
        rules = policy(pool(*engines, max_concurrency=SLOTS, features=features(self.resume)))
        front = await stack.router_process(rules)
        line = PREFILL + TOKEN * statistics.mean(int(text.split()[1]) for text in self.lines)
        job = await front.client.submit_job(job_file(self.lines))
        start = time.monotonic()
        end = start + self.seconds

        async def come_and_go(engine: MeteredWriter, at: float) -> None:
            while at < end:
                await asyncio.sleep(at - time.monotonic())
                losses.append(engine.running)
                await engine.stop()
                await asyncio.sleep(1)
                await engine.start()
                at += 10 * line

        chance = random.Random(3)
        firsts = [start + 10 * line * (n + chance.random()) / ENDPOINTS for n in range(ENDPOINTS)]
        await asyncio.gather(asyncio.sleep(self.seconds), *map(come_and_go, engines, firsts))
        await finish_and_check(front, job.id, self.lines, engines)
        kept = account.tokens_kept(start, end)
        return [f"{line:.1f} s", str(len(losses)), str(sum(losses)), f"{kept:.1%}"]


def main(options: argparse.Namespace) -> None:
    names = {"on": True, "off": False}
    if options.measure == "kill":
        head = ["whole answers", "median pause", "longest pause"]
        results = [side_by_side([Kill(resume)])[0] for resume in names.values()]
    else:
        head = ["mean line", "endpoints lost", "lines cut", "tokens kept"]
        lines = reasoning_lines(options, 1.2 * ENDPOINTS * SLOTS * options.seconds / TOKEN)
        results = side_by_side([Vanish(on, lines, options.seconds) for on in names.values()])
    print_table(["resuming", *head], ([n, *r] for n, r in zip(names, results, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    measures = parser.add_subparsers(dest="measure", required=True)
    measures.add_parser("kill")
    vanish = measures.add_parser("vanish")
    add_trace_arguments(vanish, scale=10)
    vanish.add_argument("--seconds", type=float, default=65)
    main(parser.parse_args())
