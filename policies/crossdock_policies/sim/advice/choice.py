"""Chooses the endpoints to reserve, for each length of commitment."""

import math
from collections.abc import Mapping
from functools import cache
from itertools import takewhile

from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.sim.advice.bill import ON_DEMAND, SPOT, Bills, Plan
from crossdock_policies.sim.advice.demand import Chip, History
from crossdock_policies.sim.sizing import Counts, SizingError, by_price, search, smallest_fleet

COMMITMENTS = ("reserved", "1y", "3y")
"""From the shortest. "reserved" is what the policy pays now, for a length that it does not say."""
TERMS = (ON_DEMAND, SPOT, *COMMITMENTS)
RESERVED_ONLY = "reserved only"
_MAX_MIXES = 200


def advise(policy: Policy, chips: Mapping[str, Chip], history: History) -> dict[str, Plan]:
    """The cheapest plan for each longest commitment, and with no renting. The best comes first."""
    bills = Bills(policy, chips, history)
    if not bills.chat and any(work.requests for work in history.chat):
        raise SizingError(
            "no chip of the interactive lane met its goals in a replay of the busiest hour; "
            "check ttft_p95, tpot_p95 and the pools' prices and profiles"
        )
    terms: dict[str, str] = {}
    plans = {"no commitment": _cheapest(bills, chips, terms, True)}
    for term in COMMITMENTS:
        cheaper = {
            name: term
            for name, chip in chips.items()
            if chip.prices.get(term, math.inf) < chip.prices.get(terms.get(name, ""), math.inf)
        }
        if cheaper:
            terms = terms | cheaper
            title = "today's terms" if term == "reserved" else f"commitments of up to {term}"
            plans[title] = _cheapest(bills, chips, terms, True)
    plans[RESERVED_ONLY] = _cheapest(bills, chips, terms, False)
    found = [(title, plan) for title, plan in plans.items() if plan]
    if not found:
        raise SizingError(
            "no fleet serves this work at these prices; give each lane a chip with a reserved or "
            "on-demand price, since spot alone is never safe"
        )
    return dict(sorted(found, key=lambda pair: round(pair[1].usd_per_hour, 6)))


def _cheapest(
    bills: Bills, chips: Mapping[str, Chip], terms: Mapping[str, str], may_rent: bool
) -> Plan | None:
    if not terms:
        return bills.plan({}, terms, may_rent)
    prices = {name: chips[name].prices[term] for name, term in terms.items()}
    most = {name: bills.most_useful(name) for name in terms}
    pool, *others = terms
    # A large fleet's other chips are tried in blocks, which keeps the number of mixes small.
    blocks = {n: max(1, math.ceil(most[n] / _MAX_MIXES ** (1 / len(others)))) for n in others}
    ceiling = sum(prices[name] * (most[name] + blocks[name]) for name in others)

    @cache
    def plan(*counts: tuple[str, int]) -> Plan | None:
        return bills.plan(dict(counts), terms, may_rent)

    def enough(_: None, counts: Counts) -> Plan | Lane:
        """The plan, unless one more reserved endpoint would lower its bill."""
        ours, larger = plan(*counts.items()), plan(*(counts | {pool: counts[pool] + 1}).items())
        if ours is None or (larger and larger.usd_per_hour < ours.usd_per_hour):
            return "batch"
        return ours

    def size_pool(usd: float, mix: Counts, to_beat: float) -> Plan | None:
        counts = {name: mix[name] * blocks[name] for name in others}
        if any(counts[name] >= most[name] + blocks[name] for name in others):
            return None
        return smallest_fleet(enough, [[None]], counts, pool, range(most[pool] + 1), 0)

    mixes = by_price({name: prices[name] * blocks[name] for name in others})
    return search(takewhile(lambda mix: mix[0] <= ceiling, mixes), pool, size_pool)
