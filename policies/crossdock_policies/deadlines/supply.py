"""A pool as the planner sees it for one job: streams of lines per second."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.fleet.pools import PoolState

Account = tuple[str, str | None]
"""A pool, and the tenant whose share of it is booked."""


class Supply(NamedTuple):
    """What one pool could give one part of a job."""

    pool: PoolState
    own: bool
    endpoints: float
    """The healthy endpoints, less the share that chat uses."""
    coming: list[tuple[float, float]]
    """(Seconds until ready, endpoints) for the endpoints that are starting."""
    line_seconds: float
    measured: bool
    tenant: str | None = None
    """Set if tenants share the pool by weight. Other pools are booked in deadline order."""
    fraction: float = 1.0

    @property
    def account(self) -> Account:
        return self.pool.name, self.tenant

    def streams(self) -> list[tuple[float, float]]:
        """Returns (start in seconds, lines per second) for present and future endpoints."""
        each = self.fraction * self.pool.settings.max_concurrency / self.line_seconds
        return [(at, count * each) for at, count in ((0.0, self.endpoints), *self.coming) if count]


class Unmet(NamedTuple):
    """The lines of a job's part that the capacity which is already paid for cannot run in time."""

    job: JobState
    part: int
    lines: float
    doubtful: float
    """The lines among them that the paid pools would take if they kept no margin."""
    spot: list[Supply]
    others: list[Supply]
    """The other metered pools, cheapest first."""


def seconds_for(lines: float, supplies: list[Supply], booked: Mapping[Account, float]) -> float:
    """Returns the seconds until `lines` are done, if each pool joins when its bookings end."""
    finish = math.inf
    rate = 0.0
    for begins, lines_per_second in sorted(
        (max(at, booked[s.account]), flow) for s in supplies for at, flow in s.streams()
    ):
        if begins >= finish:
            break
        lines += lines_per_second * begins
        rate += lines_per_second
        finish = lines / rate
    return finish + tail_seconds(supplies)


def tail_seconds(supplies: list[Supply]) -> float:
    """The last line takes its own time, however many slots there are."""
    return min((supply.line_seconds for supply in supplies), default=0.0)
