"""Prints a verdict: the fleets as a table, what they rest on, and then the answer in words."""

import math

import click
import msgspec

from crossdock_policies.policy.durations import format_duration
from crossdock_policies.sim.day.fleet import DayFleet
from crossdock_policies.sim.day.verdict import Verdict
from crossdock_router.cli.output import say
from crossdock_router.cli.simulate import report
from crossdock_router.cli.simulate.question import Question
from crossdock_router.cli.simulate.report import dollars, fleet_words, milliseconds, monthly


def print_verdict(question: Question, verdict: Verdict, seconds: float, as_json: bool) -> None:
    """`seconds` is the length of the day that was replayed."""
    if as_json:
        click.echo(msgspec.json.encode(_figures(question, verdict)).decode())
        return
    load, rows = question.load, []
    say(
        f"Simulated: a day of {load.calls_per_second:g} calls a second, {load.job_lines:,} job "
        f"lines and {load.agent_runs:,} agent runs, replayed as {format_duration(round(seconds))}\n"
    )
    for name, fleet in verdict.sizing.fleets.items():
        if fleet is None:
            rows.append([name, "none found"])
            continue
        times = map(milliseconds, (fleet.result.first_token_p95, fleet.result.token_seconds_p95))
        rows.append([name, fleet_words(fleet.endpoints), dollars(fleet.usd_per_hour), *times])
    if bound := verdict.sizing.lower_bound:
        rows.append(["lower bound", fleet_words(bound.endpoints), dollars(bound.usd_per_hour)])
    titles = ["strategy", "endpoints", "an hour", "first token p95", "per token p95"]
    report.print_figures(titles, rows)
    for pool, serving in question.servings.items():
        price = dollars(question.endpoint_price(pool))
        say(f"A {pool} endpoint: {serving}, {price} an hour; {question.bases[pool]}.")
    say("\n" + "\n".join(_sentences(question, verdict)))


def _answer(verdict: Verdict) -> str:
    if verdict.is_too_close:
        return "Too close to call"
    return "Buy TPUs" if verdict.fleet.endpoints["tpu"] else "Do not buy TPUs"


def _sentences(question: Question, verdict: Verdict) -> list[str]:
    costs = {name: each.usd_per_hour for name, each in verdict.sizing.fleets.items() if each}
    hedge = "If the profiles are exact, " * verdict.is_too_close
    sentences = [
        f"{_answer(verdict)}. {hedge}Crossdock's cheapest fleet is "
        f"{_priced(question, verdict.fleet)}.",
        *report.saving_sentences(costs),
        _flip_sentence(question, verdict),
        "Within the measured error of each profile:",
        _range_sentence(verdict, "gpu", "GPUs alone"),
        _range_sentence(verdict, "tpu", "With TPUs"),
    ]
    if pool := _pool_to_measure(question, verdict):
        return [
            *sentences,
            f"The {pool.upper()}s' speed matters most. Measure it, and ask again with "
            f"--profile {pool} {pool}.yaml:",
            f"  {_measurement(question, pool)}",
        ]
    if verdict.fleet.endpoints["tpu"] and verdict.usd_range("tpu")[1] > verdict.usd_range("gpu")[0]:
        sentences.append("Both ranges move with the GPUs' speed, and TPUs pay at either end.")
    return sentences


def _range_sentence(verdict: Verdict, pool: str, subject: str) -> str:
    low, high = verdict.usd_range(pool)
    slow, *_, fast = sorted(case.speeds[pool] for case in verdict.cases)
    if low == math.inf:
        cost = "no fleet meets the goals"
    elif high == math.inf:
        cost = f"from {monthly(low)} to no fleet that meets the goals"
    else:
        cost = f"${low * report.HOURS_A_MONTH:,.0f} to " * (low < high) + monthly(high)
    return (
        f"  {subject}: {cost}, at {fast:.0%} to {slow:.0%} of the {pool.upper()} profile's speed."
    )


def _pool_to_measure(question: Question, verdict: Verdict) -> str | None:
    """The pool whose error does most to leave the answer open. One not yet measured comes first."""

    def gain(pool: str) -> tuple[bool, float]:
        usd = verdict.doubt_usd(pool)
        return usd > 0 and not _is_fitted(question, pool), usd

    return max(("tpu", "gpu"), key=gain) if verdict.is_too_close else None


def _is_fitted(question: Question, pool: str) -> bool:
    return question.bases[pool] != question.servings[pool].basis


def _measurement(question: Question, pool: str) -> str:
    """The command that narrows a pool's error. Real traffic is the next step after a fit."""
    source = f"--fit-pool {pool}" if _is_fitted(question, pool) else f"--fit ${pool.upper()}_URL"
    return f"crossdock simulate {source} > {pool}.yaml"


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


def _figures(question: Question, verdict: Verdict) -> dict[str, object]:
    def plain(fleet: DayFleet | None) -> dict[str, object] | None:
        if fleet is None:
            return None
        keys = {key: getattr(fleet, key) for key in ("endpoints", "usd_per_hour", "result")}
        return keys | {"setting": fleet.strategy.setting}

    flip, to_measure = verdict.flip_price, _pool_to_measure(question, verdict)
    return {
        "verdict": _sentences(question, verdict),
        "too_close_to_call": verdict.is_too_close,
        "measure": to_measure and _measurement(question, to_measure),
        # An end at which no fleet meets the goals is infinite, which is encoded as null.
        "usd_per_month_ranges": {
            pool: [usd * report.HOURS_A_MONTH for usd in verdict.usd_range(pool)]
            for pool in question.servings
        },
        "buy_tpus": bool(verdict.fleet.endpoints["tpu"]),
        "usd_per_month": verdict.fleet.usd_per_hour * report.HOURS_A_MONTH,
        "flip_usd_per_chip_hour": flip and flip / question.servings["tpu"].chips,
        "doubts": [
            {
                "speeds": case.speeds,
                "holds": case.buys_tpus == verdict.cases[0].buys_tpus,
                "fleet": plain(case.fleet),
            }
            for case in verdict.cases[1:]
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
