"""Shares each tenant's token counts between replicas. The scheduler enforces the limits."""

import time

from crossdock_router.accounting.ledger import DAY, Account, Sums
from crossdock_router.fleet.slots import Slots
from crossdock_router.policy.live import LivePolicy
from crossdock_router.store import keys
from crossdock_router.store.counters import Counters
from crossdock_router.telemetry.pulse import merge
from crossdock_router.telemetry.recorder import Recorder


def _periods(now: float) -> dict[str, int]:
    """The keys of this minute and this month, with how long to keep each."""
    return {
        keys.tenant_tokens(time.strftime("%Y-%m-%dT%H:%M", time.gmtime(now))): 180,
        keys.tenant_tokens(time.strftime("%Y-%m", time.gmtime(now))): 35 * DAY,
    }


class TokenLimits:
    def __init__(
        self, live: LivePolicy, slots: Slots, counters: Counters, recorder: Recorder
    ) -> None:
        self._live = live
        self._slots = slots
        self._counters = counters
        self._recorder = recorder
        recorder.on_entries = self._count

    async def sync(self) -> None:
        tenants = self._live.current.policy.tenants
        if not any(t.tokens_per_minute or t.tokens_per_month for t in tenants.values()):
            return
        periods = list(_periods(time.time()))
        async with self._counters.between_flushes():
            shared = await self._counters.read(periods)
            self._recorder.close_books()
            minute, month = (
                merge([table, self._counters.unsent(key)])
                for key, table in zip(periods, shared, strict=True)
            )
        now = time.time()
        if list(_periods(now)) == periods:
            usage = {t: (int(minute.get(t, [0])[0]), int(month.get(t, [0])[0])) for t in tenants}
            self._slots.set_tenant_usage(usage)

    def _count(self, entries: list[tuple[Account, Sums]], now: float) -> None:
        periods = _periods(now)
        for account, sums in entries:
            if account.tenant and sums.tokens:
                for key, keep in periods.items():
                    self._counters.add(key, account.tenant, (sums.tokens,), keep)
