"""Shares each tenant's token counts between replicas. The scheduler enforces the limits."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from crossdock_router.accounting.ledger import tenant_periods
from crossdock_router.fleet.slots import Slots
from crossdock_router.policy.live import LivePolicy
from crossdock_router.store.counters import Counters, merge


@dataclass(eq=False)
class TenantUsage:
    _live: LivePolicy
    _slots: Slots
    _counters: Counters
    _close_books: Callable[[], None]

    async def sync(self) -> None:
        tenants = self._live.current.policy.tenants
        if not any(t.tokens_per_minute or t.tokens_per_month for t in tenants.values()):
            return
        periods = list(tenant_periods(time.time()))
        async with self._counters.between_flushes():
            shared = await self._counters.read(periods)
            self._close_books()
            minute, month = (
                merge([table, self._counters.unsent(key)])
                for key, table in zip(periods, shared, strict=True)
            )
        usage = {t: (int(minute.get(t, [0])[0]), int(month.get(t, [0])[0])) for t in tenants}
        if list(tenant_periods(time.time())) == periods:
            self._slots.set_tenant_usage(usage)
