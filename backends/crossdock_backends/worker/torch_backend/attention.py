"""Attention over a paged KV cache, plugged into transformers' attention interface."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from crossdock_backends.worker.runner import PAGE_TOKENS, StepInterruptedError
from crossdock_backends.worker.torch_backend.batch import Batch


class PagedAttention:
    """The attention of one step. A layer's cache is [slots, 2, KV heads, head size]."""

    def __init__(
        self,
        batch: Batch,
        caches: list[Tensor],
        windows: list[int | None],
        interrupted: Callable[[], bool] | None,
    ) -> None:
        self._batch = batch
        self._caches = caches
        self._windows = windows
        self._interrupted = interrupted
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        """Takes [1, heads, tokens, head size] and gives [1, tokens, heads, head size]."""
        if self._interrupted is not None and self._interrupted():
            raise StepInterruptedError
        cache = self._caches[layer]
        cache.index_copy_(0, self._batch.slots, torch.stack((key[0], value[0])).permute(2, 0, 1, 3))
        _, _, kv_heads, size = cache.shape
        pages = cache.view(-1, PAGE_TOKENS * 2 * kv_heads * size)
        sharing = query.shape[1] // kv_heads
        queries = query[0].transpose(0, 1)

        outputs, start = [], 0
        for group, table in enumerate(self._batch.page_tables):
            rows, length = self._batch.query_positions[group].shape
            seen = pages.index_select(0, table.view(-1)).view(rows, -1, 2, kv_heads, size)
            keys, values = seen.permute(2, 0, 3, 1, 4).unbind()
            # Heads that share a KV head pose as more queries, so that no key is repeated.
            own = queries[start : start + rows * length].view(rows, length, kv_heads, sharing, size)
            own = own.transpose(1, 2).reshape(rows, kv_heads, length * sharing, size)
            mask = self._mask(group, self._windows[layer], sharing, query.dtype)
            mixed = scaled_dot_product_attention(own, keys, values, mask, scale=scale)
            mixed = mixed.unflatten(2, (length, sharing)).transpose(1, 2)
            outputs.append(mixed.reshape(1, rows * length, kv_heads * sharing, size))
            start += rows * length
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def _mask(self, group: int, window: int | None, sharing: int, dtype: torch.dtype) -> Tensor:
        if (group, window) not in self._masks:
            positions = self._batch.query_positions[group]
            positions = positions[:, :, None].expand(-1, -1, sharing).flatten(1)
            keys = self._batch.page_tables[group].shape[1] * PAGE_TOKENS
            behind = positions[:, None, :, None] - torch.arange(keys, device=positions.device)
            hidden = behind < 0 if window is None else (behind < 0) | (behind >= window)
            zeros = torch.zeros_like(hidden, dtype=dtype)
            self._masks[group, window] = zeros.masked_fill(hidden, torch.finfo(dtype).min)
        return self._masks[group, window]
