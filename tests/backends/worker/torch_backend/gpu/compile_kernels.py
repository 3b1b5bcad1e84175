"""Compiles every kernel of one Llama-8B-shaped layer for an H100 and an MI300. Needs no GPU."""

import json
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from crossdock_backends.worker.runner import Chunk
from support.triton_kernels import fused_steps, kernel_launches

_TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}
_POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32"}
_SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "head_dim": 128}


def compile_launch(kernel, arguments, options, target):
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | options
    signature, constants, aligned = {}, {}, {}
    for param in kernel.params:
        value = given.pop(param.name)
        if param.is_constexpr or value is None:
            signature[param.name], constants[param.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[param.name] = _POINTERS[value.dtype]
            if not param.do_not_specialize_on_alignment:
                aligned[param.num,] = [["tt.divisibility", 16]]
        else:
            signature[param.name] = "fp32" if isinstance(value, float) else "i32"
            if isinstance(value, int) and value % 16 == 0:
                aligned[param.num,] = [["tt.divisibility", 16]]
    return triton.compile(ASTSource(kernel, signature, constants, aligned), target, given)


def shared_memory():
    """Returns the most shared memory that each kernel needs on each chip."""
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    steps, _ = fused_steps(1, torch.bfloat16, kind="qwen3", **_SHAPE, **heads)
    found = {chip: {} for chip in _TARGETS}
    for chip, target in _TARGETS.items():
        hip = "6" if target.backend == "hip" else None
        with kernel_launches() as launches, mock.patch.object(torch.version, "hip", hip):
            steps([Chunk([1], 5, [1], 1), Chunk([1, 2], 0, [2], 1)], None)
        for kernel, arguments, options in launches:
            shared = compile_launch(kernel, arguments, options, target).metadata.shared
            found[chip][kernel.__name__] = max(shared, found[chip].get(kernel.__name__, 0))
    return found


if __name__ == "__main__":
    print(json.dumps(shared_memory()))
