"""How soon a fault on one replica shows on another's dashboard, in Chromium."""

import argparse
from pathlib import Path

import uvloop

from benchmarks.report import print_header, print_row
from support.browser import browser_page
from support.chaos.visible_faults import FAULTS, Scene
from support.real_engines import temporary_stack


async def measure(faults: list[str], screenshots: Path | None) -> None:
    print_header("fault", "the other replica's page shows it")
    async with browser_page() as page:
        for fault in faults:
            async with temporary_stack() as stack:
                seconds = await (await Scene().start(stack)).seconds_until_shown(page, fault)
                print_row(fault, f"{seconds:.1f} s")
                if screenshots:
                    await page.screenshot(path=screenshots / f"{fault}.png")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--screenshots", type=Path, help="A folder for a picture of each state.")
    parser.add_argument("--fault", choices=FAULTS, action="append")


def main(options: argparse.Namespace) -> None:
    uvloop.run(measure(options.fault or list(FAULTS), options.screenshots))
