"""Speed profiles of chips, worked out from their data sheets.

Each assumes one chip to an endpoint and a dense model of 8 billion parameters in BF16. Prefill is
bound by arithmetic and decoding by memory bandwidth. The two efficiencies were fitted to
Google's published token times for Llama-3.3-70B on eight v6e chips, and are rough elsewhere.
"""

import re
from typing import NamedTuple

from crossdock_policies.policy.schema import Pool, Profile

_ARITHMETIC_EFFICIENCY = 0.4
_BANDWIDTH_EFFICIENCY = 0.7
_USABLE_MEMORY = 0.9


class Chip(NamedTuple):
    teraflops: float
    memory_gb: float
    gb_per_second: float


# The Blackwells are TPU7x scaled by their measured throughput beside it (InferenceX).
CHIPS = {
    "h100": Chip(989, 80, 3350),
    "h200": Chip(989, 141, 4800),
    "v6e": Chip(918, 32, 1638),
    "tpu7x": Chip(2307, 192, 7370),
    "b200": Chip(2307 * 8903 / 9364, 192, 7370 * 8903 / 9364),
    "b300": Chip(2307 * 8925 / 9364, 192, 7370 * 8925 / 9364),
}
_OTHER_NAMES = {"ironwood": "tpu7x", "v7": "tpu7x", "trillium": "v6e"}


def chip_profile(
    chip: Chip, parameters: float = 8e9, cache_bytes_per_token: float = 131_072
) -> Profile:
    token_seconds = 2 * parameters / (chip.teraflops * 1e12 * _ARITHMETIC_EFFICIENCY)
    bytes_per_second = chip.gb_per_second * 1e9 * _BANDWIDTH_EFFICIENCY
    spare_bytes = chip.memory_gb * 1e9 * _USABLE_MEMORY - 2 * parameters
    return Profile(
        prefill_tokens_per_second=1 / token_seconds,
        step_ms=2 * parameters / bytes_per_second * 1000,
        sequence_ms=token_seconds * 1000,
        context_ms=1000 * cache_bytes_per_token / bytes_per_second * 1000,
        cache_tokens=int(spare_bytes / cache_bytes_per_token),
    )


def profile_of(pool: Pool) -> tuple[Profile, str]:
    """The pool's profile, and where it came from."""
    if pool.profile is not None:
        return pool.profile, "its own profile"
    written = re.sub("[^a-z0-9]", "", (pool.chip or "").lower())
    for name in (*CHIPS, *_OTHER_NAMES):
        if name in written:
            chip = _OTHER_NAMES.get(name, name)
            return chip_profile(CHIPS[chip]), f"an 8B model on one {chip}"
    chip = "v6e" if pool.accelerator == "tpu" else "h100"
    return chip_profile(CHIPS[chip]), f"no profile or known chip: assumed an 8B model on one {chip}"
