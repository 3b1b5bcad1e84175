"""Live: reasoning lines backfill a fake engine with 32 slots, under 28 chat calls every 4 s.

The engine takes 100 ms to a first token and 20 ms for each further one. For each `--cache`, another
also takes 1 ms for each prompt token that it has not cached. A burst of chat fills 4,000 tokens.
"""

import argparse

from benchmarks.report import print_table
from benchmarks.scheduling.metered import (
    TOKEN,
    Backfill,
    add_trace_arguments,
    first_token_cell,
    reasoning_lines,
)
from benchmarks.scheduling.parallel import side_by_side

SLOTS, CALLS, EVERY = 32, 28, 4


def measure(options: argparse.Namespace) -> None:
    # Long lines that are still running hold tokens that the window never reaches.
    lines = reasoning_lines(options, 1.2 * SLOTS * (options.bursts + 2) * EVERY / TOKEN)
    charged = [{"chat_prompt": 100, "read": 0.001, "cache": size} for size in options.cache]
    cases = [
        Backfill(SLOTS, CALLS, EVERY, options.bursts, lines, not options.without_resume, **engine)
        for engine in ({}, *charged)
    ]
    head = ["prefill", "first token, times idle", "lines' tokens kept"]
    head += ["engine time for work done once", "slot time kept", "cached when resumed"]
    rows = (
        [
            f"by the token, cache of {case.cache:,}" if case.read else "flat",
            first_token_cell(figures),
            *(
                "" if figures[name] is None else f"{figures[name]:.1%}"
                for name in ("tokens", "of_used", "of_slots", "cached")
            ),
        ]
        for case, figures in zip(cases, side_by_side(cases), strict=True)
    )
    print_table(head, rows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace_arguments(parser, scale=4)
    parser.add_argument("--bursts", type=int, default=10)
    parser.add_argument("--cache", type=int, nargs="*", default=[16384, 4096], help="in tokens")
    parser.add_argument("--without-resume", action="store_true", help="`features: [-resume]`")


def main(options: argparse.Namespace) -> None:
    measure(options)
