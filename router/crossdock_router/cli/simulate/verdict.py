"""Prints a verdict: the fleets as a table, what they rest on, and then the answer in words."""

import click
import msgspec

from crossdock_policies.policy.durations import format_duration
from crossdock_policies.sim.day.fleet import DayFleet
from crossdock_policies.sim.day.verdict import PROFILE_ERROR, Doubt, Verdict
from crossdock_router.cli.simulate import report
from crossdock_router.cli.simulate.question import Question
from crossdock_router.cli.simulate.report import dollars, fleet_words, milliseconds, monthly


def print_verdict(question: Question, verdict: Verdict, seconds: float, as_json: bool) -> None:
    """`seconds` is the length of the day that was replayed."""
    if as_json:
        click.echo(msgspec.json.encode(_figures(question, verdict)).decode())
        return
    console, load = report.new_console(), question.load
    console.print(
        f"Simulated: a day of {load.calls_per_second:g} calls a second, {load.job_lines:,} job "
        f"lines and {load.agent_runs:,} agent runs, replayed as {format_duration(round(seconds))}"
    )
    table = report.new_table("strategy", "endpoints", "an hour", "first token p95", "per token p95")
    for name, fleet in verdict.sizing.fleets.items():
        if fleet is None:
            table.add_row(name, "none found")
            continue
        times = map(milliseconds, (fleet.result.first_token_p95, fleet.result.token_seconds_p95))
        table.add_row(name, fleet_words(fleet.endpoints), dollars(fleet.usd_per_hour), *times)
    if bound := verdict.sizing.lower_bound:
        table.add_row("lower bound", fleet_words(bound.endpoints), dollars(bound.usd_per_hour))
    console.print(table)
    for pool, serving in question.servings.items():
        price = dollars(question.endpoint_price(pool))
        console.print(f"A {pool} endpoint: {serving}, {price} an hour; {question.bases[pool]}.")
    console.print("\n" + "\n".join(_sentences(question, verdict)))


def _sentences(question: Question, verdict: Verdict) -> list[str]:
    fleet = verdict.fleet
    answer = "Buy TPUs" if fleet.endpoints["tpu"] else "Do not buy TPUs"
    costs = {name: each.usd_per_hour for name, each in verdict.sizing.fleets.items() if each}
    holds = "survives" if all(doubt.holds for doubt in verdict.doubts) else "does not survive"
    return [
        f"{answer}. Crossdock's cheapest fleet is {_priced(question, fleet)}.",
        *report.saving_sentences(costs),
        _flip_sentence(question, verdict),
        f"The answer {holds} a profile that is off by {PROFILE_ERROR:.0%}:",
        *(_doubt_sentence(question, doubt) for doubt in verdict.doubts),
    ]


def _priced(question: Question, fleet: DayFleet) -> str:
    parts = []
    for pool, serving in question.servings.items():
        if count := fleet.endpoints[pool] * serving.chips:
            up_to = "up to " if question.policy.pools[pool].metered else ""
            parts.append(f"{up_to}{count} {serving.chip} chip{'s' * (count > 1)}")
    return f"{' and '.join(parts)}, at {monthly(fleet.usd_per_hour)}"


def _flip_sentence(question: Question, verdict: Verdict) -> str:
    tpu = question.servings["tpu"]
    if verdict.flip_price is None:
        return "No TPU price flips the answer: no fleet of GPUs alone met the goals."
    if not verdict.flip_price:
        return "No TPU price flips the answer: TPUs replace no GPU under these goals."
    flip, yours = dollars(verdict.flip_price / tpu.chips), dollars(question.chip_prices["tpu"])
    return f"TPUs pay while a {tpu.chip} chip costs under {flip} an hour; yours costs {yours}."


def _doubt_sentence(question: Question, doubt: Doubt) -> str:
    change = f"{PROFILE_ERROR:.0%} {'faster' if doubt.speed > 1 else 'slower'}"
    outcome = _priced(question, doubt.fleet) if doubt.fleet else "no fleet meets the goals"
    return f"  with {doubt.pool.upper()}s {change}, {outcome}."


def _figures(question: Question, verdict: Verdict) -> dict[str, object]:
    def plain(fleet: DayFleet | None) -> dict[str, object] | None:
        if fleet is None:
            return None
        keys = {key: getattr(fleet, key) for key in ("endpoints", "usd_per_hour", "result")}
        return keys | {"setting": fleet.strategy.setting}

    flip = verdict.flip_price
    return {
        "verdict": _sentences(question, verdict),
        "buy_tpus": bool(verdict.fleet.endpoints["tpu"]),
        "usd_per_month": verdict.fleet.usd_per_hour * report.HOURS_A_MONTH,
        "flip_usd_per_chip_hour": flip and flip / question.servings["tpu"].chips,
        "doubts": [
            {"pool": d.pool, "speed": d.speed, "holds": d.holds, "fleet": plain(d.fleet)}
            for d in verdict.doubts
        ],
        "pools": {
            pool: {
                "chip": s.chip,
                "chips": s.chips,
                "precision": s.precision,
                "basis": question.bases[pool],
            }
            for pool, s in question.servings.items()
        },
        "fleets": {name: plain(fleet) for name, fleet in verdict.sizing.fleets.items()},
        "lower_bound": verdict.sizing.lower_bound,
        "simulated": True,
    }
