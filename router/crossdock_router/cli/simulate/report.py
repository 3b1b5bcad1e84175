"""Prints the simulator's results."""

import sys
from collections.abc import Callable, Mapping

import click
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from crossdock_policies.policy.durations import format_duration
from crossdock_policies.policy.schema import Policy
from crossdock_policies.policy.values import is_discovered
from crossdock_policies.sim.comparison import Comparison, Sizing
from crossdock_policies.sim.profiles import profile_of
from crossdock_policies.sim.results import Summary
from crossdock_policies.sim.sizing import Counts, SizedFleet

HOURS_A_MONTH = 730


def print_comparison(
    policy: Policy, comparison: Comparison, sources: Mapping[str, str], as_json: bool
) -> None:
    if as_json:
        click.echo(msgspec.json.encode(comparison).decode())
        return
    console, ours = new_console(), comparison.results["crossdock"]
    lines = f"{ours.calls:,} calls and {ours.jobs:,} jobs"
    console.print(f"Simulated: {lines} over {format_duration(round(ours.seconds))}")
    table = new_table(
        "", *(_titled(name, comparison.settings[name]) for name in comparison.results)
    )
    for title, cell in _rows(policy).items():
        table.add_row(title, *map(cell, comparison.results.values()))
    console.print(table)
    pools = new_table(
        "pool", "endpoints", "calls", "lines", "cost", "utilisation", "slots", "cached"
    )
    for pool in ours.pools:
        numbers = (f"{count:,}" for count in (pool.endpoints, pool.calls, pool.lines))
        shares = map(percent, (pool.utilisation, pool.slot_use, pool.prefix_hits))
        pools.add_row(pool.name, *numbers, dollars(pool.usd), *shares)
    console.print(pools)
    if comparison.least_usd_per_hour is not None:
        bound = dollars(comparison.least_usd_per_hour)
        console.print(f"Lower bound, with hindsight and fractions of endpoints: {bound} an hour")
    _print_assumptions(console, policy, sources)


def print_sizing(policy: Policy, sizing: Sizing, sources: Mapping[str, str], as_json: bool) -> None:
    if as_json:
        click.echo(msgspec.json.encode(sizing).decode())
        return
    console = new_console()
    console.print("Simulated: the cheapest fleet that meets the goals")
    table = new_table("strategy", "endpoints", "an hour", "within goal", "deadlines met")
    fleets: dict[str, SizedFleet | None] = sizing.fleets | {"lower bound": sizing.lower_bound}
    for name, fleet in fleets.items():
        if fleet is None:
            table.add_row(name, "none found")
            continue
        counts = fleet.endpoints
        if name == "gpu-only":
            counts = {policy.lanes.interactive.pools[0]: sum(counts.values())}
        result = fleet.result
        figures = (percent(result.within_goal), _deadlines(result)) if result else ()
        title = f"{name} {fleet.setting}".strip()
        table.add_row(title, fleet_words(counts), dollars(fleet.usd_per_hour), *figures)
    console.print(table)
    _print_assumptions(console, policy, sources)
    if ours := sizing.fleets["crossdock"]:
        found = {name: fleet.usd_per_hour for name, fleet in sizing.fleets.items() if fleet}
        cost = (
            f"The cheapest fleet is {fleet_words(ours.endpoints)}, at {monthly(ours.usd_per_hour)}."
        )
        console.print("\n" + " ".join([cost, *saving_sentences(found)]))


def saving_sentences(usd_per_hour: Mapping[str, float]) -> list[str]:
    """Crossdock against GPUs only and against the best baseline, where those found a fleet."""
    others = {name: usd for name, usd in usd_per_hour.items() if name != "crossdock" and usd}

    def against(name: str, words: str) -> str:
        saving = 1 - usd_per_hour["crossdock"] / others[name]
        gap = f"{abs(saving):.0%} {'less' if saving > 0 else 'more'} than"
        return f"{gap if abs(saving) > 0.005 else 'the same as'} {words} ({monthly(others[name])})"

    parts = [against("gpu-only", "GPUs only")] if "gpu-only" in others else []
    best = min(others, key=others.__getitem__, default="gpu-only")
    if best != "gpu-only":
        parts.append(against(best, f"the best baseline, {best}"))
    return [f"That is {', and '.join(parts)}."] if parts else []


def monthly(usd_per_hour: float) -> str:
    return f"${usd_per_hour * HOURS_A_MONTH:,.0f} a month"


def _rows(policy: Policy) -> dict[str, Callable[[Summary], str]]:
    goal = policy.lanes.interactive.ttft_p95
    within = f"within {format_duration(goal)}" if goal else "within goal (none set)"
    return {
        "cost": lambda r: dollars(r.usd),
        "cost an hour": lambda r: dollars(r.usd and r.usd * 3600 / max(r.seconds, 1e-9)),
        "first token p50": lambda r: milliseconds(r.first_token_p50),
        "first token p95": lambda r: milliseconds(r.first_token_p95),
        "first token p99": lambda r: milliseconds(r.first_token_p99),
        within: lambda r: percent(r.within_goal),
        "per token p95": lambda r: milliseconds(r.token_seconds_p95),
        "refused": lambda r: f"{r.refused:,}",
        "spilled": lambda r: f"{r.spilled:,}",
        "deadlines met": _deadlines,
        "preemptions": lambda r: f"{r.preemptions:,}",
        "utilisation": lambda r: percent(
            sum(pool.utilisation * pool.endpoints for pool in r.pools)
            / max(1, sum(pool.endpoints for pool in r.pools))
        ),
    }


def _print_assumptions(console: Console, policy: Policy, sources: Mapping[str, str]) -> None:
    for name in policy.lanes.used_pools():
        pool = policy.pools[name]
        console.print(f"Pool {name}: {sources.get(name) or profile_of(pool)[1]}.")
        if pool.scale:
            sizes = f"{pool.scale.min} to {pool.scale.max} endpoints"
            console.print(f"Pool {name}: scales from {sizes}, and the table counts each start.")
        elif any(map(is_discovered, pool.endpoints)):
            console.print(f"Pool {name}: a name is one endpoint unless --endpoints says more.")


def new_console() -> Console:
    return Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 120)


def new_table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for title in others:
        table.add_column(title, justify="right")
    return table


def _titled(name: str, setting: str) -> str:
    return f"{name}\n{setting}".strip()


def fleet_words(counts: Counts) -> str:
    return " + ".join(f"{count} {name}" for name, count in counts.items() if count) or "nothing"


def _deadlines(result: Summary) -> str:
    return f"{result.deadlines_met} of {result.jobs}"


def dollars(value: float | None) -> str:
    return "unknown" if value is None else f"${value:,.{4 if 0 < value < 0.1 else 2}f}"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.0f} ms"
