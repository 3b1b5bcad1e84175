"""The options that describe a day and two kinds of chip, in place of traces and a policy."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from crossdock_router.cli.options import DURATION

_MAX_TOKENS = 1_000_000


def _number(low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = float(text.removeprefix("$"))
        if not low <= value <= high:  # unlike click.FloatRange, this refuses "nan"
            raise ValueError(f"must be from {low:g} to {high:g}")
        return value

    return number


def _lengths(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,7})/([0-9]{1,7})", text.strip())
    if not match or not all(0 < int(part) <= _MAX_TOKENS for part in match.groups()):
        raise ValueError(f"expected two counts from 1 to {_MAX_TOKENS:,}, such as 1200/300")
    return int(match[1]), int(match[2])


_PRICE = {"type": _number(0.01, 1000), "metavar": "USD", "help": "For one chip and one hour."}
_LENGTHS = {"type": _lengths, "metavar": "IN/OUT"}
_OPTIONS: dict[str, dict[str, Any]] = {
    "calls_per_second": {
        "type": _number(0.01, 1000),
        "metavar": "RATE",
        "help": "Chat's mean rate over a day.",
    },
    "tokens": _LENGTHS | {"default": "1200/300", "help": "A chat call's mean lengths."},
    "job_lines": {"type": click.IntRange(0, 10**8), "default": 0, "help": "Job lines a day."},
    "line_tokens": _LENGTHS | {"default": "1000/2000", "help": "A job line's mean lengths."},
    "agent_runs": {"type": click.IntRange(0, 10**7), "default": 0, "help": "Agent runs a day."},
    "ttft": {"type": DURATION, "default": "1s", "help": "Chat's p95 goal for the first token."},
    "tpot": {"type": DURATION, "default": "50ms", "help": "Chat's p95 goal for each later token."},
    "gpu": {"metavar": "CHIP", "default": "h100"},
    "gpu_price": _PRICE,
    "tpu": {"metavar": "CHIP", "default": "v6e"},
    "tpu_price": _PRICE,
    "profile": {
        "type": (click.Choice(["gpu", "tpu"]), click.File("rb")),
        "multiple": True,
        "metavar": "gpu|tpu FILE",
        "help": "What --fit printed, in place of the built-in speeds.",
    },
    "on_demand": {
        "type": click.Choice(["gpu", "tpu"]),
        "multiple": True,
        "help": "This pool is autoscaled, and paid for only while it is up.",
    },
    "write_policy": {
        "type": click.Path(dir_okay=False, path_type=Path),
        "help": "Write the cheapest fleet as a policy, to a new file.",
    },
}
NAMES = tuple(_OPTIONS)


def declare(command: Callable[..., None]) -> Callable[..., None]:
    for name, keys in reversed(_OPTIONS.items()):
        command = click.option("--" + name.replace("_", "-"), show_default=True, **keys)(command)
    return command
