"""One pool as the scheduler sees it: its load, its room for batch work, and its cost."""

import math

from crossdock_policies.fleet.groups import Group
from crossdock_policies.fleet.speed import Speed
from crossdock_policies.policy.schema import Pool
from crossdock_policies.scheduler.backfill import Throttle
from crossdock_policies.scheduler.claim import Claim

_MOST_MODELS_MEASURED = 1024
_LEAST_BESIDE_SPILL = 0.125


class PoolState:
    def __init__(self, name: str, settings: Pool) -> None:
        self.name = name
        self.settings = settings
        self.metered = False
        self.serves_chat = self.serves_batch = False
        """Whether it is one of that lane's own pools."""
        self.groups: dict[tuple[frozenset[str] | None, frozenset[str]], Group] = {}
        self.up = self.slots = self.interactive = self.batch = self.lines = 0
        self.firm = 0
        """Running batch work that cannot be preempted: evals and streams."""
        self.preemptible: dict[Claim, None] = {}
        """Oldest first."""
        self.throttle = Throttle()
        self.hurried = False
        """Whether a job that uses it is at risk of being late."""
        self.spare = 1.0
        """The part of its slots that batch work could use lately."""
        self.speeds: dict[str, Speed] = {}

    def speed(self, model: str) -> Speed:
        speed = self.speeds.get(model)
        if speed is None:
            if len(self.speeds) >= _MOST_MODELS_MEASURED:
                self.speeds.clear()
            speed = self.speeds[model] = Speed()
        return speed

    def batch_allowance(self, firm: bool = False) -> int:
        """The most batch work that may run here now; with `firm`, the most of that kind."""
        if not self.serves_chat:  # only spilled calls slow it, and they are guests here
            return math.ceil(max(self.throttle.fraction, _LEAST_BESIDE_SPILL) * self.slots)
        # A few slots stay free while chat runs, so that its ordinary ebb and flow aborts nothing.
        room = self.slots - self.interactive - int(math.sqrt(self.interactive) / 2)
        allowed = max(0, min(room, int(self.throttle.fraction * self.slots + 0.5)))
        if self.serves_batch or not self.interactive:
            allowed = max(allowed, min(self.up, self.slots))
        if firm:  # chat cannot take these slots back, so some must stay out of their reach
            return min(allowed, max(1, self.slots * (3 if self.serves_batch else 1) // 4))
        return allowed

    def admits_batch(self, firm: bool) -> bool:
        if not self.serves_chat:
            return self.throttle.fraction == 1 or self.batch < self.batch_allowance()
        return self.batch < self.batch_allowance() and (
            not firm or self.firm < self.batch_allowance(firm=True)
        )

    def note_spare(self) -> None:
        if self.slots:
            spare = max(0, min(self.slots - self.interactive, self.batch_allowance())) / self.slots
            self.spare += (spare - self.spare) * 0.05

    def marginal_cost(self, model: str) -> float | None:
        """The dollars that a million more tokens would cost, or None when that is not known."""
        if not self.metered:
            return 0.0
        speed = self.speeds.get(model) or Speed()
        if (price := self.settings.usd_per_million_tokens) is not None:
            output = speed.output_share.value
            output = 0.5 if output is None else output
            return price.input * (1 - output) + price.output * output
        hourly, throughput = self.settings.usd_per_endpoint_hour, speed.throughput.value
        return hourly / 3600 / throughput * 1e6 if hourly is not None and throughput else None

    def cost_rank(self, model: str) -> tuple[bool, float, float]:
        """Sorts cheapest first. A priced pool that is not measured yet is tried, to measure it."""
        cost, hourly = self.marginal_cost(model), self.settings.usd_per_endpoint_hour
        if cost is None:
            cost = math.inf if hourly is None else 0.0
        return self.metered, cost, (hourly or 0.0) if self.metered else 0.0
