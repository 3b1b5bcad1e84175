"""A transformers decoder whose attention reads and writes our KV cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface

from crossdock_backends.worker.errors import WorkerError
from crossdock_backends.worker.runner import PAGE_TOKENS, StepInterruptedError
from crossdock_backends.worker.torch_backend.batch import Batch

Attend = Callable[[Tensor, Tensor, int | None, float], Tensor]
"""Takes queries as [tokens, heads, head size], a layer's cache, its window and the scale."""

_ATTENTION_NAME = "crossdock"
_UNSUPPORTED_OPTIONS = {"softcap": "soft-capped attention", "s_aux": "attention sinks"}


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for option, feature in _UNSUPPORTED_OPTIONS.items():
        if options.get(option) is not None:
            raise WorkerError(f"This model uses {feature}, which the torch worker lacks.")
    return options["crossdock_step"].attend(module.layer_idx, query, key, value, scaling), None


class _Step(NamedTuple):
    batch: Batch
    attention: Attend
    caches: list[Tensor]
    windows: list[int | None]
    interrupted: Callable[[], bool] | None

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        """Takes [1, heads, tokens, head size] and gives [1, tokens, heads, head size]."""
        if self.interrupted is not None and self.interrupted():
            raise StepInterruptedError
        cache = self.caches[layer]
        written = torch.stack((key[0], value[0])).permute(2, 0, 1, 3)
        cache.index_put_((self.batch.pages, self.batch.places), written)
        scale = query.shape[3] ** -0.5 if scale is None else scale
        return self.attention(query[0].transpose(0, 1), cache, self.windows[layer], scale)[None]


class _Probe:
    """Stands in for attention once, to learn what each layer would cache."""

    def __init__(self) -> None:
        self.shapes: dict[int, tuple[int, int]] = {}
        self.group = 1

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        if key.shape != value.shape or layer in self.shapes:
            raise WorkerError("This model's form of attention is not supported.")
        self.shapes[layer] = key.shape[1], key.shape[3]
        self.group = max(self.group, query.shape[1] // key.shape[1])
        return query.transpose(1, 2)


class PagedModel:
    """A transformers model with a paged KV cache."""

    def __init__(self, model: Any, windows: list[int | None]) -> None:
        self.module = model
        self.windows = windows
        self.caches: list[Tensor] = []
        embedding = model.get_input_embeddings().weight
        self.device: torch.device = embedding.device
        self.dtype: torch.dtype = embedding.dtype
        self.vocab_size: int = model.config.vocab_size

        probe = _Probe()
        if model.is_backend_compatible() and not getattr(model, "_is_stateful", False):
            AttentionInterface.register(_ATTENTION_NAME, _attention)
            model.set_attn_implementation(_ATTENTION_NAME)
            zero = torch.zeros(1, dtype=torch.int64, device=self.device)
            self._call(zero, zero, zero, probe)
        if len(probe.shapes) != len(windows) or model.config.model_type.endswith("bert"):
            raise WorkerError(
                f"The torch worker cannot run {type(model).__name__}. It needs a decoder-only "
                "model on transformers' attention interface, or a sentence-transformers model."
            )
        self._shapes = [probe.shapes[layer] for layer in range(len(windows))]
        self.group = probe.group
        """The most query heads that share one KV head."""
        self.head_size = max(size for _, size in self._shapes)

    @property
    def token_bytes(self) -> int:
        return sum(2 * heads * size * self.dtype.itemsize for heads, size in self._shapes)

    def allocate(self, pages: int) -> None:
        """Allocates each layer's KV cache, as [pages, tokens, 2, KV heads, head size]."""
        self.caches = [
            torch.zeros(pages + 1, PAGE_TOKENS, 2, *shape, dtype=self.dtype, device=self.device)
            for shape in self._shapes
        ]

    def logits(
        self,
        batch: Batch,
        last: Tensor,
        attention: Attend,
        interrupted: Callable[[], bool] | None = None,
    ) -> Tensor:
        """The logits of the batch's wanted tokens."""
        step = _Step(batch, attention, self.caches, self.windows, interrupted)
        return self._call(batch.known_tokens(last), batch.positions, batch.wanted, step)

    def _call(
        self, tokens: Tensor, positions: Tensor, wanted: Tensor, step: _Step | _Probe
    ) -> Tensor:
        output = self.module(
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=wanted,
            use_cache=False,
            crossdock_step=step,
        )
        logits: Tensor = output.logits[0].float()
        return logits
