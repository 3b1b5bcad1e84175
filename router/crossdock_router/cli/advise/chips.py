"""Groups a policy's pools by chip, with each chip's prices and its measured speed."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any, get_args

import click

from crossdock_policies.fleet.speed import effort
from crossdock_policies.policy.schema import Lane, Policy, Pool, Profile
from crossdock_policies.sim.advice.choice import TERMS
from crossdock_policies.sim.advice.demand import Chip
from crossdock_policies.sim.profiles import profile_of
from crossdock_policies.suggest import suggest
from crossdock_router.cli.advise.history import Past
from crossdock_router.cli.simulate.fit import recorded_profile

Prices = dict[str, dict[str, float]]
"""Dollars for one endpoint for one hour, by chip and by term."""

_MIN_REQUESTS = 20
_MIN_USD, _MAX_USD = 0.001, 100_000


def term_of(pool: Pool) -> str:
    return pool.billing.replace("_", "-")


def chips_of_pools(policy: Policy, pools: Collection[str]) -> dict[str, str]:
    """A chip that pools have at two prices on one term is in endpoints of two sizes or places."""
    chips = {name: policy.pools[name].chip or name for name in pools}
    prices: dict[tuple[str, str], float | None] = {}
    for name, chip in chips.items():
        pool = policy.pools[name]
        first = prices.setdefault((chip, term_of(pool)), pool.usd_per_endpoint_hour)
        if first != pool.usd_per_endpoint_hour and not pool.is_spot:
            chips[name] = name
    return chips


def read_prices(policy: Policy, chip_of: Mapping[str, str], given: tuple[str, ...]) -> Prices:
    """The policy's prices, and over them those of --price."""
    prices: Prices = {chip: {} for chip in chip_of.values()}
    for name, chip in chip_of.items():
        if (usd := policy.pools[name].usd_per_endpoint_hour) is not None:
            prices[chip].setdefault(term_of(policy.pools[name]), max(_MIN_USD, usd))
    for text in given:
        name, _, rest = (part.strip() for part in text.partition(":"))
        chip = name if name in prices else chip_of.get(name, "")
        if not chip:
            raise _bad_price(text, f"there is no chip or pool {name!r}; {suggest(name, prices)}")
        for item in rest.split(","):
            term, _, number = (part.strip() for part in item.lower().partition("="))
            if (term := term.replace("_", "-")) not in TERMS:
                raise _bad_price(text, f"{term!r} is not one of {', '.join(TERMS)}")
            usd = 0.0
            with contextlib.suppress(ValueError):
                usd = float(number.removeprefix("$"))
            if not _MIN_USD <= usd <= _MAX_USD:
                raise _bad_price(text, f"{term} needs dollars from {_MIN_USD} to {_MAX_USD:,}")
            prices[chip][term] = usd
    for chip in (chip for chip, terms in prices.items() if not terms):
        raise click.ClickException(
            f"{chip} has no price. Give its pool a usd_per_endpoint_hour, "
            f"or give --price {chip}:on-demand=USD."
        )
    return prices


def _bad_price(text: str, cause: str) -> click.BadParameter:
    return click.BadParameter(
        f"{text!r}: {cause}. Write it as h100:on-demand=6.16,1y=4.30.", param_hint="--price"
    )


def measured_chip(
    policy: Policy,
    pools: list[str],
    prices: Mapping[str, float],
    past: Past,
    calls: list[dict[str, Any]],
) -> tuple[Chip, str]:
    """The chip that these pools have, and where its speed came from."""
    name, profile, source = _speed(policy, pools, past, calls)
    pool = policy.pools[name]
    if pool.cache_tokens and not pool.profile:
        profile = profile.model_copy(update={"cache_tokens": pool.cache_tokens})
    start = max(policy.pools[each].start_time or 0 for each in pools) or None
    lanes = (lane for lane in get_args(Lane) if set(pools) & set(policy.lanes.used_pools(lane)))
    measured = pool.model_copy(update={"profile": profile, "start_time": start})
    return Chip(measured, frozenset(lanes), prices), source


def _speed(
    policy: Policy, pools: list[str], past: Past, calls: list[dict[str, Any]]
) -> tuple[str, Profile, str]:
    for name in pools:
        if profile := policy.pools[name].profile:
            return name, profile, f"the profile of pool {name}"
    rows = {name: [row for _, row in past.served([name])] for name in pools}
    name = max(pools, key=lambda name: sum(row.slot_seconds for row in rows[name]))
    # Job lines fill an endpoint, so their times show its speed at full load.
    lines = [row for row in rows[name] if row.group["job"]]
    has_lines = sum(row.requests for row in lines) >= _MIN_REQUESTS
    if not has_lines:
        with contextlib.suppress(click.ClickException):
            profile = recorded_profile(calls, name, 2048)
            return name, profile, f"fitted to pool {name}'s recent calls"
    timed = [row for row in (lines if has_lines else rows[name]) if row.requests]
    if (requests := sum(row.requests for row in timed)) < _MIN_REQUESTS:
        profile, guess = profile_of(policy.pools[name])
        cause = f"it served under {_MIN_REQUESTS} requests"
        return name, profile, f"not measured, since {cause}. This stands in: {guess}"
    size = sum(
        r.requests * effort(r.prompt_tokens / r.requests, r.completion_tokens / r.requests)
        for r in timed
    )
    step = max(1e-7, sum(row.slot_seconds for row in timed) / size)
    # A prefill stops the whole endpoint, so every slot has counted its time.
    token = step * (effort(1, 0) - effort(0, 0)) / policy.pools[name].max_concurrency
    profile = Profile(prefill_tokens_per_second=1 / token, step_ms=step * 1000)
    if has_lines:
        return name, profile, f"measured on {requests:,} job lines of pool {name}"
    caveat = "and a fuller endpoint is slower, so check it with `simulate --fit`"
    return name, profile, f"measured on {requests:,} calls of pool {name} at their load, {caveat}"
