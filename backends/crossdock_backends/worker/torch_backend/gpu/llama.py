"""The Llama family's forward pass with ten device operations a layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from crossdock_backends.worker.runner import StepInterruptedError
from crossdock_backends.worker.torch_backend.batch import Batch
from crossdock_backends.worker.torch_backend.gpu import kernels
from crossdock_backends.worker.torch_backend.paged_model import Attend, PagedModel

_FAMILY = ("llama", "mistral", "qwen2", "qwen3")


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def _merged(*modules: Any) -> _Linear:
    """The modules keep views of the result, so the plain path still works and costs no memory."""
    weight = torch.cat([module.weight for module in modules])
    for module, view in zip(modules, weight.split([len(m.weight) for m in modules]), strict=True):
        module.weight.data = view
    has_bias = modules[0].bias is not None
    return _Linear(weight, torch.cat([module.bias for module in modules]) if has_bias else None)


class _Layer(NamedTuple):
    module: Any
    queries_keys_values: _Linear
    gate_and_up: _Linear
    head_gains: Tensor | None

    @classmethod
    def of(cls, module: Any) -> "_Layer":
        own, mlp = module.self_attn, module.mlp
        gains = (
            torch.stack([own.q_norm.weight, own.k_norm.weight]) if hasattr(own, "q_norm") else None
        )
        projections = _merged(own.q_proj, own.k_proj, own.v_proj)
        return cls(module, projections, _merged(mlp.gate_proj, mlp.up_proj), gains)


def can_fuse(model: PagedModel) -> bool:
    config = model.module.config
    return config.model_type in _FAMILY and config.hidden_act == "silu"


class FusedLlama:
    """Runs a `PagedModel`'s weights on its KV cache, through fused kernels."""

    def __init__(self, model: PagedModel, max_positions: int) -> None:
        self._model, self._body = model, model.module.model
        self._epsilon = model.module.config.rms_norm_eps
        self._layers = [_Layer.of(each) for each in self._body.layers]
        # transformers knows every kind of RoPE scaling, so it makes the table.
        positions = torch.arange(max_positions, device=model.device)
        cos, sin = self._body.rotary_emb(positions.float(), positions[None])
        self._angles = torch.cat([each[0].chunk(2, 1)[0] for each in (cos, sin)], 1)

    def logits(
        self,
        batch: Batch,
        last: Tensor,
        attention: Attend,
        interrupted: Callable[[], bool] | None = None,
    ) -> Tensor:
        model, epsilon = self._model, self._epsilon
        residual, update = self._body.embed_tokens(batch.known_tokens(last)), None
        for layer, cache, window in zip(self._layers, model.caches, model.windows, strict=True):
            if interrupted is not None and interrupted():
                raise StepInterruptedError
            module = layer.module
            normed = kernels.add_and_norm(residual, update, module.input_layernorm.weight, epsilon)
            merged = linear(normed, *layer.queries_keys_values)
            queries = kernels.rotate_and_cache(
                merged, cache, batch, self._angles, layer.head_gains, epsilon
            )
            mixed = attention(queries, cache, window, module.self_attn.scaling)
            update = module.self_attn.o_proj(mixed.flatten(1))
            gain = module.post_attention_layernorm.weight
            normed = kernels.add_and_norm(residual, update, gain, epsilon)
            update = module.mlp.down_proj(kernels.gated_silu(linear(normed, *layer.gate_and_up)))
        normed = kernels.add_and_norm(residual, update, self._body.norm.weight, epsilon)
        logits: Tensor = model.module.lm_head(normed[batch.wanted]).float()
        return logits
