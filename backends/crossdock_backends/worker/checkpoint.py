"""What a model folder says about its model, read the same way for both frameworks."""

import hashlib
import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from crossdock_backends.worker.download import weight_files
from crossdock_backends.worker.errors import WorkerError

_ROBERTAS = ("roberta", "xlm-roberta")
_SAMPLE_BYTES = 4096


class Checkpoint:
    """A model's folder: its config, its weight files and the limits that they imply."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=False)

    @property
    def is_embedder(self) -> bool:
        """Whether this is a sentence-transformers folder, which says how to pool tokens."""
        return (self.folder / "modules.json").is_file()

    @property
    def is_classifier(self) -> bool:
        names = self.config.architectures or []
        has_head = any(name.endswith("ForSequenceClassification") for name in names)
        return has_head and not any(self.folder.glob("*_Pooling"))

    def check_reranks(self) -> None:
        kind, labels = self.config.model_type, self.config.num_labels
        if kind not in ("bert", *_ROBERTAS) or labels != 1:
            raise WorkerError(
                "A reranker must be a BERT, RoBERTa or XLM-RoBERTa classifier with one label. "
                f"This is '{kind}' with {labels}."
            )

    @property
    def stored_dtype(self) -> str:
        return str(self.config.dtype or "float32").removeprefix("torch.")

    @property
    def max_positions(self) -> int:
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length the RoPE frequencies change, which would invalidate every cached key.
            return int(rope["original_max_position_embeddings"])
        if self.config.model_type in _ROBERTAS:  # Its positions start after the padding id.
            return int(self.config.max_position_embeddings - self.config.pad_token_id - 1)
        return int(self.config.max_position_embeddings)

    @property
    def end_tokens(self) -> set[int]:
        found: set[int] = set()
        for ids in (
            getattr(self.config, "eos_token_id", None),
            self.read("generation_config.json").get("eos_token_id"),
        ):
            if ids is not None:
                found.update(ids if isinstance(ids, list) else [ids])
        return found

    def windows(self) -> list[int | None]:
        """Each layer's sliding window, or None where the layer sees the whole sequence."""
        window = getattr(self.config, "sliding_window", None) or None
        kinds = getattr(self.config, "layer_types", None)
        if kinds is None:
            return [window] * int(self.config.num_hidden_layers)
        if others := set(kinds) - {"full_attention", "sliding_attention"}:
            raise WorkerError(f"Layers of type {', '.join(sorted(others))} are not supported.")
        return [window if kind == "sliding_attention" else None for kind in kinds]

    def fingerprint(self, dtype: str) -> str:
        """A hash of the dtype and of a sample of each tensor, so a large model costs few reads.

        File times would be cheaper, but they differ between two copies of the same weights.
        """
        digest = hashlib.sha256(dtype.encode())
        for path in weight_files(self.folder):
            with path.open("rb") as file:
                tensors = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                data_start = file.tell()
                for name in sorted(tensors.keys() - {"__metadata__"}):
                    start, end = tensors[name]["data_offsets"]
                    size = min(_SAMPLE_BYTES, end - start)
                    file.seek(data_start + (start + end - size) // 2)
                    digest.update(name.encode() + file.read(size))
        return f"crossdock-{digest.hexdigest()[:16]}"

    def read(self, name: str) -> Any:
        """An optional JSON file of the folder; empty if it is absent."""
        path = self.folder / name
        return json.loads(path.read_bytes()) if path.is_file() else {}
