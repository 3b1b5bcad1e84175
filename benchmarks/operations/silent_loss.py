"""How soon work leaves an engine that goes silent, and how soon the dashboard says so.

Each way runs in a network namespace of its own, with 8 streams, 8 lines and two replicas.
It needs unshare, iproute2 and Chromium.
"""

import argparse
import asyncio
from pathlib import Path

from benchmarks.report import print_header, print_row
from support.chaos.silent_loss import WAYS, lose


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--screenshots", type=Path, help="A folder for a picture of each state.")
    parser.add_argument("--way", choices=WAYS, action="append")


def main(options: argparse.Namespace) -> None:
    print_header("the engine", "all work runs elsewhere", "the page shows it", "wrong answers")
    for way in options.way or WAYS:
        picture = options.screenshots and options.screenshots.resolve() / f"{way}.png"
        result = asyncio.run(lose(way, str(picture or "")))
        shown = f"{result['shown_after']:.1f} s" if result["shown_after"] else "nothing to show"
        print_row(way, f"{result['moved_after']:.1f} s", shown, result["wrong_answers"])
