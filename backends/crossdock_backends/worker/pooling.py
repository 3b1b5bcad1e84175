"""How a model makes one vector of a text's hidden states, or a score of its logit."""

from dataclasses import dataclass

import numpy as np

from crossdock_backends.worker.checkpoint import Checkpoint
from crossdock_backends.worker.errors import WorkerError
from crossdock_backends.worker.runner import Floats

_MODES = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Scoring:
    """The activation that turns a cross-encoder's logit into a score."""

    sigmoid: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Scoring":
        """The activation that the model's config names, as vLLM reads it."""
        config = checkpoint.read("config.json")
        named = (config.get("sentence_transformers") or {}).get("activation_fn")
        named = named or config.get("sbert_ce_default_activation_function") or "Sigmoid"
        name = named.rpartition(".")[2]
        if name not in ("Sigmoid", "Identity"):
            raise WorkerError(f"The activation {named} is neither Sigmoid nor Identity.")
        return cls(name == "Sigmoid" and config.get("problem_type") != "regression")

    def pool(self, hidden: Floats) -> Floats:
        score: Floats = np.exp(-np.logaddexp(0, -hidden[0])) if self.sigmoid else hidden[0]
        return score


@dataclass(frozen=True)
class Pooling:
    """The method that turns a text's hidden states into one vector."""

    mode: str
    normalize: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Pooling":
        modules = checkpoint.read("modules.json")
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        if others := set(paths) - {"Transformer", "Pooling", "Normalize"}:
            raise WorkerError(f"The {min(others)} module in modules.json is not supported.")
        config = checkpoint.read(f"{paths.get('Pooling', '1_Pooling')}/config.json")
        flags = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
        mode = config.get("pooling_mode") or "+".join(_MODES.get(flag, flag) for flag in flags)
        if mode not in _MODES.values():
            raise WorkerError(f"Pooling mode '{mode}' is not one of {', '.join(_MODES.values())}.")
        return cls(mode, normalize="Normalize" in paths)

    def pool(self, hidden: Floats) -> Floats:
        vector: Floats = (
            hidden.mean(axis=0) if self.mode == "mean" else hidden[0 if self.mode == "cls" else -1]
        )
        return vector / np.maximum(np.linalg.norm(vector), 1e-12) if self.normalize else vector
