"""What the gateway costs, beside SMG, LiteLLM and nginx in the same run. Linux, two cores or more.

    python benchmarks/gateway [http] [lines] [agents] [grpc] [streams] [endpoints] [startup]
    python benchmarks/gateway --against OTHER_CHECKOUT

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

sys.path.append(str(Path(__file__).parents[2] / "tests"))

import measure_against
import measure_agents
import measure_grpc
import measure_http
import measure_scale
import measure_startup
from contenders import Bench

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


async def main(options: argparse.Namespace) -> None:
    measures = [MEASURES[name] for name in options.measures]
    if options.against:
        measures += [measure_http.short_lines, measure_against.compare]
    for measure in measures or MEASURES.values():
        with tempfile.TemporaryDirectory() as folder:
            async with Bench(Path(folder), options) as bench:
                await measure(bench)
        print(flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measures", nargs="*", help=f"any of: {', '.join(MEASURES)}")
    parser.add_argument("--seconds", type=float, default=2, help="of each run")
    parser.add_argument("--rounds", type=int, default=7, help="figures are medians of these")
    parser.add_argument("--without", action="append", default=[], help="a peer to leave out")
    parser.add_argument("--against", type=Path, help="another checkout, to compare routers with")
    parser.add_argument(
        "--mixed", action="store_true", help="with it: use a mixed fleet's keys here"
    )
    arguments = parser.parse_args()
    if arguments.against:
        arguments.against = arguments.against.resolve()
        if not (arguments.against / "router" / "crossdock_router").is_dir():
            parser.error(f"{arguments.against} is not a checkout of Crossdock")
    if unknown := set(arguments.measures) - MEASURES.keys():
        parser.error(f"no such measure: {', '.join(sorted(unknown))}")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    arguments.core = max(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    gc.set_threshold(50_000)
    uvloop.run(main(arguments))
