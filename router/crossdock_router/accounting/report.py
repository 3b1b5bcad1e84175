"""Turns the ledger into a report: grouped rows, idle cost, and savings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from crossdock.v1 import admin_pb2
from crossdock_policies.policy.durations import format_duration
from crossdock_policies.policy.schema import Policy
from crossdock_router.accounting.labels import OTHER
from crossdock_router.errors import invalid
from crossdock_router.telemetry.sums import Account, Sums

GROUPS = ("pool", "model", "lane", "tenant", "label", "job", "device", "via")
_MIN_REQUESTS_FOR_RATE = 20
_KIND_ORDER = ("work", "reread", "preempted", "failed", "idle")

_METHOD = (
    "An hourly price is split by slot time; slot time that nothing used is idle. Savings price "
    "the tokens that ran elsewhere at pool {pool}'s cost per token for the same model in this "
    "period, and subtract all that the other pools cost, idle time included."
)


@dataclass
class _Row:
    sums: Sums = field(default_factory=Sums)
    savings: float | None = 0.0


def check_groups(by: Sequence[str]) -> list[str]:
    for name in by:
        if name not in GROUPS and not name.startswith("label:"):
            raise invalid(f"Cannot group by {name[:40]!r}. Use {', '.join(GROUPS)} or label:NAME.")
    return list(dict.fromkeys(by)) or ["pool"]


def build_report(
    entries: Mapping[Account, Sums], by: Sequence[str], policy: Policy, start: float, end: float
) -> admin_pb2.Report:
    own_pools = policy.lanes.interactive.pools
    entries = _with_idle(entries)
    rates = _rates(entries, own_pools[0])
    rows: dict[tuple[str, ...], _Row] = {}
    total = _Row()
    for account, sums in entries.items():
        saved = 0.0 if account.pool in own_pools else _saved(account, sums, policy, rates)
        group = (account.kind, *(_value(account, name) for name in by))
        for row in (rows.setdefault(group, _Row()), total):
            row.sums.add(sums)
            row.savings = None if saved is None or row.savings is None else row.savings + saved
    ordered = sorted(
        rows, key=lambda g: (_KIND_ORDER.index(g[0]), -rows[g].sums.usd, -rows[g].sums.tokens, g)
    )
    return admin_pb2.Report(
        start=start,
        end=end,
        by=by,
        rows=[_message(group, by, rows[group]) for group in ordered],
        total_usd=_usd(total.sums),
        known_usd=total.sums.usd,
        label_names=sorted({name for account in entries for name, _ in account.labels} - {OTHER}),
        savings_usd=total.savings,
        method=_METHOD.format(pool=own_pools[0]),
        notes=_notes(entries, policy, total),
    )


def _with_idle(entries: Mapping[Account, Sums]) -> dict[Account, Sums]:
    result = {account: sums for account, sums in entries.items() if account.kind != "uptime"}
    for uptime in [account for account in entries if account.kind == "uptime"]:
        paid = entries[uptime]
        used = [sums for account, sums in result.items() if account.pool == uptime.pool]
        result[Account("idle", uptime.pool)] = Sums(
            slot_seconds=max(0.0, paid.slot_seconds - sum(sums.slot_seconds for sums in used)),
            usd=max(0.0, paid.usd - sum(sums.usd for sums in used)),
            unpriced=paid.unpriced,
        )
    return result


def _rates(entries: Mapping[Account, Sums], pool: str) -> dict[str, float]:
    """Returns the pool's cost per token for each model."""
    by_model: dict[str, Sums] = {}
    for account, sums in entries.items():
        if account.pool == pool and account.kind == "work":
            by_model.setdefault(account.model, Sums()).add(sums)
    sure = {m: s for m, s in by_model.items() if s.requests >= _MIN_REQUESTS_FOR_RATE}
    return {m: s.usd / s.tokens for m, s in sure.items() if s.tokens and not s.unpriced}


def _saved(account: Account, sums: Sums, policy: Policy, rates: dict[str, float]) -> float | None:
    if sums.unpriced:
        return None
    if account.kind != "work":
        return -sums.usd
    pool = policy.pools[policy.lanes.interactive.pools[0]]
    if pool.usd_per_million_tokens is not None:
        there = pool.price(0, sums.prompt_tokens, sums.completion_tokens)
    else:
        there = rates[account.model] * sums.tokens if account.model in rates else None
    return None if there is None else there - sums.usd


def _value(account: Account, name: str) -> str:
    if name == "label":
        return ",".join(f"{key}={value}" for key, value in account.labels)
    if name == "job":
        return account.job and f"batch_{account.job}"
    if name.startswith("label:"):
        return dict(account.labels).get(name.removeprefix("label:"), "")
    return str(getattr(account, name))


def _usd(sums: Sums) -> float | None:
    return None if sums.unpriced else sums.usd


def _message(group: tuple[str, ...], by: Sequence[str], row: _Row) -> admin_pb2.ReportRow:
    sums, usd = row.sums, _usd(row.sums)
    return admin_pb2.ReportRow(
        kind=group[0],
        group=dict(zip(by, group[1:], strict=True)),
        requests=int(sums.requests),
        prompt_tokens=int(sums.prompt_tokens),
        completion_tokens=int(sums.completion_tokens),
        kept_tokens=int(sums.kept_tokens),
        slot_seconds=sums.slot_seconds,
        usd=usd,
        known_usd=sums.usd,
        usd_per_million_tokens=usd / sums.tokens * 1e6 if usd is not None and sums.tokens else None,
        savings_usd=row.savings,
        mean_queue_seconds=sums.queue_seconds / sums.requests if sums.requests else None,
        mean_first_token_seconds=sums.first_token_seconds / sums.streams if sums.streams else None,
    )


def _unpriced_note(pool: str, entries: Mapping[Account, Sums], policy: Policy) -> str:
    own = [(account.kind, sums) for account, sums in entries.items() if account.pool == pool]
    config = policy.pools.get(pool)
    has_price = config is not None and config.price(1, 1, 1) is not None
    if config is not None and not has_price and not any(sums.usd for _, sums in own):
        return f"Pool {pool} has no price, so its cost is unknown."
    seconds = sum(sums.unpriced for kind, sums in own if kind == "idle")
    attempts = int(sum(sums.unpriced for kind, sums in own if kind not in ("idle", "reread")))
    parts = [f"{format_duration(math.ceil(seconds))} of endpoint time"] if seconds else []
    parts += [f"{attempts:,} attempt{'s' * (attempts != 1)}"] if attempts else []
    return f"Pool {pool} had no price for {' and '.join(parts)}, so that cost is unknown."


def _notes(entries: Mapping[Account, Sums], policy: Policy, total: _Row) -> list[str]:
    unpriced = sorted({account.pool for account, sums in entries.items() if sums.unpriced})
    notes = [_unpriced_note(pool, entries, policy) for pool in unpriced]
    if total.savings is None and not unpriced:
        few = f"a model ran fewer than {_MIN_REQUESTS_FOR_RATE} times on the interactive pool"
        notes.append(f"Savings are unknown: {few}.")
    for pool, device in sorted({(account.pool, account.device) for account in entries}):
        if device and pool in policy.pools and device != policy.pools[pool].accelerator:
            named = policy.pools[pool].accelerator
            notes.append(f"Pool {pool} ran on {device}, though the policy says {named}.")
    return notes
