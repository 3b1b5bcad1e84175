"""The memory that one layer's attention takes in torch's static mode, at Qwen3-8B's sizes.

The same code as on a TPU runs here on the CPU, with no fusion, and torch's profiler counts.
"""

import argparse

from backends.worker.torch_backend.attention.memory import peak_bytes
from benchmarks.report import print_header

CONTEXT, TOKEN_BYTES = 40_960, 2 * 8 * 128 * 2
CASES = {
    "64 rows of 256 tokens": ([256] * 64, 1),
    "63 rows of 256 and one of 40,960": ([256] * 63 + [CONTEXT], 1),
    "64 rows of 40,960": ([CONTEXT] * 64, 1),
    "2,048 prompt tokens, ending at 8,192": ([8192], 2048),
}


def main(options: argparse.Namespace) -> None:
    print_header("step", "rounds", "peak, measured", "rows times the longest, computed")
    for name, (lengths, queries) in CASES.items():
        rounds, peak = peak_bytes(lengths, queries, heads=32, kv_heads=8, size=128)
        padded = len(lengths) * max(lengths) * TOKEN_BYTES
        print(f"| {name} | {rounds} | {peak / 1e9:.2f} GB | {padded / 1e9:.2f} GB |", flush=True)
