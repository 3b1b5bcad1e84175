"""Shares each tenant's tokens and dollars between replicas. The scheduler enforces the limits."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from crossdock_policies.scheduler.budgets import Usage
from crossdock_router.accounting.ledger import minute_key, month_key
from crossdock_router.fleet.slots import Slots
from crossdock_router.policy.live import LivePolicy
from crossdock_router.store.counters import Counters, merge
from crossdock_router.store.saved_counters import SavedCounters


class Budget(NamedTuple):
    tenant: str
    key: str
    used: float
    limit: float


@dataclass(eq=False)
class TenantUsage:
    _live: LivePolicy
    _slots: Slots
    _counters: Counters
    _saved: SavedCounters
    _close_books: Callable[[], None]

    def __post_init__(self) -> None:
        self._latest: dict[str, Usage] = {}

    def budgets(self) -> Iterator[Budget]:
        for name, tenant in self._live.current.policy.tenants.items():
            if used := self._latest.get(name):
                if tenant.usd_per_month:
                    yield Budget(name, "usd_per_month", used.usd, tenant.usd_per_month)
                if tenant.tokens_per_month:
                    yield Budget(name, "tokens_per_month", used.month, tenant.tokens_per_month)

    async def sync(self) -> None:
        tenants = self._live.current.policy.tenants
        if not any(tenant.has_limit for tenant in tenants.values()):
            return
        now = time.time()
        periods = minute_key(now), month_key(now)
        await self._saved.flush()  # or what Redis has lost would lift the limits
        async with self._counters.between_flushes(), self._saved.between_flushes():
            shared = await self._counters.read(periods)
            self._close_books()
            minute = merge([shared[0], self._counters.unsent(periods[0])])
            month = merge([shared[1], self._saved.unsent(periods[1])])
        usage = {}
        for name in tenants:
            tokens, usd, *_ = *month.get(name, []), 0, 0  # format 1 has no dollars
            usage[name] = Usage(int(minute.get(name, [0])[0]), int(tokens), usd)
        self._latest = usage
        if minute_key(time.time()) == periods[0]:
            self._slots.set_tenant_usage(usage)
