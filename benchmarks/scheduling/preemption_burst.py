"""Live: chat's p95 TTFT when 28 calls arrive at once and preempt 28 lines, in five runs.

The fake engine has 32 slots, a TTFT of 50 ms and 20 ms for each further token.
"""

import argparse

from benchmarks.report import print_table
from benchmarks.scheduling.metered import Backfill, first_token_cell, question
from benchmarks.scheduling.parallel import side_by_side


def main(options: argparse.Namespace) -> None:
    lines = [question("line", number, 300) for number in range(200)]
    case = Backfill(32, 28, 3, 5, lines, resume=True, prefill=0.05, spread=0)
    runs = [side_by_side([case])[0] for _ in range(5)]
    print_table(["run", "TTFT, times idle"], enumerate(map(first_token_cell, runs), 1))
