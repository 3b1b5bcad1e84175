"""This checkout's router beside another's: the ratio of their CPU per request and per chunk."""

import math
import statistics

from callers import call_over_http
from contenders import Bench, Contender

_CHUNKS = 100
_TURN_SECONDS = 0.25
# Two processes of the same code can differ by a few percent, so each side has several.
_PAIRS = 3


async def compare(bench: Bench) -> None:
    pairs = [
        (await bench.crossdock(mixed=bench.mixed), await bench.crossdock(checkout=bench.against))
        for _ in range(_PAIRS)
    ]
    bench.engine.pace = 0.004

    async def cost(router: Contender, tokens: int = 0, alike: bool = False) -> float:
        calls = call_over_http(router.port, _TURN_SECONDS, tokens=tokens, alike=alike)
        return await router.microseconds_each(calls, tokens or 1)

    print(f"| CPU per | this checkout | {bench.against.name} | ratio | 95% interval |")
    print("|---|---|---|---|---|")
    for name, options in {
        "request, rules evaluated": {},
        "request, verdict remembered": {"alike": True},
        "chunk": {"tokens": _CHUNKS},
    }.items():
        turns = []
        for turn in range(bench.rounds * _PAIRS * 2):
            ours, theirs = pairs[turn // 2 % _PAIRS]
            order = (ours, theirs) if turn % 2 else (theirs, ours)
            costs = {router: await cost(router, **options) for router in order}
            turns.append((costs[ours], costs[theirs]))
        each = " | ".join(f"{statistics.median(side):.1f} µs" for side in zip(*turns, strict=True))
        ratios = sorted(ours / theirs for ours, theirs in turns)
        # The interval of a median, by ranks, which one disturbed turn cannot move far.
        rank = max(0, math.floor(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios))))
        interval = f"{ratios[rank]:.3f} to {ratios[-1 - rank]:.3f}"
        print(f"| {name} | {each} | {statistics.median(ratios):.3f} | {interval} |", flush=True)
