"""What the gateway costs, beside SMG, LiteLLM and nginx in the same run. Linux, two cores or more.

    python -m benchmarks gateway [http] [chunks] [lines] [agents] [grpc] [streams]
        [endpoints] [startup]

Each contender has the last core to itself. The callers and the fake engine share the first, and
every reply is checked. The peers are installed into .tools/ on first use.
"""

import argparse
import gc
import os
import resource
import sys
import tempfile
from pathlib import Path

import uvloop

from benchmarks.gateway import (
    measure_agents,
    measure_grpc,
    measure_http,
    measure_scale,
    measure_startup,
)
from benchmarks.gateway.contenders import Bench

MEASURES = {
    "http": measure_http.compare,
    "chunks": measure_http.chunks,
    "lines": measure_http.long_lines,
    "agents": measure_agents.compare,
    "grpc": measure_grpc.compare,
    "streams": measure_scale.open_streams,
    "endpoints": measure_scale.many_endpoints,
    "startup": measure_startup.compare,
}


async def run_all(options: argparse.Namespace) -> None:
    measures = [MEASURES[name] for name in options.measures]
    for measure in measures or MEASURES.values():
        with tempfile.TemporaryDirectory() as folder:
            async with Bench(Path(folder), options) as bench:
                await measure(bench)
        print(flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("measures", nargs="*", help=f"any of: {', '.join(MEASURES)}")
    parser.add_argument("--seconds", type=float, default=2, help="of each run")
    parser.add_argument("--rounds", type=int, default=7, help="figures are medians of these")
    parser.add_argument("--without", action="append", default=[], help="a peer to leave out")


def main(options: argparse.Namespace) -> None:
    if unknown := set(options.measures) - MEASURES.keys():
        sys.exit(f"no such measure: {', '.join(sorted(unknown))}")
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    options.core = max(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    gc.set_threshold(50_000)
    uvloop.run(run_all(options))
