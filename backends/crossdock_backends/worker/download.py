"""Finds a model's files, on disk or on the Hugging Face hub. Imports no framework."""

import json
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from crossdock_backends.worker.errors import WorkerError

_CONFIGS = ["config.json", "modules.json", "*_Pooling/config.json"]
# Repositories often hold the same weights again as ONNX, TensorFlow or a `consolidated` file.
_NEEDED = [
    *_CONFIGS,
    "generation_config.json",
    "model.safetensors",
    "model-*.safetensors",
    "model.safetensors.index.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "sentence_bert_config.json",
]


def fetch_model(name: str, check: Callable[[Path], None] = lambda folder: None) -> Path:
    """The folder of a model. A model that is already cached needs no request to the hub.

    `check` gets a folder with the model's configs, and may refuse it before its weights arrive.
    """
    local = Path(name).expanduser()
    whole = local if local.is_dir() else _cached(name)
    folder = whole or _download(name, _CONFIGS)
    if (folder / "config.json").is_file():
        check(folder)
        folder = whole or _download(name, _NEEDED)
    if missing := _missing_file(folder):
        raise WorkerError(
            f"Model '{name}' has no {missing}. "
            "A worker needs a transformers checkpoint with safetensors weights."
        )
    return folder


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return [folder / "model.safetensors"]
    shards = set(json.loads(index.read_bytes())["weight_map"].values())
    return [folder / shard for shard in sorted(shards)]


def _missing_file(folder: Path) -> str | None:
    for path in [folder / "config.json", *weight_files(folder)]:
        if not path.is_file():
            return path.name
    if not any(folder.glob("tokenizer*")) and not any(folder.glob("vocab.*")):
        return "tokenizer.json"
    return None


def _cached(name: str) -> Path | None:
    try:
        found = huggingface_hub.snapshot_download(
            name, allow_patterns=_NEEDED, local_files_only=True
        )
    except (OSError, HFValidationError):
        return None
    folder = Path(found)
    # Other tools cache only the files that they read. If one of these is missing, ask the hub.
    says_its_kind = (folder / "generation_config.json").exists() or any(folder.glob("*_Pooling"))
    if _missing_file(folder):
        return None
    classifies = b"ForSequenceClassification" in (folder / "config.json").read_bytes()
    return folder if says_its_kind or classifies else None


def _download(name: str, patterns: list[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except GatedRepoError:
        raise WorkerError(
            f"Model '{name}' is gated. Accept its terms on the hub and set HF_TOKEN."
        ) from None
    except (HFValidationError, RepositoryNotFoundError):
        raise WorkerError(
            f"Model '{name}' is neither a folder nor a model on the Hugging Face hub. "
            "For a private model, set HF_TOKEN."
        ) from None
    except Exception as error:  # The hub client also lets its HTTP library's errors through.
        cause = str(error).strip().partition("\n")[0]
        raise WorkerError(
            f"Model '{name}' is not a folder, is not cached and could not be downloaded: {cause}"
        ) from error
