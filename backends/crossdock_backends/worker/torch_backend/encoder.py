"""Runs a transformers encoder for embeddings."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from crossdock_backends.worker.runner import Floats, Ints
from crossdock_backends.worker.torch_backend.compiler import Compiled


class TorchEncoder:
    def __init__(self, model: Any, *, static_shapes: bool) -> None:
        self._model = model
        self._device = model.get_input_embeddings().weight.device
        self.static_shapes = static_shapes
        self._compiled = Compiled(self._forward, self._device) if static_shapes else None

    @property
    def compilations(self) -> int:
        return self._compiled.compilations if self._compiled else 0

    def run(self, tokens: Ints, mask: Ints) -> Floats:
        inputs = [torch.tensor(it, dtype=torch.int64, device=self._device) for it in (tokens, mask)]
        with torch.no_grad():
            return np.asarray((self._compiled or self._forward)(*inputs).cpu())

    def _forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        hidden: Tensor = self._model(input_ids=tokens, attention_mask=mask).last_hidden_state
        return hidden.float()
