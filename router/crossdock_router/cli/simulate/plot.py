"""Draws a replay, or a verdict."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import click

from crossdock_policies.policy.schema import Policy
from crossdock_policies.sim.day.load import FIRST_HOUR
from crossdock_policies.sim.results import Record, Sample, percentile
from crossdock_router.cli.simulate.report import HOURS_A_MONTH

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from crossdock_policies.sim.day.sizing import DaySizer
    from crossdock_policies.sim.day.verdict import Verdict
    from crossdock_router.cli.simulate.question import Question

_PERIODS = 40
_PRICES = 40


def check_can_draw(path: Path) -> None:
    """Raises if the plot could not be saved, so that no replay runs in vain."""
    if find_spec("matplotlib") is None:
        raise click.ClickException("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.BadParameter("the file must end in .png, .svg or .pdf", param_hint="--plot")
    if not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}", param_hint="--plot")


def draw(policy: Policy, records: Mapping[str, Record], path: Path) -> None:
    from matplotlib.figure import Figure

    samples = records["crossdock"].samples
    pools = list(dict.fromkeys(pool for sample in samples for pool in sample.slots))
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
        lanes = _slots_by_lane(samples, pool)
        minutes = [sample.at / 60 for sample in samples]
        axes.stackplot(minutes, *lanes, labels=["interactive", "batch"], colors=["#333", "#bbb"])
        axes.set(ylabel=f"{pool} slots (crossdock)")
        axes.legend(ncols=2, loc="upper right")
    figure.axes[-1].set(xlabel="minutes")
    save(figure, path)


def draw_verdict(question: Question, sizer: DaySizer, verdict: Verdict, path: Path) -> None:
    from matplotlib.figure import Figure

    fleet = verdict.fleet
    pools = [name for name, count in fleet.endpoints.items() if count]
    figure = Figure(figsize=(9, 4 + 2.3 * len(pools)), layout="constrained")
    figure.suptitle(f"Simulated: {question.servings['gpu'].model.name}", parse_math=False)
    costs, *uses = figure.subplots(1 + len(pools), height_ratios=[1.7] + [1] * len(pools))
    _draw_costs(costs, question, sizer, verdict)
    for axes, pool in zip(uses, pools, strict=True):
        slots = fleet.strategy.policy.pools[pool].max_concurrency
        hours = [sample.at / sizer.workload.seconds * 24 for sample in fleet.samples]
        lanes = ([held / slots for held in lane] for lane in _slots_by_lane(fleet.samples, pool))
        axes.stackplot(hours, *lanes, labels=["chat", "jobs and agents"], colors=["#246", "#9bd"])
        axes.axhline(fleet.endpoints[pool], color="black", linestyle=":", label="the fleet")
        axes.set_xticks(
            range(0, 25, 4), [f"{(FIRST_HOUR + h) % 24:02}:00" for h in range(0, 25, 4)]
        )
        axes.set(xlim=(0, 24), ylim=(0, fleet.endpoints[pool] * 1.3))
        axes.set(ylabel=f"{pool.upper()} endpoints' slots in use")
        axes.legend(ncols=3, loc="upper right", frameon=False)
    save(figure, path)


def _draw_costs(axes: Axes, question: Question, sizer: DaySizer, verdict: Verdict) -> None:
    tpu, yours = question.servings["tpu"], question.chip_prices["tpu"]
    flip = (verdict.flip_price or 0) / tpu.chips
    prices = [1.4 * max(yours, flip) * step / _PRICES for step in range(1, _PRICES + 1)]
    sizings = [sizer.size({"tpu": price * tpu.chips}) for price in prices]
    curves = {
        ("Crossdock", "-"): [each.fleets["crossdock"] for each in sizings],
        ("best baseline", "--"): [each.best_baseline and each.best_baseline[1] for each in sizings],
        ("GPUs only", ":"): [each.fleets["gpu-only"] for each in sizings],
    }
    for (label, style), fleets in curves.items():
        if costs := [fleet.usd_per_hour * HOURS_A_MONTH for fleet in fleets if fleet]:
            axes.plot(prices, costs, style, label=label, linewidth=2)
    axes.axvline(yours, color="black", linewidth=1, label=f"your price, ${yours:.2f}")
    if flip:
        axes.axvline(flip, color="grey", linestyle="-.", label=f"the answer flips, ${flip:.2f}")
    axes.set(xlabel=f"dollars for one {tpu.chip} chip-hour", ylabel="dollars a month")
    axes.set(xlim=(0, prices[-1]), ylim=(0, axes.get_ylim()[1] * 1.05))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.legend(loc="lower right")


def save(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None


def _slots_by_lane(samples: list[Sample], pool: str) -> list[list[int]]:
    return [[sample.slots.get(pool, (0, 0))[lane] for sample in samples] for lane in (0, 1)]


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
