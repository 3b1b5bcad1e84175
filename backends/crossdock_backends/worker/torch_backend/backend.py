"""Finds torch's device and loads models onto it."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)
from transformers.utils.logging import disable_progress_bar

from crossdock_backends.worker import sizing
from crossdock_backends.worker.checkpoint import Checkpoint
from crossdock_backends.worker.errors import WorkerError
from crossdock_backends.worker.runner import Decoder, Encoder, Hardware
from crossdock_backends.worker.settings import Settings
from crossdock_backends.worker.torch_backend.eager_decoder import EagerDecoder
from crossdock_backends.worker.torch_backend.encoder import TorchEncoder
from crossdock_backends.worker.torch_backend.packed_linear import pack_linears
from crossdock_backends.worker.torch_backend.paged_model import PagedModel
from crossdock_backends.worker.torch_backend.static_decoder import StaticDecoder

_KINDS = {"cuda": "gpu", "tpu": "tpu", "cpu": "cpu"}
# A multimodal checkpoint names its text model's weights in one of these two ways.
_TEXT_WEIGHTS = {r"^language_model\.": "", r"^model\.language_model\.": "model."}


def find_device(asked: str) -> torch.device:
    # That torch_tpu imports proves nothing: only the accelerator API says that a chip is there.
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = [accelerator.type] if accelerator and accelerator.type in _KINDS else []
    present.append("cpu")
    kind, colon, index = asked.partition(":")
    kind = {"auto": present[0], "gpu": "cuda"}.get(kind, kind)
    if kind not in present:
        raise WorkerError(
            f"--device {asked} is not available: torch {torch.__version__} finds only "
            f"{' and '.join(present)}."
        )
    if index and int(index) >= (count := torch.accelerator.device_count()):
        raise WorkerError(f"--device {asked} is not available: torch finds {count} of that kind.")
    return torch.device(kind + colon + index)


def _properties(device: torch.device) -> Any:
    return torch.get_device_module(device).get_device_properties(device.index or 0)


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return sizing.cpu_name()
    properties = _properties(device)
    if device.type == "tpu" and properties.devices_per_chip > 1:
        return f"{properties.name}, 1 of the chip's {properties.devices_per_chip} devices"
    return str(properties.name)


def free_bytes(device: torch.device, weight_bytes: int) -> int | None:
    if device.type == "tpu":  # A TPU7x chip is two devices, each with half of its memory.
        return int(_properties(device).hbm_bytes_per_device) - weight_bytes
    return None if device.type == "cpu" else torch.accelerator.get_memory_info()[0]


class Backend:
    """Torch on one device, which loads decoders and encoders."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._device = find_device(settings.device)
        self._kind = _KINDS[self._device.type]
        self._static = settings.static_shapes or self._kind == "tpu"
        if self._device.index is not None:
            torch.accelerator.set_device_index(self._device.index)
        if self._kind == "gpu":
            torch.backends.cuda.enable_cudnn_sdp(False)  # It plans again for every new shape.
        if settings.threads:
            torch.set_num_threads(settings.threads)

    def check(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        if not checkpoint.generates:
            return
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise WorkerError(
                f"The torch worker cannot run '{config.model_type}', which is neither a causal "
                "language model nor a sentence-transformers model."
            )
        with torch.device("meta"):
            empty = AutoModelForCausalLM.from_config(deepcopy(config))
        # A model that branches on a value cannot run without weights. Loading checks it again.
        with suppress(RuntimeError):
            PagedModel(empty, checkpoint.windows())

    def hardware(self, checkpoint: Checkpoint) -> Hardware:
        has_bfloat16 = self._kind != "gpu" or torch.cuda.is_bf16_supported(
            including_emulation=False
        )
        dtype = sizing.choose_dtype(
            self._settings.dtype, self._kind, checkpoint.stored_dtype, has_bfloat16=has_bfloat16
        )
        return Hardware(self._kind, device_name(self._device), "torch", dtype)

    def decoder(self, checkpoint: Checkpoint) -> Decoder:
        loaded = self._load(AutoModelForCausalLM, checkpoint)
        model = PagedModel(loaded, checkpoint.windows())
        free = free_bytes(self._device, loaded.get_memory_footprint())
        if free and self._static:
            free //= 2  # A compiled pass may hold the old cache and the new one at once.
        limits = sizing.choose_limits(
            self._settings, self._kind, checkpoint.max_positions, model.token_bytes, free
        )
        model.allocate(limits.kv_pages)
        return (StaticDecoder if self._static else EagerDecoder)(model, limits)

    def encoder(self, checkpoint: Checkpoint) -> Encoder:
        scores = checkpoint.is_classifier
        model = self._load(AutoModelForSequenceClassification if scores else AutoModel, checkpoint)
        return TorchEncoder(model, scores=scores, static_shapes=self._static)

    def _load(self, auto_class: Any, checkpoint: Checkpoint) -> Any:
        disable_progress_bar()  # Any download is over, and this bar would only clutter the log.
        dtype = getattr(torch, self.hardware(checkpoint).dtype)
        model, report = auto_class.from_pretrained(
            checkpoint.folder,
            config=deepcopy(checkpoint.config),
            key_mapping=_TEXT_WEIGHTS if checkpoint.is_multimodal else None,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
        )
        # transformers fills a missing weight with random numbers. No embedding uses the pooler.
        if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
            raise WorkerError(f"The checkpoint in {checkpoint.folder} lacks {min(missing)}.")
        model = model.to(self._device).eval().requires_grad_(False)
        if self._kind == "cpu" and not self._static:
            pack_linears(model, dtype)
        return model
