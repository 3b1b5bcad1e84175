"""Gives the scheduler chat's load in the same hours of earlier days, from the ledger."""

from collections import defaultdict
from dataclasses import dataclass, field

from crossdock_policies.deadlines.chat_forecast import HOUR, hours_to_know
from crossdock_router.accounting.labels import PARITY_LABEL
from crossdock_router.accounting.ledger import Ledger
from crossdock_router.fleet.slots import Slots
from crossdock_router.store import clock

FORECAST_SECONDS = 10.0


@dataclass(eq=False)
class ChatHistoryReader:
    """Past hours do not change, so each is read once."""

    _ledger: Ledger
    _slots: Slots
    _hours: dict[int, dict[str, float]] = field(default_factory=dict)

    async def forecast(self) -> None:
        wanted = hours_to_know(clock.now()) if self._slots.can_rent() else ()
        self._hours = {hour: self._hours[hour] for hour in wanted if hour in self._hours}
        try:
            for hour in (hour for hour in wanted if hour not in self._hours):
                calls: dict[str, float] = defaultdict(float)
                for account, sums in (await self._ledger.read_hour(hour)).items():
                    is_chat = account.kind == "work" and account.lane == "interactive"
                    if is_chat and PARITY_LABEL not in account.labels:
                        calls[account.model] += sums.slot_seconds / HOUR
                self._hours[hour] = calls
        finally:
            self._slots.forecast_chat({h: calls for h, calls in self._hours.items() if calls})
