"""Linear layers for x86 CPUs, with weights laid out once for oneDNN.

Torch's default kernel rearranges the weight on every call, which costs more than the
multiplication when a batch is small. These are the operators that Inductor emits for frozen models.
"""

import platform

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_TYPICAL_ROWS = 16


class PackedLinear(nn.Module):
    """A linear layer whose weight is already in oneDNN's layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
        self.bias = None if bias is None else bias.detach()
        self._linear = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self._linear(inputs, self.weight, self.bias, "none", [], "")
        return outputs


def pack_linears(model: nn.Module, dtype: torch.dtype) -> None:
    """Leaves the model as it is where oneDNN has no kernel for this CPU and dtype."""
    if platform.machine() not in ("x86_64", "AMD64") or not torch.backends.mkldnn.is_available():
        return
    if dtype == torch.float16 or (
        dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    ):
        return
    for parent in [module for module in model.modules() if any(module.children())]:
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                setattr(parent, name, PackedLinear(child.weight, child.bias))
            elif type(child) is Conv1D:
                setattr(parent, name, PackedLinear(child.weight.T, child.bias))
