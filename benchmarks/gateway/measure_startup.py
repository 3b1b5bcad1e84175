"""How long the command line and the client take to start."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gateway.contenders import Bench

_COMMANDS = {
    "import grpc, pydantic": [sys.executable, "-c", "import grpc, pydantic"],
    "crossdock --help": [Path(sys.executable).with_name("crossdock"), "--help"],
    "import crossdock": [sys.executable, "-c", "import crossdock"],
    "from crossdock import Client": [sys.executable, "-c", "from crossdock import Client"],
}


async def compare(bench: Bench) -> None:
    times: dict[str, list[float]] = {name: [] for name in _COMMANDS}
    for _ in range(bench.rounds * 5):
        for name, command in _COMMANDS.items():
            started = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            times[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in medians.items():
        ratio = seconds / medians["import grpc, pydantic"]
        print(f"{name}: {seconds * 1000:.0f} ms, {ratio:.2f} times the first.")
