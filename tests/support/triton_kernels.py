"""Triton with no GPU: an environment that has it, and counts of what a step does."""

import collections
import contextlib
import os
import subprocess
from pathlib import Path
from unittest import mock

from support.python_tools import python_tool

_ROOT = Path(__file__).parents[2]
_PACKAGES = ("", "tests", "protos", "policies", "backends", "router")


def run_with_triton(*arguments, interprets):
    """Runs Python in an environment that has Triton, which either interprets or compiles."""
    paths = os.pathsep.join(str(_ROOT / name) for name in _PACKAGES)
    environment = os.environ | {"PYTHONPATH": paths, "TRITON_INTERPRET": str(int(interprets))}
    command = [python_tool("triton"), *arguments]
    done = subprocess.run(command, cwd=_ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


def fused_steps(layers, dtype, **sizes):
    """Returns the fused path of a random Llama, its model, and its limits."""
    import torch
    import transformers

    from crossdock_backends.worker.torch_backend.gpu.llama import FusedLlama
    from crossdock_backends.worker.torch_backend.gpu.steps import KernelSteps
    from crossdock_backends.worker.torch_backend.paged_model import PagedModel

    kind = sizes.pop("kind", "llama")
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=layers, vocab_size=256, **sizes
    )
    module = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model = PagedModel(module.eval().requires_grad_(False), [None] * layers)
    model.allocate(64)
    return KernelSteps(model, FusedLlama(model, 1024), torch.zeros(8, dtype=torch.int32)), model


@contextlib.contextmanager
def kernel_launches():
    """Collects each kernel with its arguments, and runs none."""
    from triton.runtime.jit import KernelInterface

    launches = []

    def at_grid(kernel, grid):
        return lambda *arguments, **options: launches.append((kernel, arguments, options))

    with mock.patch.object(KernelInterface, "__getitem__", at_grid):
        yield launches


def device_operations(step):
    """Counts, by name, the kernels that a GPU would launch. Views and allocations launch none."""
    from torch.utils._python_dispatch import TorchDispatchMode

    counts = collections.Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            name = operation.overloadpacket.__name__
            counts[name] += not (operation.is_view or "empty" in name or name == "_unsafe_view")
            return operation(*arguments, **options or {})

    with kernel_launches() as launches, Counting():
        step()
    return +counts + collections.Counter(kernel.fn.__name__ for kernel, _, _ in launches)


def bytes_loaded(step, tensors):
    """Runs a step in the interpreter, and returns the bytes that kernels load from `tensors`."""
    from triton.runtime.interpreter import InterpreterBuilder

    total, load = 0, InterpreterBuilder.create_masked_load

    def counting(builder, pointers, mask, *rest):
        nonlocal total
        addresses = pointers.data[mask.data.astype(bool)]
        for each in tensors:
            is_inside = (addresses >= each.data_ptr()) & (addresses < each.data_ptr() + each.nbytes)
            total += int(is_inside.sum()) * each.itemsize
        return load(builder, pointers, mask, *rest)

    with mock.patch.object(InterpreterBuilder, "create_masked_load", counting):
        step()
    return total


def decode_step_counts():
    """Returns the device operations of 32 layers, and the KV bytes loaded over their size."""
    import torch

    from crossdock_backends.worker.runner import Chunk

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 8}
    ends = (300, 17, 1)
    chunks = [
        Chunk([1], end - 1, [*range(1 + 20 * n, 21 + 20 * n)], 1) for n, end in enumerate(ends)
    ]
    with torch.no_grad():
        deep, _ = fused_steps(32, torch.float32, num_key_value_heads=2, **sizes)
        operations = device_operations(lambda: deep(chunks, None))
        steps, model = fused_steps(1, torch.float32, num_key_value_heads=2, **sizes)
        loaded = bytes_loaded(lambda: steps(chunks, None), model.caches)
    return dict(operations), loaded / (sum(ends) * model.token_bytes)
