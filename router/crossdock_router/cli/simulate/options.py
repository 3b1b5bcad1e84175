"""The options of `crossdock simulate`, in one table for each way to use it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from crossdock_policies.policy.durations import parse_duration
from crossdock_router.cli.options import DURATION, Parsed, pairs

Table = dict[str, dict[str, Any]]
"""The arguments of `click.option`, by the option's name."""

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


def _period(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("must be more than 0")
    return seconds


_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_NEW_FILE = click.Path(dir_okay=False, path_type=Path)
_PERIOD = Parsed("duration", _period)
_PRICE = {"type": _number(0.01, 1000), "metavar": "USD", "help": "For one chip and one hour."}
_LENGTHS = {"type": _lengths, "metavar": "IN/OUT"}

MODEL: Table = {
    "model": {
        "metavar": "NAME|CONFIG",
        "help": "The model's name or its config.json. With --fit: its name on the endpoint.",
    },
    "precision": {
        "multiple": True,
        "metavar": "[POOL=]bf16|fp8|fp4",
        "help": "[default: the model's own]",
    },
    "chips": {
        "multiple": True,
        "metavar": "[POOL=]N",
        "help": "Chips to an endpoint.  [default: 1 with --policy, or else enough for the model]",
    },
}
DAY: Table = {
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
    "write_policy": {"type": _NEW_FILE, "help": "Write the cheapest fleet to a new policy file."},
}
TRACES: Table = {
    "policy": {"type": _FILE, "help": "The policy to run."},
    "interactive": {"type": _FILE, "help": "A trace of calls: Azure CSV or Mooncake JSON Lines."},
    "batch": {"type": _FILE, "help": "A trace to run as job lines."},
    "job_every": {
        "type": _PERIOD,
        "default": "10m",
        "help": "Each such period of the batch trace is one job, submitted at its start.",
    },
    "load": {
        "type": Parsed("float", _number(0.01, 1000)),
        "default": 1.0,
        "help": "Play the traces this many times faster.",
    },
    "endpoints": {
        "multiple": True,
        "metavar": "POOL=N",
        "help": "Give a pool N endpoints in place of those that the policy lists, or of scale.max.",
    },
    "spot_trace": {
        "multiple": True,
        "metavar": "POOL=FILE",
        "callback": pairs,
        "help": "A spot pool's availability, in SkyPilot's format.  [default: generated]",
    },
    "spot_notice": {
        "type": DURATION,
        "default": "15s",
        "help": "How long a reclaimed endpoint goes on working.",
    },
    "spot_seed": {"default": 1, "help": "Draws the generated availability."},
}
DAY_OR_TRACES: Table = {
    "deadline": {
        "type": _PERIOD,
        "help": "Each job's deadline.  [default: the policy's, at most 1h; with no policy, 08:00]",
    },
    "size": {"is_flag": True, "help": "Search for the cheapest fleet that meets the goals."},
    "baselines/--no-baselines": {"default": True, "help": "Compare with simpler strategies."},
    "plot": {"type": _NEW_FILE, "help": "Draw the result to a .png, .svg or .pdf file."},
}
FIT: Table = {
    "fit": {"metavar": "URL", "help": "Measure an idle endpoint and print a pool's profile."},
    "fit_pool": {"metavar": "POOL", "help": "Print a profile from a live pool's recent calls."},
    "concurrency": {
        "type": click.IntRange(2, 1024),
        "default": 8,
        "help": "With --fit: the most calls at once.",
    },
    "prefill_chunk": {
        "type": click.IntRange(1, 10**9),
        "metavar": "TOKENS",
        "default": 2048,
        "help": "With --fit: the most tokens that the engine takes in one step.",
    },
    "key_env": {"metavar": "VARIABLE", "help": "With --fit: where the engine's API key is."},
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def first_given(table: Table) -> str | None:
    """The flag of the first of these options that the user gave."""
    source_of = click.get_current_context().get_parameter_source
    return next((flag_of(n) for n in table if source_of(n) != ParameterSource.DEFAULT), None)


def declare(command: Callable[..., None]) -> Callable[..., None]:
    for name, keys in reversed((MODEL | DAY | TRACES | DAY_OR_TRACES | FIT).items()):
        command = click.option(flag_of(name), show_default=True, **keys)(command)
    return command
