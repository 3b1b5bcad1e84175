"""Prints and draws the advice."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from crossdock_policies.sim.advice.bill import ON_DEMAND, SPOT, Plan, Purchase
from crossdock_router.cli.output import print_json, print_table, say
from crossdock_router.cli.simulate import plot
from crossdock_router.cli.simulate.report import HOURS_A_MONTH, monthly


class Advice(NamedTuple):
    """The plans, with the best first, and what they rest on."""

    plans: Mapping[str, Plan]
    today_usd_per_hour: float | None
    first_hour: int
    hours: int
    calls: int
    jobs: int
    speeds: Mapping[str, str]
    pinned: list[str]
    notes: list[str]

    @property
    def best(self) -> Plan:
        return next(iter(self.plans.values()))


def print_advice(advice: Advice) -> None:
    hours = f"{advice.hours // 24} d" if advice.hours % 24 == 0 else f"{advice.hours} h"
    demand = f"chat calls: {advice.calls:,}; jobs: {advice.jobs:,}"
    say(f"Simulated, from {hours} of history ({demand})\n")
    titles = ["chip", "term", "endpoints", "mean", "$/endpoint-hour", "a month"]
    print_table(titles, map(_row, advice.best.purchases))
    today = advice.today_usd_per_hour
    beside = "Today's bill is unknown, since a pool has no price in the policy."
    beside = beside if today is None else f"Today's costs {monthly(today)}."
    say(f"\nThis fleet costs {monthly(advice.best.usd_per_hour)}. {beside}")
    for title, plan in advice.plans.items():
        if plan.purchases != advice.best.purchases:
            fleet = ", ".join(f"{_size(each)} {each.chip} {each.term}" for each in plan.purchases)
            say(f"With {title}: {monthly(plan.usd_per_hour)}, for {fleet}.")
    say()
    speeds = [f"Speed of {chip}: {source}." for chip, source in advice.speeds.items()]
    say("\n".join([*speeds, *advice.pinned, *advice.notes]))


def print_advice_json(advice: Advice) -> None:
    def purchase(each: Purchase) -> dict[str, Any]:
        named = ("chip", "term", "endpoints", "usd_per_endpoint_hour")
        return {name: getattr(each, name) for name in named} | {
            "mean_endpoints": fmean(each.by_hour),
            "usd_per_month": each.usd_per_hour * HOURS_A_MONTH,
        }

    plans = [
        {
            "with": title,
            "usd_per_month": plan.usd_per_hour * HOURS_A_MONTH,
            "fleet": [purchase(each) for each in plan.purchases],
        }
        for title, plan in advice.plans.items()
    ]
    today = advice.today_usd_per_hour and advice.today_usd_per_hour * HOURS_A_MONTH
    bills = {"simulated": True, **plans[0], "today_usd_per_month": today, "alternatives": plans[1:]}
    basis = ("hours", "calls", "jobs", "speeds", "pinned", "notes")
    print_json(bills | {name: getattr(advice, name) for name in basis})


def draw_day(advice: Advice, path: Path) -> None:
    from matplotlib.figure import Figure

    def mean_day(values: Sequence[float]) -> list[float]:
        return [fmean(values[(hour - advice.first_hour) % 24 :: 24] or [0]) for hour in range(25)]

    purchases = advice.best.purchases
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    labels = [f"{each.chip} {each.term}" for each in purchases]
    axes.stackplot(range(25), *(mean_day(p.by_hour) for p in purchases), labels=labels, step="post")
    axes.set_title(f"Simulated: the mean day, at {monthly(advice.best.usd_per_hour)}")
    axes.set_xticks(range(0, 25, 4), [f"{hour:02}:00" for hour in range(0, 25, 4)])
    axes.set(xlim=(0, 24), xlabel="UTC", ylabel="endpoints paid for")
    figure.legend(ncols=4, loc="outside lower center", frameon=False)
    plot.save(figure, path)


def _row(each: Purchase) -> tuple[str, ...]:
    prices = f"${each.usd_per_endpoint_hour:,.2f}", f"${each.usd_per_hour * HOURS_A_MONTH:,.0f}"
    return each.chip, each.term, _size(each), f"{fmean(each.by_hour):,.2f}", *prices


def _size(purchase: Purchase) -> str:
    return "up to " * (purchase.term in (ON_DEMAND, SPOT)) + f"{purchase.endpoints:,}"
