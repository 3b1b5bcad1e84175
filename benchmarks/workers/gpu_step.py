"""With no GPU: the device operations of a decode step, and the keys and values that it loads.

Triton's interpreter runs the torch worker's fused path. Sampling is not counted.
"""

import argparse
import json

from benchmarks.report import print_table
from support.triton_kernels import run_with_triton

_COUNT = "import json, support.triton_kernels as t; print(json.dumps(t.decode_step_counts()))"


def main(options: argparse.Namespace) -> None:
    operations, loads = json.loads(run_with_triton("-c", _COUNT, interprets=True))
    rows = [*operations.items(), ("all operations of 32 layers", sum(operations.values()))]
    print_table(["measure", "count"], [*rows, ("KV bytes loaded, over their size", loads)])
