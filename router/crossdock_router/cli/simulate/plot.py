"""Draws a replay: first-token times, who holds the slots, and the lines that are left."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import click

from crossdock_policies.policy.schema import Policy
from crossdock_policies.sim.results import Record, percentile

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PERIODS = 40


def check_can_draw(path: Path) -> None:
    """Fail before the replays, not after them."""
    if find_spec("matplotlib") is None:
        raise click.ClickException("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.BadParameter("the file must end in .png, .svg or .pdf", param_hint="--plot")
    if not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}", param_hint="--plot")


def draw(policy: Policy, records: Mapping[str, Record], path: Path) -> None:
    from matplotlib.figure import Figure

    samples = records["crossdock"].samples
    pools = list(samples[0].slots) if samples else []
    figure = Figure(figsize=(9, 2.2 * (2 + len(pools))), layout="constrained")
    figure.suptitle("Simulated replay")
    waits, backlog, *slots = figure.subplots(2 + len(pools), sharex=True)
    for name, record in records.items():
        _draw_waits(waits, name, record)
        minutes = [sample.at / 60 for sample in record.samples]
        backlog.plot(minutes, [sample.lines_left for sample in record.samples])
    if goal := policy.lanes.interactive.ttft_p95:
        waits.axhline(goal * 1000, color="black", linestyle=":", label="goal")
    waits.set(ylabel="first token p95 (ms)")
    waits.legend(ncols=5, loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
    backlog.set(ylabel="job lines left")
    for axes, pool in zip(slots, pools, strict=True):
        lanes = zip(*(sample.slots[pool] for sample in samples), strict=True)
        minutes = [sample.at / 60 for sample in samples]
        axes.stackplot(minutes, *lanes, labels=["interactive", "batch"], colors=["#333", "#bbb"])
        axes.set(ylabel=f"{pool} slots (crossdock)")
        axes.legend(ncols=2, loc="upper right")
    figure.axes[-1].set(xlabel="minutes")
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None


def _draw_waits(axes: Axes, name: str, record: Record) -> None:
    width = max(record.seconds, 1.0) / _PERIODS
    chat = (call for call in record.calls if call.lane == "interactive")
    minutes, milliseconds = [], []
    for period, calls in groupby(chat, key=lambda call: call.at // width):
        waits = sorted(call.first_token_seconds for call in calls if call.first_token_seconds)
        if slow := percentile(waits, 0.95):
            minutes.append((period + 0.5) * width / 60)
            milliseconds.append(slow * 1000)
    axes.plot(minutes, milliseconds, label=name)
    if milliseconds and max(milliseconds) > 20 * min(milliseconds):
        axes.set_yscale("log")
