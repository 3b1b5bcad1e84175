"""Lowers a step for a TPU or a GPU from shapes alone, with no chip, no weights and no libtpu."""

import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding, PartitionSpec
from transformers import LlamaConfig

from crossdock_backends.worker import sizing
from crossdock_backends.worker.checkpoint import Checkpoint
from crossdock_backends.worker.jax_backend.backend import choose_attention, token_bytes
from crossdock_backends.worker.jax_backend.decoder import WHOLE_STEP_TOKENS
from crossdock_backends.worker.jax_backend.gpu_attention import GpuAttention
from crossdock_backends.worker.jax_backend.llama import Llama
from crossdock_backends.worker.jax_backend.parameters import CHIP, Parameters, Projection
from crossdock_backends.worker.jax_backend.step import Step
from crossdock_backends.worker.settings import Settings


class Chip(NamedTuple):
    kind: str
    devices: int
    device_bytes: int
    platform: str = "tpu"


V6E = Chip("TPU v6 lite", 1, 32 * 10**9)
TPU7X = Chip("TPU7x", 2, 96 * 10**9)
H100 = Chip("NVIDIA H100 80GB HBM3", 1, 80 * 10**9, "cuda")

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}


def device_bytes(shapes) -> int:
    return sum(
        math.prod(each.sharding.shard_shape(each.shape)) * each.dtype.itemsize
        for each in jax.tree.leaves(shapes)
    )


def shaped_step(chip: Chip, sizes=LLAMA_8B) -> tuple[Step, Parameters]:
    """With the limits that a worker would choose by default."""
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(**sizes).save_pretrained(folder)
        checkpoint = Checkpoint(Path(folder))
    model = Llama(checkpoint, jnp.dtype("bfloat16"), chip.devices)
    device = AbstractDevice(device_kind=chip.kind, num_cores=1, platform=chip.platform)
    mesh = AbstractMesh((model.shares,), (CHIP,), abstract_device=device)
    parameters = parameter_shapes(checkpoint.config, mesh, stacked=chip.platform == "tpu")
    attention = GpuAttention(model) if chip.platform == "cuda" else choose_attention(model, "tpu")
    free = chip.device_bytes - device_bytes(parameters)
    limits = sizing.choose_limits(
        Settings("jax", "shapes"), "tpu", checkpoint.max_positions, token_bytes(attention), free
    )
    unrolled_tokens = WHOLE_STEP_TOKENS if chip.platform == "cuda" else 0
    return Step(model, attention, limits, mesh, unrolled_tokens), parameters


def lowered(step: Step, parameters: Parameters, count: int) -> str:
    shapes = step.shapes(parameters, count)
    with jax.sharding.use_abstract_mesh(step.mesh):
        platforms = (step.mesh.abstract_device.platform,)
        return step.program(shapes).trace(*shapes).lower(lowering_platforms=platforms).as_text()


def parameter_shapes(config, mesh, stacked=True) -> Parameters:
    layers, width, inner = config.num_hidden_layers, config.hidden_size, config.intermediate_size
    mixed = config.num_attention_heads * config.head_dim
    projected = mixed + 2 * config.num_key_value_heads * config.head_dim

    def shaped(shape, *split, dtype=jnp.bfloat16):
        sharding = NamedSharding(mesh, PartitionSpec(*split))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def projection(inputs, outputs, *split):
        if not stacked:
            return Projection((shaped((outputs, inputs), *split[::-1]),) * layers, None)
        return Projection(shaped((layers, inputs, outputs), None, *split), None)

    norms = shaped((layers, width), None, None, dtype=jnp.float32)
    return Parameters(
        embedding=shaped((config.vocab_size, width)),
        attention_norm=norms,
        query_key_value=projection(width, projected, None, CHIP),
        query_norm=None,
        key_norm=None,
        output=projection(mixed, width, CHIP, None),
        mlp_norm=norms,
        gate_up=projection(width, 2 * inner, None, CHIP),
        down=projection(inner, width, CHIP, None),
        final_norm=shaped((width,), dtype=jnp.float32),
        head=shaped((width, config.vocab_size), None, CHIP),
    )
