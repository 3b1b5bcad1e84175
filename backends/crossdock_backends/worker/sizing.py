"""Defaults that depend on the device and the model: precision, batch sizes and cache size."""

import platform
from pathlib import Path

from crossdock_backends.worker.errors import WorkerError
from crossdock_backends.worker.runner import PAGE_TOKENS, Limits, pages_for
from crossdock_backends.worker.settings import Settings

_CPU_CACHE_BYTES = 1 << 30
_SHARE_OF_FREE_MEMORY = 0.7  # The rest is for activations and compiled programs.


def choose_dtype(asked: str, device: str, stored: str, *, has_bfloat16: bool = True) -> str:
    if asked != "auto":
        return asked
    if device == "cpu":
        return "float32"
    if device == "gpu" and stored == "float16":
        return "float16"
    # float16 cannot replace bfloat16: its range is too small for some models' activations.
    return "bfloat16" if has_bfloat16 else "float32"


def choose_length(asked: int | None, max_positions: int) -> int:
    if asked and asked > max_positions:
        raise WorkerError(
            f"--max-model-len {asked} is more than the model's {max_positions} positions."
        )
    return asked or max_positions


def choose_limits(
    settings: Settings, device: str, max_positions: int, token_bytes: int, free_bytes: int | None
) -> Limits:
    """The limits to run with.

    `token_bytes` is one token's KV cache, and `free_bytes` is the accelerator's free memory.
    """
    max_batch = settings.max_batch or (32 if device == "cpu" else 64)
    step_tokens = settings.step_tokens or max(256 if device == "cpu" else 2048, 2 * max_batch)
    if step_tokens < max_batch:
        raise WorkerError(f"--step-tokens {step_tokens} must be at least --max-batch {max_batch}.")

    length = choose_length(settings.max_model_len, max_positions)
    kv_tokens = settings.kv_tokens
    if kv_tokens is None and free_bytes is None:
        kv_tokens = max(_CPU_CACHE_BYTES // token_bytes, settings.max_model_len or 0)
    elif kv_tokens is None:
        kv_tokens = int((free_bytes or 0) * _SHARE_OF_FREE_MEMORY) // token_bytes
    if kv_tokens < (needed := settings.max_model_len or PAGE_TOKENS):
        raise WorkerError(
            f"The KV cache holds {kv_tokens} tokens, but one sequence may need {needed}. "
            "Raise --kv-tokens or lower --max-model-len."
        )
    length = min(length, kv_tokens)
    kv_pages = pages_for(kv_tokens)
    if settings.kv_tokens is None:
        kv_pages = min(kv_pages, 2 * max_batch * pages_for(length))
    return Limits(length, max_batch, step_tokens, kv_pages)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
