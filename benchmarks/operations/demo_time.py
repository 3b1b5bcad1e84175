"""How long `make demo` takes once its packages and model are cached. The target is two minutes."""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path


def main(options: argparse.Namespace) -> None:
    make = ["make", "-C", Path(__file__).parents[2], "demo"]
    subprocess.run(make, check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as programs:
        for cache in ("empty", "filled"):
            started = time.monotonic()
            variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": programs}
            subprocess.run(make, check=True, capture_output=True, env=variables)
            seconds = time.monotonic() - started
            print(
                f"With JAX's compilation cache {cache}: {seconds:.0f} s on {os.cpu_count()} cores."
            )
