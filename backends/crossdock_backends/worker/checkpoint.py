"""What a model folder says about its model, read the same way for both frameworks."""

import hashlib
import json
from pathlib import Path
from typing import Any

from crossdock_backends.worker.download import weight_files
from crossdock_backends.worker.errors import WorkerError

_ROBERTAS = ("roberta", "xlm-roberta")
_SAMPLE_BYTES = 4096
# Given only text, these multimodal models compute exactly what their text model does.
_TEXT_MODEL_INSIDE = ("gemma3", "llava", "mistral3")
_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Checkpoint:
    """A model's folder: its config, its weight files and the limits that they imply."""

    def __init__(self, folder: Path) -> None:
        # transformers takes seconds to import, and the worker's port must answer before that.
        from transformers import AutoConfig

        self.folder = folder
        try:
            whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except (ValueError, OSError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise WorkerError(f"transformers cannot read this model's config: {cause}") from None
        self._whole: Any = whole
        self.is_multimodal = whole.model_type in _TEXT_MODEL_INSIDE
        self.config: Any = whole.get_text_config() if self.is_multimodal else whole
        if self.is_multimodal:
            self.config.tie_word_embeddings |= bool(getattr(whole, "tie_word_embeddings", False))

    def check(self) -> None:
        """Refuses what neither framework can run. It reads no weights."""
        for config in (self._whole, self.config):
            if quantization := getattr(config, "quantization_config", None):
                raise WorkerError(
                    f"This model is quantized with {quantization.get('quant_method', 'a method')}, "
                    "which the workers lack. Use its unquantized weights, or vLLM or SGLang."
                )
        if self.is_classifier:
            self._check_reranks()
        elif self.generates:
            if self.config.get_text_config() is not self.config:
                raise WorkerError(
                    f"The workers serve the text model of {', '.join(_TEXT_MODEL_INSIDE)} "
                    f"checkpoints, but not of '{self.config.model_type}'."
                )
            self.windows()

    @property
    def generates(self) -> bool:
        return not (self.is_classifier or self.is_embedder)

    @property
    def is_embedder(self) -> bool:
        """Whether this is a sentence-transformers folder, which says how to pool tokens."""
        return (self.folder / "modules.json").is_file()

    @property
    def is_classifier(self) -> bool:
        names = self.config.architectures or []
        has_head = any(name.endswith("ForSequenceClassification") for name in names)
        return has_head and not any(self.folder.glob("*_Pooling"))

    def _check_reranks(self) -> None:
        kind, labels = self.config.model_type, self.config.num_labels
        if kind not in ("bert", *_ROBERTAS) or labels != 1:
            raise WorkerError(
                "A reranker must be a BERT, RoBERTa or XLM-RoBERTa classifier with one label. "
                f"This is '{kind}' with {labels}."
            )

    @property
    def stored_dtype(self) -> str:
        return str(self._whole.dtype or self.config.dtype or "float32").removeprefix("torch.")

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
            getattr(self._whole, "eos_token_id", None),
            self.read("generation_config.json").get("eos_token_id"),
        ):
            if ids is not None:
                found.update(ids if isinstance(ids, list) else [ids])
        return found

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The request fields that vLLM takes from the model. It ignores `do_sample` too."""
        given = self.read("generation_config.json")
        found = {name: given.get(name) for name in _SAMPLING_DEFAULTS}
        found["max_tokens"] = given.get("max_new_tokens")
        return {name: value for name, value in found.items() if value is not None}

    def windows(self) -> list[int | None]:
        """Each layer's sliding window, or None where the layer sees the whole sequence."""
        # A config keeps any key of its file, but a model reads only those that its class declares.
        blank = type(self.config)()
        window, kinds = (
            getattr(self.config, name) or None if hasattr(blank, name) else None
            for name in ("sliding_window", "layer_types")
        )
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
