"""Injects faults while jobs run, and checks every input line against every result.

python benchmarks/chaos.py [--faults 200] [--seed 1] [--keep FOLDER]
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import uvloop

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.chaos.run import run_chaos
from support.stack import Stack


async def main(faults: int, seed: int, folder: Path) -> bool:
    started = time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)

    def say(text: str) -> None:
        print(f"{time.monotonic() - started:6.1f} s {text}", file=sys.stderr, flush=True)

    async with Stack(folder) as stack:
        outcome = await run_chaos(stack, seed, faults, say)
    checker = outcome.checker
    print(f"{outcome.faults.total()} faults in {time.monotonic() - started:.0f} s, seed {seed}")
    for kind, count in outcome.faults.most_common():
        print(f"  {count:3} {kind}")
    print(f"{len(checker.jobs)} jobs: {dict(Counter(job.final_status for job in checker.jobs))}")
    lines = sum(len(job.prompts) for job in checker.jobs)
    poison = sum(p.startswith("poison") for job in checker.jobs for p in job.prompts.values())
    ran = sum('"response":null' not in line for job in checker.jobs for line in job.read.values())
    print(f"{lines:,} lines, {poison:,} of them poison; {ran:,} ran before their job ended")
    print(f"{checker.resumed():,} lines were resumed")
    print(f"results were read again {checker.rereads:,} times")
    print(f"violations: {checker.counts()}; crashes: {len(outcome.crashes)}")
    for problem in [*sorted(checker.violations)[:20], *list(dict.fromkeys(outcome.crashes))[:10]]:
        print(problem)
    return not (checker.violations or outcome.crashes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a new folder, to keep the logs and blobs in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not uvloop.run(main(options.faults, options.seed, options.keep or Path(scratch))))
