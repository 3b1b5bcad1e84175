"""Tenants' limits on tokens and dollars by UTC minute and month, enforced from local counters."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

from crossdock_policies.claim import Claim, expected_output
from crossdock_policies.deadlines.demand import JobDemand, JobState
from crossdock_policies.fleet.reach import ReachOf
from crossdock_policies.fleet.speed import effort
from crossdock_policies.policy.schema import Policy, Tenant

_STALE_SECONDS = 3.0
"""Replicas exchange their usage every second, unless Redis is away."""


class Usage(NamedTuple):
    """A tenant's tokens in this minute and this month, and its dollars this month."""

    minute: int
    month: int
    usd: float = 0.0


@dataclass(slots=True)
class _Budget:
    limits: Tenant
    minute: float = 0.0
    month: float = 0.0
    in_flight: float = 0.0
    usd: float = 0.0
    usd_in_flight: float = 0.0


class Budgets:
    """The tenants' limits and usage, including estimates for the work that is running."""

    def __init__(self, policy: Policy, now: float) -> None:
        self.limited: dict[str, _Budget] = {}
        """The budgets of the tenants that have a limit."""
        self._minute_end = self._month_end = self._exchanged_at = 0.0
        self._roll(now)
        self.set_policy(policy)

    def set_policy(self, policy: Policy) -> None:
        self.limited = {
            name: replace(self.limited.get(name) or _Budget(tenant), limits=tenant)
            for name, tenant in policy.tenants.items()
            if tenant.has_limit
        }

    def set_usage(self, usage: Mapping[str, Usage], now: float) -> None:
        self._roll(now)
        self._exchanged_at = now
        for name, budget in self.limited.items():
            if name in usage:
                budget.minute, budget.month, budget.usd = usage[name]

    def exceeded(self, tenant: str, now: float) -> tuple[str, float] | None:
        """The limit that the tenant has reached, in words, and the seconds until it lifts."""
        budget = self.limited.get(tenant)
        if budget is None:
            return None
        self._roll(now)
        limits = budget.limits
        if (most := limits.tokens_per_month) and budget.month + budget.in_flight >= most:
            # Work in flight may yet use less than its estimate.
            wait = self._month_end - now if budget.month >= most else 1.0
            return f"tenant {tenant!r} is at its limit of {most:,} tokens a month", wait
        if (usd := limits.usd_per_month) and budget.usd + budget.usd_in_flight >= usd:
            wait = self._month_end - now if budget.usd >= usd else 1.0
            return f"tenant {tenant!r} is at its limit of ${usd:,.10g} a month", wait
        if (most := limits.tokens_per_minute) and budget.minute + budget.in_flight >= most:
            wait = self._minute_end - now
            return f"tenant {tenant!r} is at its limit of {most:,} tokens a minute", wait
        return None

    def too_little_for(self, demand: JobDemand, reach_of: ReachOf) -> str | None:
        """Says which monthly limit a new job would pass, on the first pool that it would use."""
        if (budget := self.limited.get(demand.tenant)) is None:
            return None
        job, usd, tokens = JobState(demand), 0.0, 0.0
        for number, part in enumerate(demand.parts):
            for pool in reach_of(demand.kind_of(part)).pools[:1]:
                speed = pool.speeds.get(part.model)
                output = (speed and speed.line_output.value) or job.output_tokens(number)
                sizes = part.prompt_tokens, min(output, part.max_tokens or output)
                each = pool.settings.price(job.line_seconds(number, pool)[0], *sizes)
                usd += part.lines_left * (each or 0)
                tokens += part.lines_left * sum(sizes)
        if (most := budget.limits.usd_per_month) and usd > (left := max(0.0, most - budget.usd)):
            return f"the job costs ${usd:,.2f}, and its tenant has ${left:,.2f} left this month"
        most = budget.limits.tokens_per_month
        if most and tokens > (left := max(0.0, most - budget.month)):
            return f"the job takes {tokens:,.0f} tokens, and {left:,.0f} are left this month"
        return None

    def reserve(self, claim: Claim) -> None:
        slot = claim.slot
        if slot and (budget := self.limited.get(claim.tenant)):
            sizes = claim.prompt_tokens, expected_output(claim.max_tokens)
            price = slot.endpoint.group.pool.settings.price(slot.pace * effort(*sizes), *sizes)
            claim.reserved, claim.reserved_usd = 1 + sum(sizes), price or 0.0
            budget.in_flight += claim.reserved
            budget.usd_in_flight += claim.reserved_usd

    def settle(
        self, claim: Claim, prompt: int, completion: int, now: float, replicas: int = 1
    ) -> None:
        if budget := self.limited.get(claim.tenant):
            self._roll(now)
            # With no news of the other replicas, assume that each spends as much as this one.
            times = replicas if abs(now - self._exchanged_at) > _STALE_SECONDS else 1
            budget.in_flight = max(0.0, budget.in_flight - claim.reserved)
            budget.usd_in_flight = max(0.0, budget.usd_in_flight - claim.reserved_usd)
            budget.minute += times * (prompt + completion)
            budget.month += times * (prompt + completion)
            if slot := claim.slot:
                settings = slot.endpoint.group.pool.settings
                usd = settings.price(now - slot.started_at, prompt, completion) or 0.0
                budget.usd += times * usd
        claim.reserved = claim.reserved_usd = 0.0

    def _roll(self, now: float) -> None:
        if self._minute_end - 60 <= now < self._minute_end:
            return
        self._minute_end = (now // 60 + 1) * 60
        today = datetime.fromtimestamp(now, UTC)
        next_month = datetime(today.year + today.month // 12, today.month % 12 + 1, 1, tzinfo=UTC)
        for budget in self.limited.values():
            budget.minute = 0.0
            if next_month.timestamp() != self._month_end:
                budget.month = budget.usd = 0.0
        self._month_end = next_month.timestamp()
