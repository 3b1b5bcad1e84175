"""Runs a transformers encoder for embeddings, or a cross-encoder for scores."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from crossdock_backends.worker.runner import Floats, Ints
from crossdock_backends.worker.torch_backend.compiler import Compiled


class TorchEncoder:
    """The `Encoder` for torch."""

    def __init__(self, model: Any, *, scores: bool, static_shapes: bool) -> None:
        self._scores = scores
        self._model = model
        self._device = model.get_input_embeddings().weight.device
        self.static_shapes = static_shapes
        self._compiled = Compiled(self._forward, self._device) if static_shapes else None

    @property
    def compilations(self) -> int:
        return self._compiled.compilations if self._compiled else 0

    def run(self, tokens: Ints, mask: Ints, segments: Ints) -> Floats:
        inputs = [
            torch.tensor(it, dtype=torch.int64, device=self._device)
            for it in (tokens, mask, segments)
        ]
        with torch.no_grad():
            return np.asarray((self._compiled or self._forward)(*inputs).cpu())

    def _forward(self, tokens: Tensor, mask: Tensor, segments: Tensor) -> Tensor:
        if self._scores:
            kinds = segments if self._model.config.type_vocab_size > 1 else None
            logits: Tensor = self._model(tokens, attention_mask=mask, token_type_ids=kinds).logits
            return logits[:, None].float()
        hidden: Tensor = self._model(input_ids=tokens, attention_mask=mask).last_hidden_state
        return hidden.float()
