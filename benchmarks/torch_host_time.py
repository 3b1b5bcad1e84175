"""What a torch decode step of 64 rows and 152,000 tokens costs the host, beside another checkout.

    python benchmarks/torch_host_time.py OTHER_CHECKOUT

On a CPU torch's kernels run on the batching thread, so they are taken out of its CPU time: the
model's forward pass, and the picker's arithmetic. What it costs to start the picker's kernels stays
in, measured by picking again from 128 tokens. A call is a forward pass.
"""

import json
import sys
import time
from collections import Counter
from pathlib import Path

from jax_host_time import FEATURES, ROWS, STEPS, compare

FEW_TOKENS = 128


def serve_turns(folder: str) -> None:
    """Measures the features named on each line of input, with whichever checkout is on the path."""
    import torch

    from crossdock_backends.worker.checkpoint import Checkpoint
    from crossdock_backends.worker.generator import Generator
    from crossdock_backends.worker.loading import open_backend
    from crossdock_backends.worker.sampling import Sampler, Sampling
    from crossdock_backends.worker.sequence import Sequence
    from crossdock_backends.worker.settings import Settings
    from crossdock_backends.worker.text_stream import TextStream

    sizes = {"max_batch": ROWS, "step_tokens": ROWS, "max_model_len": 1024, "threads": 1}
    decoder = open_backend(Settings("torch", folder, "cpu", **sizes)).decoder(
        Checkpoint(Path(folder))
    )
    generator, spent, to_host = Generator(decoder), Counter(), torch.Tensor.cpu

    def timed(name, function):
        def run(*arguments):
            started = time.thread_time()
            result = function(*arguments)
            spent[name] += time.thread_time() - started
            spent[f"{name} calls"] += 1
            return result

        return run

    def counted(tensor):
        spent["bytes"] += tensor.nbytes
        return to_host(tensor)

    torch.Tensor.cpu = counted
    forward, held = decoder._model._call, []

    def model(*arguments):
        held.clear()  # Unmapping the last step's logits takes 4 ms, and is device memory's cost.
        held.append(forward(*arguments))
        return held[0]

    decoder._model._call = timed("model", model)
    if picker := getattr(decoder, "_picker", None):
        whole = timed("picking", picker.pick)
        few = timed("starting", type(picker)(ROWS, FEW_TOKENS, torch.device("cpu")).pick)

        def pick(logits, settings, masks, needs):
            ranks = min(needs.ranks, FEW_TOKENS)
            few(logits[:, :FEW_TOKENS], settings, masks, needs._replace(ranks=ranks))
            return whole(logits, settings, masks, needs)

        picker.pick = pick

    for line in sys.stdin:
        options, logprobs = FEATURES[line.strip()]
        for row in range(ROWS):
            sampler, text = Sampler(Sampling(seed=row, **options)), TextStream(lambda _: ".")
            generator.add(Sequence([row], STEPS + 1, sampler, text, logprobs=logprobs))
        generator.step(lambda priority: False)
        spent.clear()
        for _ in range(STEPS):
            assert len(timed("step", generator.step)(lambda priority: False)) == ROWS
        found = {
            "host": spent["step"] - spent["model"] - spent["picking"],
            "whole": spent["step"] - spent["starting"],
            "bytes": spent["bytes"],
            "calls": spent["model calls"],
        }
        found = {name: total / STEPS for name, total in found.items()}
        print(json.dumps(found | {"compilations": generator.load().compilations}), flush=True)


if __name__ == "__main__":
    compare("torch_host_time", __doc__)
