"""The speed of a model on some chips.

Prefill is bound by arithmetic and by the links between chips, and decoding by memory
bandwidth. How much of each peak an engine reaches is fitted to published runs.
"""

from dataclasses import dataclass

from crossdock_policies.policy.schema import Pool, Profile
from crossdock_policies.sim.hardware.chips import (
    CHIPS,
    EFFICIENCIES,
    ERRORS,
    Efficiency,
    chip_named,
)
from crossdock_policies.sim.hardware.models import WEIGHT_BYTES, Model, ModelError, model_named

_USABLE_MEMORY = 0.9
_MIN_CACHE_TOKENS = 8192
_ROOMY_WEIGHTS = 0.7
"""The max share of usable memory for weights, which leaves enough KV cache for batching."""
_USUAL_BATCH = 64
"""A step reads the experts that this many tokens choose."""


@dataclass(frozen=True, slots=True)
class Serving:
    """One endpoint's model, chips and precision."""

    model: Model
    chip: str
    chips: int
    precision: str

    @classmethod
    def roomy(cls, model: Model, chip: str, precision: str) -> "Serving":
        """The serving with the fewest chips, a power of two, that leave 30% to the KV cache."""
        serving = cls(model, chip, 1, precision)
        while serving._weight_bytes > _ROOMY_WEIGHTS * serving._memory_bytes:
            serving = cls(model, chip, serving.chips * 2, precision)
        return serving

    def __str__(self) -> str:
        return f"{self.model.name} in {self.precision.upper()} on {self.chips} x {self.chip}"

    @property
    def basis(self) -> str:
        source = CHIPS[self.chip].efficiency_of
        words = "calibrated on published runs"
        if source != self.chip:
            words = f"rests on no published run, and borrows the efficiency of the {source}"
        if self.model.expert_parameters:
            words += "; for a mixture of experts it is often off by more than 25%, so use --fit"
        return words

    def check(self, pool: str) -> None:
        if self.precision not in (has := CHIPS[self.chip].teraflops):
            raise ModelError(
                f"the {self.chip} has no {self.precision.upper()}; "
                f"give --precision {pool}={list(has)[-1]}"
            )
        if self._cache_tokens < _MIN_CACHE_TOKENS:
            roomy = self.roomy(self.model, self.chip, self.precision).chips
            raise ModelError(
                f"{self} does not fit: its weights take {self._weight_bytes / 1e9:,.0f} GB of the "
                f"{self._memory_bytes / 1e9:,.0f} GB that can be used, and it needs a cache too; "
                f"give --chips {pool}={max(roomy, 2 * self.chips)}"
            )

    def profile(self, prompt_tokens: int = 1200, efficiency: Efficiency | None = None) -> Profile:
        """The serving's speed. The cost of attention grows with the usual `prompt_tokens`."""
        model, chip = self.model, CHIPS[self.chip]
        reached = efficiency or EFFICIENCIES[chip.efficiency_of]
        scale = self.chips * 1e12 * reached.arithmetic
        token = 2 * model.active_parameters / (chip.teraflops[self.precision] * scale)
        if model.expert_parameters:
            token /= reached.experts
        # Each layer sums its 2-byte activations over the chips twice, each time there and back.
        exchanged = 8 * model.layers * model.width * (1 - 1 / self.chips)
        token += exchanged / (reached.link_gb_per_second * 1e9)
        attending = 2 * model.attention_width * prompt_tokens / (chip.teraflops["bf16"] * scale)
        bytes_per_ms = self.chips * chip.gb_per_second * 1e6 * reached.bandwidth
        chosen = 1 - (1 - model.expert_share) ** _USUAL_BATCH
        weights = model.common_parameters + chosen * model.expert_parameters
        fixed_ms = model.layers * reached.layer_microseconds / 1000
        group = self.chip if chip.efficiency_of == self.chip else "borrowed"
        is_sparse = bool(model.expert_parameters)
        too_slow, too_fast = ERRORS.get((group, is_sparse), ERRORS["any", is_sparse])
        return Profile(
            prefill_tokens_per_second=1 / (token + attending),
            step_ms=weights * WEIGHT_BYTES[self.precision] / bytes_per_ms + fixed_ms,
            sequence_ms=token * 1000,
            context_ms=1000 * self._cache_bytes / bytes_per_ms,
            cache_tokens=self._cache_tokens,
            min_speed=round(1 / (1 + too_fast), 2),
            max_speed=round(1 / (1 + too_slow), 2),
        )

    @property
    def _weight_bytes(self) -> float:
        return self.model.parameters * WEIGHT_BYTES[self.precision]

    @property
    def _memory_bytes(self) -> float:
        return self.chips * CHIPS[self.chip].memory_gib * 2**30 * _USABLE_MEMORY

    @property
    def _cache_bytes(self) -> float:
        """One token's KV cache. A mixture of experts uses data parallelism, so has no copies."""
        copies = 1 if self.model.expert_parameters else max(1, self.chips / self.model.cache_heads)
        return self.model.cache_values * (2 if self.precision == "bf16" else 1) * copies

    @property
    def _cache_tokens(self) -> int:
        return int((self._memory_bytes - self._weight_bytes) / self._cache_bytes)


def profile_of(pool: Pool) -> tuple[Profile, str]:
    """The pool's profile, and where it came from."""
    if pool.profile is not None:
        return pool.profile, "its own profile"
    known = chip_named(pool.chip or "")
    chip = known or ("v6e" if pool.accelerator == "tpu" else "h100")
    serving = Serving.roomy(model_named("llama-3.1-8b"), chip, "bf16")
    words = f"an 8B model on {'one' if serving.chips == 1 else serving.chips} {chip}"
    if known:
        return serving.profile(), f"{words}; {serving.basis}"
    return serving.profile(), f"no profile or known chip: assumed {words}"
