"""Rotary position embeddings, with the scalings that the Llama family uses."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from crossdock_backends.worker.errors import WorkerError


class Rope:
    """A model's rotary frequencies, after scaling."""

    def __init__(self, parameters: dict[str, Any], head_size: int, max_positions: int) -> None:
        kind = parameters.get("rope_type", "default")
        plain = float(parameters["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
        factor = parameters.get("factor") or 1.0
        self._gain = 1.0
        # Each scaling slows some share of each frequency by `factor`.
        slowed: float | NDArray[np.float64]
        if kind in ("default", "dynamic"):  # Dynamic scaling starts past the model's length.
            slowed = 0.0
        elif kind == "linear":
            slowed = 1.0
        elif kind == "llama3":
            turns = parameters["original_max_position_embeddings"] * plain / math.tau
            low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
            slowed = np.clip((high - turns) / (high - low), 0, 1)
        elif kind == "yarn":
            original = parameters["original_max_position_embeddings"]
            factor = parameters.get("factor") or max_positions / original
            slowed = _yarn_ramp(parameters, head_size)
            self._gain = _yarn_gain(parameters, factor)
        else:
            raise WorkerError(f"The JAX worker lacks '{kind}' rope scaling. Use --framework torch.")
        self._frequencies = (plain * (1 - slowed + slowed / factor)).astype(np.float32)

    def at(self, positions: Array) -> Array:
        """Cosines and sines, as [2, tokens, 1, half the head size]."""
        angles = positions.astype(np.float32)[:, None, None] * self._frequencies
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * self._gain


def _yarn_ramp(parameters: dict[str, Any], head_size: int) -> NDArray[np.float64]:
    def pair_that_turns(times: float) -> float:
        wavelength = parameters["original_max_position_embeddings"] / times
        return head_size / 2 * math.log(wavelength / math.tau, parameters["rope_theta"])

    first = pair_that_turns(parameters.get("beta_fast") or 32)
    last = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return np.clip((np.arange(head_size // 2) - first) / ((last - first) or 0.001), 0, 1)


def _yarn_gain(parameters: dict[str, Any], factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if parameters.get("attention_factor") is not None:
        return float(parameters["attention_factor"])
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return gain(parameters["mscale"]) / gain(parameters["mscale_all_dim"])
    return gain(1)
