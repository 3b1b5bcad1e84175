"""Prints the simulator's results."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from crossdock_policies.policy.durations import format_duration
from crossdock_policies.policy.schema import Policy
from crossdock_policies.sim.baselines import Strategy
from crossdock_policies.sim.comparison import Comparison, OnReplay, Sizing
from crossdock_policies.sim.profiles import profile_of
from crossdock_policies.sim.results import Summary
from crossdock_policies.sim.sizing import Counts, SizedFleet


@contextmanager
def progress() -> Iterator[OnReplay]:
    with Console(stderr=True).status("Reading the traces") as status:

        def show(strategy: Strategy, counts: Counts) -> None:
            status.update(f"Replaying {strategy.name} on {_fleet(counts)}")

        yield show


def print_comparison(policy: Policy, comparison: Comparison, as_json: bool) -> None:
    if as_json:
        click.echo(msgspec.json.encode(comparison).decode())
        return
    console, ours = _console(), comparison.results["crossdock"]
    lines = f"{ours.calls:,} calls and {ours.jobs:,} jobs"
    console.print(f"Simulated: {lines} over {format_duration(round(ours.seconds))}")
    table = _table("", *(_titled(name, comparison.settings[name]) for name in comparison.results))
    for title, cell in _rows(policy).items():
        table.add_row(title, *map(cell, comparison.results.values()))
    console.print(table)
    pools = _table("pool", "endpoints", "calls", "lines", "cost", "utilisation", "slots", "cached")
    for pool in ours.pools:
        numbers = (f"{count:,}" for count in (pool.endpoints, pool.calls, pool.lines))
        shares = map(_share, (pool.utilisation, pool.slot_use, pool.prefix_hits))
        pools.add_row(pool.name, *numbers, _usd(pool.usd), *shares)
    console.print(pools)
    if comparison.least_usd_per_hour is not None:
        bound = _usd(comparison.least_usd_per_hour)
        console.print(f"Lower bound, with hindsight and fractions of endpoints: {bound} an hour")
    _print_assumptions(console, policy)


def print_sizing(policy: Policy, sizing: Sizing, as_json: bool) -> None:
    if as_json:
        click.echo(msgspec.json.encode(sizing).decode())
        return
    console = _console()
    console.print("Simulated: the cheapest fleet that meets the goals")
    table = _table("strategy", "endpoints", "an hour", "within goal", "deadlines met")
    fleets: dict[str, SizedFleet | None] = sizing.fleets | {"lower bound": sizing.lower_bound}
    for name, fleet in fleets.items():
        if fleet is None:
            table.add_row(name, "none found")
            continue
        counts = fleet.endpoints
        if name == "gpu-only":
            counts = {policy.lanes.interactive.pools[0]: sum(counts.values())}
        result = fleet.result
        figures = (_share(result.within_goal), _deadlines(result)) if result else ()
        title = f"{name} {fleet.setting}".strip()
        table.add_row(title, _fleet(counts), _usd(fleet.usd_per_hour), *figures)
    console.print(table)
    _print_assumptions(console, policy)


def _rows(policy: Policy) -> dict[str, Callable[[Summary], str]]:
    goal = policy.lanes.interactive.ttft_p95
    within = f"within {format_duration(goal)}" if goal else "within goal (none set)"
    return {
        "cost": lambda r: _usd(r.usd),
        "cost an hour": lambda r: _usd(r.usd and r.usd * 3600 / max(r.seconds, 1e-9)),
        "first token p50": lambda r: _milliseconds(r.first_token_p50),
        "first token p95": lambda r: _milliseconds(r.first_token_p95),
        "first token p99": lambda r: _milliseconds(r.first_token_p99),
        within: lambda r: _share(r.within_goal),
        "per token p95": lambda r: _milliseconds(r.token_seconds_p95),
        "refused": lambda r: f"{r.refused:,}",
        "spilled": lambda r: f"{r.spilled:,}",
        "deadlines met": _deadlines,
        "preemptions": lambda r: f"{r.preemptions:,}",
        "utilisation": lambda r: _share(
            sum(pool.utilisation * pool.endpoints for pool in r.pools)
            / max(1, sum(pool.endpoints for pool in r.pools))
        ),
    }


def _print_assumptions(console: Console, policy: Policy) -> None:
    for name in policy.lanes.used_pools():
        pool = policy.pools[name]
        console.print(f"Pool {name}: {profile_of(pool)[1]}.")
        if any(url.startswith("dns+") for url in pool.endpoints):
            console.print(f"Pool {name}: a DNS name is one endpoint unless --endpoints says more.")


def _console() -> Console:
    return Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 120)


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for title in others:
        table.add_column(title, justify="right")
    return table


def _titled(name: str, setting: str) -> str:
    return f"{name}\n{setting}".strip()


def _fleet(counts: Counts) -> str:
    return " + ".join(f"{count} {name}" for name, count in counts.items() if count) or "nothing"


def _deadlines(result: Summary) -> str:
    return f"{result.deadlines_met} of {result.jobs}"


def _usd(value: float | None) -> str:
    return "unknown" if value is None else f"${value:,.{4 if 0 < value < 0.1 else 2}f}"


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.0f} ms"
