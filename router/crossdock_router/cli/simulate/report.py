"""Prints the simulator's results."""

from collections.abc import Callable, Iterable, Mapping

import click
import msgspec

from crossdock_policies.policy.durations import format_duration
from crossdock_policies.policy.schema import Policy
from crossdock_policies.policy.values import is_discovered
from crossdock_policies.sim.comparison import Comparison, Sizing
from crossdock_policies.sim.profiles import profile_of
from crossdock_policies.sim.results import PoolResult, Summary
from crossdock_policies.sim.sizing import Counts, SizedFleet
from crossdock_router.cli.output import print_table, say

HOURS_A_MONTH = 730


def print_comparison(
    policy: Policy, comparison: Comparison, sources: Mapping[str, str], as_json: bool
) -> None:
    if as_json:
        click.echo(msgspec.json.encode(comparison).decode())
        return
    ours = comparison.results["crossdock"]
    work = f"{ours.calls:,} calls and {ours.jobs:,} jobs"
    say(f"Simulated: {work} over {format_duration(round(ours.seconds))}\n")
    titles = [f"{name}\n{setting}".strip() for name, setting in comparison.settings.items()]
    results = comparison.results.values()
    rows = ([name, *map(cell, results)] for name, cell in _rows(policy).items())
    print_figures(["", *titles], rows)
    titles = ["pool", "endpoints", "calls", "lines", "cost", "utilisation", "slots", "cached"]
    print_figures(titles, map(_pool_row, ours.pools))
    if comparison.least_usd_per_hour is not None:
        bound = dollars(comparison.least_usd_per_hour)
        say(f"Lower bound, with hindsight and fractions of endpoints: {bound} an hour")
    _print_assumptions(policy, sources)


def print_sizing(policy: Policy, sizing: Sizing, sources: Mapping[str, str], as_json: bool) -> None:
    if as_json:
        click.echo(msgspec.json.encode(sizing).decode())
        return
    say("Simulated: the cheapest fleet that meets the goals\n")
    rows = []
    fleets: dict[str, SizedFleet | None] = sizing.fleets | {"lower bound": sizing.lower_bound}
    for name, fleet in fleets.items():
        if fleet is None:
            rows.append([name, "none found"])
            continue
        counts = fleet.endpoints
        if name == "gpu-only":
            counts = {policy.lanes.interactive.pools[0]: sum(counts.values())}
        result = fleet.result
        figures = (percent(result.within_goal), _deadlines(result)) if result else ()
        title = f"{name} {fleet.setting}".strip()
        rows.append([title, fleet_words(counts), dollars(fleet.usd_per_hour), *figures])
    print_figures(["strategy", "endpoints", "an hour", "within goal", "deadlines met"], rows)
    _print_assumptions(policy, sources)
    if ours := sizing.fleets["crossdock"]:
        found = {name: fleet.usd_per_hour for name, fleet in sizing.fleets.items() if fleet}
        cost = (
            f"The cheapest fleet is {fleet_words(ours.endpoints)}, at {monthly(ours.usd_per_hour)}."
        )
        say("\n" + " ".join([cost, *saving_sentences(found)]))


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


def _print_assumptions(policy: Policy, sources: Mapping[str, str]) -> None:
    for name in policy.lanes.used_pools():
        pool = policy.pools[name]
        say(f"Pool {name}: {sources.get(name) or profile_of(pool)[1]}.")
        if pool.scale:
            sizes = f"{pool.scale.min} to {pool.scale.max} endpoints"
            say(f"Pool {name}: scales from {sizes}, and the table counts each start.")
        elif any(map(is_discovered, pool.endpoints)):
            say(f"Pool {name}: a name is one endpoint unless --endpoints says more.")


def print_figures(titles: list[str], rows: Iterable[list[str]]) -> None:
    """Prints a table whose rows may end early, and then a blank line."""
    print_table(titles, (row + [""] * (len(titles) - len(row)) for row in rows))
    say()


def _pool_row(pool: PoolResult) -> list[str]:
    numbers = (f"{count:,}" for count in (pool.endpoints, pool.calls, pool.lines))
    shares = map(percent, (pool.utilisation, pool.slot_use, pool.prefix_hits))
    return [pool.name, *numbers, dollars(pool.usd), *shares]


def fleet_words(counts: Counts) -> str:
    return " + ".join(f"{count} {name}" for name, count in counts.items() if count) or "nothing"


def _deadlines(result: Summary) -> str:
    return f"{result.deadlines_met}/{result.jobs}"


def dollars(value: float | None) -> str:
    return "unknown" if value is None else f"${value:,.{4 if 0 < value < 0.1 else 2}f}"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.0f} ms"
