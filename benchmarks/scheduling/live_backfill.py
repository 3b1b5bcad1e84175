"""Live: bursts of chat and a flood of job lines, through a router, on a fake engine with 64 slots.

The engine takes 100 ms to a first token and 20 ms for each further one. It keeps its own account of
slot time, so the router does not mark its own work. Idle slots, the prefill of a resumed line and
tokens that are written again are not kept. The cases are those of sim-backfill.
"""

import argparse
import random

from benchmarks.report import print_table
from benchmarks.scheduling.metered import TOKEN, Backfill, first_token_cell, question
from benchmarks.scheduling.parallel import side_by_side

SLOTS = 64
BURST_EVERY = 5
ROWS = {
    "long": [(32, 200), (56, 200)],
    "short": [(16, 50), (32, 50), (56, 50)],
}


def case(calls: int, tokens: int, resume: bool, bursts: int) -> Backfill:
    chance, count = random.Random(2), SLOTS * (bursts + 2) * BURST_EVERY / TOKEN / tokens
    lengths = [chance.randint(tokens // 2, tokens * 3 // 2) for _ in range(int(count))]
    lines = [question("line", number, length) for number, length in enumerate(lengths)]
    return Backfill(SLOTS, calls, BURST_EVERY, bursts, lines, resume)


def measure(rows: str, bursts: int, without_resume: bool) -> None:
    results = side_by_side([case(*row, not without_resume, bursts) for row in ROWS[rows]])
    print_table(
        ["calls in a burst", "tokens a line", "first token, times idle", "slot time kept"],
        (
            [*row, first_token_cell(figures), f"{figures['of_slots']:.1%}"]
            for row, figures in zip(ROWS[rows], results, strict=True)
        ),
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rows", nargs="?", choices=ROWS, default="long")
    parser.add_argument("--bursts", type=int, default=8)
    parser.add_argument("--without-resume", action="store_true", help="`features: [-resume]`")


def main(options: argparse.Namespace) -> None:
    measure(**vars(options))
