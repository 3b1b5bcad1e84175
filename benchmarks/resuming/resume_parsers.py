"""Whether answers survive a cut at every event, under each kind of parser in real vLLM.

    VLLM_SERVE="vllm serve" VLLM_PYTHON=python python -m benchmarks resume-parsers [PARSERS...]

A tiny model gives fixed answers through vLLM's own parsers, a proxy cuts them, and a real router
carries on. gpt-oss runs on scripted tokens, with the Python in VLLM_PYTHON. "worker" is our torch
worker, which needs neither variable.

An answer differs if the caller gets a 200 with anything but the engine's own answer, or the start
of that and then an error event. The share that resumed leaves out the cuts that came after the
last token or before the first, which for a stream is the first that the caller gets. A call that
the router sends whole has no events, and so no cuts.
"""

import argparse
import sys

import uvloop

from benchmarks.processes import log_only_errors
from benchmarks.report import print_header, print_row
from support.cut_answers import Outcome, Trial, cases_for, cut_everywhere, faults, resumed_share
from support.parsers import PARSERS, Parsers, start_parsing_engine
from support.real_engines import temporary_stack

COUNTED = (Outcome.RESTARTED, Outcome.ERROR_EVENT, Outcome.FAILED)
COLUMNS = ("parsers", "token API", "streamed", "cuts", "differ", "resumed", *COUNTED)


async def measure(parsers: Parsers, endpoints: int) -> list[Trial]:
    cases, trials = cases_for(parsers), []
    async with temporary_stack() as stack:
        engine = await start_parsing_engine(stack, parsers, cases)
        for token_api in (True, False):
            trials += await cut_everywhere(
                stack, engine.url, parsers.dialect, cases, token_api=token_api, endpoints=endpoints
            )
    return trials


def print_rows(name: str, trials: list[Trial]) -> None:
    for token_api in (True, False):
        for stream in (True, False):
            own = [t for t in trials if (t.token_api, t.stream) == (token_api, stream)]
            outcomes, share = [trial.outcome for trial in own], resumed_share(own)
            print_row(
                name,
                *("yes" if flag else "no" for flag in (token_api, stream)),
                len(own) - outcomes.count(Outcome.UNCUT),
                len(faults(own)) - outcomes.count(Outcome.FAILED),
                "" if share is None else f"{share:.0%}",
                *map(outcomes.count, COUNTED),
            )


async def compare(options: argparse.Namespace) -> int:
    if unknown := set(options.parsers) - set(PARSERS):
        sys.exit(f"{', '.join(sorted(unknown))} is not one of {', '.join(PARSERS)}")
    log_only_errors()
    print_header(*COLUMNS)
    notes, all_trials = [], []
    listed = COUNTED if options.verbose else ()
    for name in options.parsers or PARSERS:
        if not PARSERS[name].is_available:
            notes.append(f"{name}: skipped, since {PARSERS[name].variable} is not set.")
            continue
        trials = await measure(PARSERS[name], options.endpoints)
        print_rows(name, trials)
        all_trials += trials
        notes += [f"{name}: {trial}" for trial in trials if trial.fault or trial.outcome in listed]
    print_rows("all", all_trials)
    print("", *notes, sep="\n")
    return 1 if faults(all_trials) else 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("parsers", nargs="*", help=f"of {', '.join(PARSERS)}; by default all")
    parser.add_argument("--endpoints", type=int, default=2, help="proxies in the router's pool")
    parser.add_argument("--verbose", action="store_true", help="also list each cut not resumed")


def main(options: argparse.Namespace) -> None:
    sys.exit(uvloop.run(compare(options)))
