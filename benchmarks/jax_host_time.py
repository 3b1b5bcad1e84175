"""What a JAX decode step of 64 rows and 152,000 tokens costs the host, beside another checkout.

    python benchmarks/jax_host_time.py OTHER_CHECKOUT

Host time is the CPU time of the batching thread. XLA's programs run on other threads, which stand
for the device here. The whole process's CPU time shows what has only moved to them.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
ROWS, VOCABULARY, STEPS = 64, 152_000, 8
FEATURES = {
    "greedy": ({"temperature": 0}, None),
    "temperature": ({}, None),
    "top_p, a penalty and 5 alternatives": ({"top_p": 0.9, "frequency_penalty": 0.5}, 5),
}


def save_model(folder: str) -> None:
    """Thin, so that little but the vocabulary counts. Its logits are as peaked as a real one's."""
    from transformers import LlamaConfig, LlamaForCausalLM, set_seed

    set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=4, initializer_range=0.5, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)


def serve_turns(folder: str) -> None:
    """Measures the features named on each line of input, with whichever checkout is on the path."""
    import jax
    import numpy as np

    sys.path.append(str(ROOT / "tests"))
    from backends.worker.jax_backend.counting import compiled_calls
    from crossdock_backends.worker.checkpoint import Checkpoint
    from crossdock_backends.worker.generator import Generator
    from crossdock_backends.worker.loading import open_backend
    from crossdock_backends.worker.sampling import Sampler, Sampling
    from crossdock_backends.worker.sequence import Sequence
    from crossdock_backends.worker.settings import Settings
    from crossdock_backends.worker.text_stream import TextStream

    settings = Settings("jax", folder, "cpu", max_batch=ROWS, step_tokens=ROWS, max_model_len=1024)
    generator = Generator(open_backend(settings).decoder(Checkpoint(Path(folder))))
    copied, to_host = [], np.asarray

    def counted(array, *more, **options):
        copied.append(array.nbytes if isinstance(array, jax.Array) else 0)
        return to_host(array, *more, **options)

    def steps() -> None:
        for _ in range(STEPS):
            assert len(generator.step(lambda priority: False)) == ROWS

    np.asarray = counted
    for line in sys.stdin:
        options, logprobs = FEATURES[line.strip()]
        sequences = []
        for row in range(ROWS):
            sampler, text = Sampler(Sampling(seed=row, **options)), TextStream(lambda _: ".")
            sequences.append(Sequence([row], 2 * STEPS + 2, sampler, text, logprobs=logprobs))
            generator.add(sequences[-1])
        generator.step(lambda priority: False)
        copied.clear()
        host, whole = time.thread_time(), time.process_time()
        steps()
        host, whole = time.thread_time() - host, time.process_time() - whole
        found = {"host": host, "whole": whole, "bytes": sum(copied), "calls": compiled_calls(steps)}
        generator.step(lambda priority: False)
        found = {name: total / STEPS for name, total in found.items()}
        print(json.dumps(found | {"compilations": generator.load().compilations}), flush=True)


def start(module: str, checkout: Path, folder: str) -> subprocess.Popen:
    return subprocess.Popen(
        [sys.executable, "-c", f"import {module}; {module}.serve_turns({folder!r})"],
        env=os.environ | {"PYTHONPATH": f"{checkout / 'backends'}:{ROOT / 'benchmarks'}"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def turn(child: subprocess.Popen, features: str) -> dict[str, float]:
    print(features, file=child.stdin, flush=True)
    return json.loads(child.stdout.readline())


def compare(module: str, description: str) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not (options.other / "backends/crossdock_backends").is_dir():
        parser.error(f"{options.other} is not a checkout of Crossdock")
    met = True
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        print("| features | code | host ms | share | process ms | bytes back | calls | compiled |")
        print("|---" * 8 + "|")
        with start(module, options.other, folder) as other, start(module, ROOT, folder) as this:
            for features in FEATURES:
                turns = [
                    [turn(it, features) for it in (other, this)] for _ in range(options.rounds)
                ]
                theirs, ours = (
                    {name: statistics.median(each[name] for each in own) for name in own[0]}
                    for own in zip(*turns, strict=True)
                )
                for code, it in (("other", theirs), ("this", ours)):
                    print(
                        f"| {features} | {code} | {it['host'] * 1e3:.1f} "
                        f"| {it['host'] / theirs['host']:.1%} | {it['whole'] * 1e3:.0f} "
                        f"| {it['bytes']:,.0f} | {it['calls']:.1f} | {it['compilations']} |",
                        flush=True,
                    )
                met &= ours["host"] < 0.05 * theirs["host"] and 0 < ours["bytes"] < 64_000
                met &= round(ours["calls"]) == 1 and not ours["compilations"]
    print(f"\nUnder 5% and 64 KB, in 1 call, with no compilation: {'met' if met else 'MISSED'}")
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    compare("jax_host_time", __doc__)
