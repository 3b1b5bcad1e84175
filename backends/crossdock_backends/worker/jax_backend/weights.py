"""Reads safetensors files onto a JAX device."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from crossdock_backends.worker.download import weight_files
from crossdock_backends.worker.errors import WorkerError


class Linear(NamedTuple):
    """A linear layer's weight and bias."""

    weight: jax.Array  # [inputs, outputs]
    bias: jax.Array | None

    def __call__(self, inputs: jax.Array) -> jax.Array:
        outputs = multiply("...i,io->...o", inputs, self.weight)
        return outputs if self.bias is None else outputs + self.bias


def multiply(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """Multiplies in the dtype of `right` and sums in float32."""
    # Left alone, a TPU would round float32 to bfloat16, and a GPU to TF32.
    precision = "highest" if right.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts,
        left.astype(right.dtype),
        right,
        precision=precision,
        preferred_element_type=jnp.float32,
    )


class Weights:
    """A checkpoint's tensors, read by name onto a device."""

    def __init__(self, folder: Path, dtype: np.dtype[Any], device: Any) -> None:
        self._folder = folder
        self.dtype = dtype
        self.device = device
        self._files: dict[str, tuple[Any, str]] = {}
        for path in weight_files(folder):
            file = safe_open(path, framework="numpy")
            for stored in file.keys():  # noqa: SIM118 (it is not a dict)
                # The prefix depends on which class saved the model.
                name = re.sub(r"^((model|language_model|bert)\.)+", "", stored)
                self._files[name] = file, stored

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def host(self, name: str) -> NDArray[Any]:
        if name not in self._files:
            raise WorkerError(f"The checkpoint in {self._folder} lacks {name}.")
        file, stored = self._files[name]
        return np.asarray(file.get_tensor(stored))

    def put(self, array: NDArray[Any]) -> jax.Array:
        placed: jax.Array = jax.device_put(array, self.device)
        return placed

    def vector(self, name: str) -> jax.Array:
        return self.put(self.host(name).astype(np.float32))

    def linear(self, *names: str) -> Linear:
        """Layers that read the same input are joined, to make one larger multiplication."""
        weight = np.concatenate([self.host(f"{name}.weight") for name in names])
        bias = None
        if f"{names[0]}.bias" in self:
            joined = np.concatenate([self.host(f"{name}.bias") for name in names])
            bias = self.put(joined.astype(np.float32))
        return Linear(self.put(np.ascontiguousarray(weight.T).astype(self.dtype, copy=False)), bias)
