"""`crossdock advise`."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from crossdock import Client
from crossdock.v1 import admin_pb2
from crossdock_policies.policy.load import load_policy
from crossdock_policies.policy.schema import Policy
from crossdock_policies.sim.advice import choice
from crossdock_policies.sim.advice.bill import ON_DEMAND, SPOT, Plan
from crossdock_policies.suggest import list_names, suggest
from crossdock_router.cli import options
from crossdock_router.cli.advise import chips, report
from crossdock_router.cli.advise.history import Past, demand_of, read_past
from crossdock_router.cli.calls import fetch_calls, is_check
from crossdock_router.cli.simulate.plot import check_can_draw
from crossdock_router.store.keys import DAY

_RECENT_CALLS = 10_000
_WEEK_HOURS = 7 * 24


@click.command(
    epilog="""\b
Example:
  crossdock advise --price h100:on-demand=6.16,1y=4.30 --price v6e:on-demand=2.70,spot=0.81"""
)
@click.option(
    "--price",
    "prices",
    multiple=True,
    metavar="CHIP:TERM=USD,...",
    help=f"For one endpoint and one hour. TERM is one of {', '.join(choice.TERMS)}.  "
    "[default: the policy's prices]",
)
@click.option("--since", type=options.DURATION, default="7d", show_default=True)
@click.option("--model", help="Advise on the pools that serve it.  [default: the busiest model]")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the mean day to a .png, .svg or .pdf file.",
)
@options.as_json
@options.with_client
def advise(
    client: Client,
    prices: tuple[str, ...],
    since: float,
    model: str | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Say what to reserve and what to rent, from the router's own calls and jobs.

    The advised bill is simulated, and is shown beside today's.
    """
    if not 0 < since <= 7 * DAY:
        raise click.BadParameter("must be more than 0, and at most 7d", param_hint="--since")
    if plot:
        check_can_draw(plot)
    text = client.call(client.admin.GetPolicy, admin_pb2.GetPolicyRequest()).text
    policy, past = load_policy(text, "the live policy"), read_past(client, since)
    pools = _pools_of(model, policy, past, client.list_pools())
    chip_of = chips.chips_of_pools(policy, pools)
    history = demand_of(past, chip_of, policy.lanes.batch.deadline)
    calls = [c for c in fetch_calls(client, limit=_RECENT_CALLS) if not is_check(c["labels"])]
    offered, speeds = {}, {}
    for chip, terms in chips.read_prices(policy, chip_of, prices).items():
        own = [name for name in pools if chip_of[name] == chip]
        offered[chip], speeds[chip] = chips.measured_chip(policy, own, terms, past, calls)
    plans = choice.advise(policy, offered, history)
    served = [row for _, row in past.served(pools)]
    advice = report.Advice(
        plans,
        _today_usd_per_hour(policy, past, pools),
        past.first_hour,
        len(past.hours),
        round(sum(work.requests for work in history.chat)),
        len({row.group["job"] for row in served} - {""}),
        speeds,
        list(_pinned(past, calls, chip_of)),
        [*_gaps(policy, past, chip_of), *_to_rent(policy, next(iter(plans.values())), chip_of)],
    )
    (report.print_advice_json if as_json else report.print_advice)(advice)
    if plot:
        report.draw_day(advice, plot)


def _pools_of(
    model: str | None, policy: Policy, past: Past, live: list[admin_pb2.Pool]
) -> dict[str, int]:
    """The pools that bill by the hour and serve the model, with their endpoints now."""
    used = policy.lanes.used_pools()
    hourly = {
        p.name: p
        for p in live
        if p.name in used and not policy.pools[p.name].usd_per_million_tokens
    }
    seconds, ran = Counter[str](), set()
    for _, row in past.served(hourly):
        seconds[row.group["model"]] += math.ceil(row.slot_seconds)
        ran.add((row.group["pool"], row.group["model"]))
    if not ran:
        raise click.ClickException("No pool that bills by the hour did any work in this period.")
    model = model or seconds.most_common(1)[0][0]
    if model not in seconds:
        raise click.BadParameter(suggest(model, seconds), param_hint="--model")
    return {
        name: len(pool.endpoints)
        for name, pool in hourly.items()
        # A pool that is scaled to zero lists no models.
        if (name, model) in ran
        or model in pool.models
        or not (pool.models or any(name == p for p, _ in ran))
    }


def _today_usd_per_hour(policy: Policy, past: Past, endpoints: Mapping[str, int]) -> float | None:
    """What the reserved endpoints cost now, and what the rented ones cost in the period."""
    usd, rows = 0.0, [row for rows in past.hours for row in rows]
    for name, count in endpoints.items():
        pool = policy.pools[name]
        if pool.usd_per_endpoint_hour is None:
            return None
        spent = sum(row.known_usd for row in rows if row.group["pool"] == name)
        usd += spent / len(past.hours) if pool.metered else count * pool.usd_per_endpoint_hour
    return usd


def _pinned(past: Past, calls: list[dict[str, Any]], chip_of: Mapping[str, str]) -> Iterator[str]:
    for pool, chip in chip_of.items():
        if jobs := [job.id for job in past.jobs.values() if job.pool == pool]:
            yield f"Jobs pinned to pool {pool} stay on {chip}: {list_names(jobs)}."
    for pool, count in Counter(call["pool_pin"] for call in calls).items():
        if pool in chip_of:
            yield (
                f"Calls pinned to pool {pool}: {count:,} of the last {len(calls):,}. "
                "The advice lets them run anywhere in their lane, so keep that pool or unpin them."
            )


def _gaps(policy: Policy, past: Past, chip_of: Mapping[str, str]) -> Iterator[str]:
    if len(past.hours) < _WEEK_HOURS:
        yield f"The history is under a week, and its {len(past.hours)} h are taken to repeat."
    if len(past.hours) < 24:
        yield "Do not commit on under a day, which misses the peak and counts part hours as whole."
    if missing := sum(not rows for rows in past.hours):
        yield f"The router recorded nothing in {missing} h, which count as having no demand."
    rows = [row for rows in past.hours for row in rows]
    if others := sorted({row.group["pool"] for row in rows} - chip_of.keys()):
        yield (
            f"Both bills leave out {list_names(others)}, and the work done there. Such a pool "
            "bills by the token, serves another --model, or is in no lane."
        )
    if policy.lanes.interactive.ttft_p95 is None:
        yield "The interactive lane has no ttft_p95, so chat is sized by its slots alone."


def _to_rent(policy: Policy, plan: Plan, chip_of: Mapping[str, str]) -> Iterator[str]:
    for each in (each for each in plan.purchases if each.term in (ON_DEMAND, SPOT)):
        pools = (policy.pools[name] for name, chip in chip_of.items() if chip == each.chip)
        allowed = sum(
            min(pool.scale.max, policy.quotas.get(pool.quota or "", pool.scale.max))
            for pool in pools
            if pool.scale and chips.term_of(pool) == each.term
        )
        if allowed < each.endpoints:
            yield (
                f"The policy's `scale` and quotas allow {allowed} {each.chip} {each.term}, "
                f"and this fleet needs up to {each.endpoints}."
            )
        if each.term == SPOT:
            yield "Spot availability is generated from published statistics, not from your zones."
