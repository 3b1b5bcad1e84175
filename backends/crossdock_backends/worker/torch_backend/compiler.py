"""`torch.compile` for fixed shapes, with a count of the graphs that it has built."""

from collections.abc import Callable
from typing import Any

import torch

# On a CPU this only rehearses an accelerator: the same graphs are traced, but no C++ is built.
_BACKENDS = {"tpu": "tpu", "cuda": "inductor", "cpu": "aot_eager"}
_MAX_SHAPES = 1024


class Compiled:
    """A function under `torch.compile`, which counts its compilations."""

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.compilations = 0
        self._backend: Any = torch._dynamo.lookup_backend(_BACKENDS[device.type])
        self._function = torch.compile(
            function, backend=self._compile, dynamic=False, fullgraph=True
        )

    def __call__(self, *arguments: Any) -> Any:
        # Dynamo gives up after eight shapes unless it is told otherwise.
        limits = {"recompile_limit": _MAX_SHAPES, "accumulated_recompile_limit": _MAX_SHAPES}
        with torch.no_grad(), torch._dynamo.config.patch(limits):
            return self._function(*arguments)

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
        self.compilations += 1
        return self._backend(graph, inputs)
