"""Finds JAX's device and loads models onto it."""

import math
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import structlog
from jax.sharding import Mesh

from crossdock_backends.worker import sizing
from crossdock_backends.worker.checkpoint import Checkpoint
from crossdock_backends.worker.errors import WorkerError
from crossdock_backends.worker.jax_backend.attention import PlainAttention
from crossdock_backends.worker.jax_backend.bert import BertEncoder, check_bert
from crossdock_backends.worker.jax_backend.decoder import WHOLE_STEP_TOKENS, JaxDecoder
from crossdock_backends.worker.jax_backend.gpu_attention import GpuAttention, checked
from crossdock_backends.worker.jax_backend.kernel_attention import KernelAttention
from crossdock_backends.worker.jax_backend.llama import Llama
from crossdock_backends.worker.jax_backend.parameters import CHIP, read_parameters
from crossdock_backends.worker.jax_backend.step import Attention, Step
from crossdock_backends.worker.jax_backend.weights import Weights
from crossdock_backends.worker.runner import PAGE_TOKENS, Decoder, Encoder, Hardware
from crossdock_backends.worker.settings import Settings


def find_chip(asked: str) -> list[Any]:
    """The devices of one chip. A TPU7x has two, which share their coordinates."""
    kind, _, index = asked.partition(":")
    try:
        devices = jax.local_devices(backend={"auto": None, "cuda": "gpu"}.get(kind, kind))
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise WorkerError(f"--device {asked} is not available to JAX: {cause}") from None
    chips: dict[Any, list[Any]] = {}
    for device in devices:
        chips.setdefault(tuple(getattr(device, "coords", [device.id])), []).append(device)
    if int(index or 0) >= len(chips):
        raise WorkerError(
            f"--device {asked} is not available: JAX finds {len(chips)} of that kind."
        )
    return list(chips.values())[int(index or 0)]


def choose_attention(model: Llama, platform: str) -> Attention:
    if platform == "tpu" and model.dtype != jnp.float16:  # The kernel has no float16.
        return KernelAttention(model)
    fallback = PlainAttention(model, on_cpu=platform == "cpu")
    if platform == "gpu":
        return checked(GpuAttention(model), fallback, model)
    return fallback


def token_bytes(attention: Attention) -> int:
    """The KV cache bytes that one token takes on each device."""
    return math.prod(attention.cache_shape(1)) * attention.cache_dtype.itemsize // PAGE_TOKENS


def _keep_compilations_on_disk() -> None:
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "crossdock" / "jax"))
    # By default only programs that took over a second are kept, and ours are many and small.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class Backend:
    """JAX on one chip, which loads decoders and encoders."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        _keep_compilations_on_disk()
        if settings.device == "cpu":
            jax.config.update("jax_platforms", "cpu")  # Or JAX would claim any chip it finds.
        self._chip = find_chip(settings.device)
        self._device = self._chip[0]

    def check(self, checkpoint: Checkpoint) -> None:
        if checkpoint.generates:
            Llama(checkpoint, jnp.dtype("float32"), 1)
        else:
            check_bert(checkpoint.config)

    def hardware(self, checkpoint: Checkpoint) -> Hardware:
        kind = self._device.platform
        name = sizing.cpu_name() if kind == "cpu" else self._device.device_kind
        dtype = sizing.choose_dtype(self._settings.dtype, kind, checkpoint.stored_dtype)
        return Hardware(kind, name, "jax", dtype)

    def decoder(self, checkpoint: Checkpoint) -> Decoder:
        kind, weights = self._device.platform, self._weights(checkpoint)
        model = Llama(checkpoint, weights.dtype, len(self._chip))
        if model.shares < len(self._chip):
            structlog.get_logger().warning("the model does not split evenly, so it uses one device")
        mesh = Mesh(self._chip[: model.shares], (CHIP,))
        parameters = read_parameters(weights, checkpoint.config, mesh, stacked=kind == "tpu")
        jax.block_until_ready(parameters)
        with jax.default_device(self._device):
            attention = choose_attention(model, kind)
        memory = self._device.memory_stats() or {}
        free = memory["bytes_limit"] - memory["bytes_in_use"] if "bytes_limit" in memory else None
        limits = sizing.choose_limits(
            self._settings, kind, checkpoint.max_positions, token_bytes(attention), free
        )
        step = Step(model, attention, limits, mesh, WHOLE_STEP_TOKENS if kind == "gpu" else 0)
        return JaxDecoder(step, parameters, on_cpu=kind == "cpu")

    def encoder(self, checkpoint: Checkpoint) -> Encoder:
        return BertEncoder(
            checkpoint.config, self._weights(checkpoint), scores=checkpoint.is_classifier
        )

    def _weights(self, checkpoint: Checkpoint) -> Weights:
        return Weights(checkpoint.folder, jnp.dtype(self.hardware(checkpoint).dtype), self._device)
