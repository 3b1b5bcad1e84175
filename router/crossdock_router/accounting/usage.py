"""Shares each tenant's tokens and dollars between replicas. The scheduler enforces the limits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from crossdock_policies.scheduler.budgets import Usage
from crossdock_router.fleet.slots import Slots
from crossdock_router.policy.live import LivePolicy
from crossdock_router.store import clock, keys
from crossdock_router.store.totals import Totals


class Budget(NamedTuple):
    """A tenant's monthly limit, named by its policy key, and the amount used so far."""

    tenant: str
    key: str
    used: float
    limit: float


@dataclass(eq=False)
class TenantUsage:
    """The link that gives the scheduler each tenant's usage on all replicas."""

    _live: LivePolicy
    _slots: Slots
    _totals: Totals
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
        now = clock.now()
        periods = keys.minute_usage(now), keys.month_usage(now)
        stored = await self._totals.stored(periods)
        self._close_books()  # Requests that ended during the read must count too.
        minute, month = map(self._totals.with_own, periods, stored)
        self._latest = {}
        for name in tenants:
            (minute_tokens,), (tokens, usd) = minute.get(name, (0,)), month.get(name, (0, 0))
            self._latest[name] = Usage(int(minute_tokens), int(tokens), usd)
        if keys.minute_usage(clock.now()) == periods[0]:
            self._slots.set_tenant_usage(self._latest)
