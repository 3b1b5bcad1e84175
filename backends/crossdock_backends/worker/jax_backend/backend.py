"""Finds JAX's device and loads models onto it."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from crossdock_backends.worker import sizing
from crossdock_backends.worker.checkpoint import Checkpoint
from crossdock_backends.worker.errors import WorkerError
from crossdock_backends.worker.jax_backend.bert import BertEncoder
from crossdock_backends.worker.jax_backend.decoder import JaxDecoder
from crossdock_backends.worker.jax_backend.llama import Llama
from crossdock_backends.worker.jax_backend.weights import Weights
from crossdock_backends.worker.on_host import OnHost
from crossdock_backends.worker.runner import Decoder, Encoder, Hardware
from crossdock_backends.worker.settings import Settings


def find_device(asked: str) -> Any:
    kind, _, index = asked.partition(":")
    try:
        devices = jax.local_devices(backend={"auto": None, "cuda": "gpu"}.get(kind, kind))
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise WorkerError(f"--device {asked} is not available to JAX: {cause}") from None
    if int(index or 0) >= len(devices):
        raise WorkerError(
            f"--device {asked} is not available: JAX finds {len(devices)} of that kind."
        )
    return devices[int(index or 0)]


def _keep_compilations_on_disk() -> None:
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(caches / "crossdock" / "jax"))
    # By default only programs that took over a second are kept, and ours are many and small.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class Backend:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        _keep_compilations_on_disk()
        if settings.device == "cpu":
            jax.config.update("jax_platforms", "cpu")  # Or JAX would claim any chip it finds.
        self._device = find_device(settings.device)

    def hardware(self, checkpoint: Checkpoint) -> Hardware:
        kind = self._device.platform
        name = sizing.cpu_name() if kind == "cpu" else self._device.device_kind
        dtype = sizing.choose_dtype(self._settings.dtype, kind, checkpoint.stored_dtype)
        return Hardware(kind, name, "jax", dtype)

    def decoder(self, checkpoint: Checkpoint) -> Decoder:
        model = Llama(checkpoint, self._weights(checkpoint))
        memory = self._device.memory_stats() or {}
        free = memory["bytes_limit"] - memory["bytes_in_use"] if "bytes_limit" in memory else None
        limits = sizing.choose_limits(
            self._settings, self._device.platform, checkpoint.max_positions, model.token_bytes, free
        )
        return OnHost(JaxDecoder(model, limits, self._device), checkpoint.config.vocab_size)

    def encoder(self, checkpoint: Checkpoint) -> Encoder:
        return BertEncoder(
            checkpoint.config, self._weights(checkpoint), scores=checkpoint.is_classifier
        )

    def _weights(self, checkpoint: Checkpoint) -> Weights:
        return Weights(checkpoint.folder, jnp.dtype(self.hardware(checkpoint).dtype), self._device)
