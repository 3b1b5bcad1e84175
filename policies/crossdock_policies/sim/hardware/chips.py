"""Peak figures of chips, and how much of them engines reach. docs/simulator.md cites both."""

import re
from collections.abc import Mapping
from typing import NamedTuple


class Efficiency(NamedTuple):
    """How much of a chip's peak figures an engine reaches.

    `python -m benchmarks sim-published --fit` prints these.
    """

    arithmetic: float
    """The share of peak FLOPS that is reached."""
    bandwidth: float
    experts: float
    """The speed of a mixture of experts' arithmetic, beside a dense model's."""
    link_gb_per_second: float
    """The rate at which the chips of one endpoint exchange activations."""
    layer_microseconds: float
    """The fixed time of one layer in one step."""


class Chip(NamedTuple):
    """An accelerator's peak figures, as its maker gives them."""

    accelerator: str
    teraflops: Mapping[str, float]
    """Dense TFLOPS, for each precision that the chip supports."""
    memory_gib: float
    gb_per_second: float
    efficiency_of: str
    """The chip whose fitted efficiency stands in for this one's."""


EFFICIENCIES = {
    "h100": Efficiency(0.648, 0.645, 0.297, 264.0, 25.6),
    "h200": Efficiency(0.61, 0.696, 0.753, 292.0, 19.8),
    "b200": Efficiency(0.452, 0.589, 0.852, 576.0, 67.3),
    "v6e": Efficiency(0.406, 0.884, 0.6, 180.0, 28.9),
    "tpu7x": Efficiency(0.315, 0.95, 0.136, 174.0, 12.6),
}
ERRORS = {
    ("any", False): (-0.13, 0.71),
    ("any", True): (-0.43, 1.33),
    ("b200", False): (-0.06, 0.22),
    ("b200", True): (0.00, 1.33),
    ("borrowed", False): (-0.16, 0.71),
    ("borrowed", True): (-0.45, 1.44),
    ("h100", False): (-0.12, 0.35),
    ("h200", False): (-0.13, 0.60),
}
"""The min and max error in throughput, by chip and by whether the model is a mixture of experts.

`sim-published` prints these from the runs that were not fitted. A chip with too few runs takes the
span of "any" chip. "borrowed" adds the runs as repeated with another chip's efficiency.
"""
CHIPS = {
    "l4": Chip("gpu", {"bf16": 121, "fp8": 242}, 24, 300, "h100"),
    "l40s": Chip("gpu", {"bf16": 362, "fp8": 733}, 45, 864, "h100"),
    "a100": Chip("gpu", {"bf16": 312}, 80, 2039, "h100"),
    "h100": Chip("gpu", {"bf16": 989, "fp8": 1979}, 80, 3350, "h100"),
    "h200": Chip("gpu", {"bf16": 989, "fp8": 1979}, 141, 4800, "h200"),
    "b200": Chip("gpu", {"bf16": 2250, "fp8": 4500, "fp4": 9000}, 180, 7700, "b200"),
    "b300": Chip("gpu", {"bf16": 2250, "fp8": 4500, "fp4": 14_000}, 268, 7750, "b200"),
    "v5e": Chip("tpu", {"bf16": 197}, 16, 820, "v6e"),
    "v5p": Chip("tpu", {"bf16": 459}, 96, 2460, "v6e"),
    "v6e": Chip("tpu", {"bf16": 918, "fp8": 918}, 32, 1638, "v6e"),
    "tpu7x": Chip("tpu", {"bf16": 2307, "fp8": 4600}, 192, 7370, "tpu7x"),
}
_OTHER_NAMES = {
    "ironwood": "tpu7x",
    "v7": "tpu7x",
    "trillium": "v6e",
    "v6lite": "v6e",
    "v5lite": "v5e",
}


def chip_named(text: str) -> str | None:
    """The chip in a name such as "NVIDIA H200 SXM" or "tpu-v6e-slice"."""
    for name in (*CHIPS, *_OTHER_NAMES):
        if re.search("[ _-]?".join(name) + r"(?!\d)", text.lower()):
            return _OTHER_NAMES.get(name, name)
    return None
