"""The scheduler's record of one piece of work, from its arrival to its end."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Hashable

import msgspec

from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.fleet.pools import EndpointState, Slot
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.fleet.runs import Run
from crossdock_policies.work import Work


class Claim(msgspec.Struct, eq=False):
    work: Work
    arrived_at: float
    # While it waits.
    flow: Flow | None = None
    expires_at: float = math.inf
    own_first_token_at: float = math.inf
    """When the lane's own pools are predicted to answer; it decides whether to spill."""
    wants_speed: bool = False
    """A last line of a job that is at risk, for which the fastest pool comes first."""
    kept: EndpointState | None = None
    """Where slots are being saved up for it."""
    # While it runs.
    slot: Slot | None = None
    kept_seconds: float = 0.0
    """How long it ran before the preemptions that it was resumed after."""
    charged: float = 0.0
    """The estimate, in tokens, that its tenant's fair share was charged."""
    charged_job: str | None = None
    charged_weight: float = 1.0
    reserved: float = 0.0
    """The estimate held against its tenant's token limits."""
    reserved_usd: float = 0.0

    def keep(self, endpoint: EndpointState | None) -> None:
        if self.kept is not None and self.kept.kept_for is self.work:
            self.kept.kept_for = None
        self.kept = endpoint
        if endpoint is not None:
            endpoint.kept_for = self.work


class Flow(msgspec.Struct, eq=False):
    """Waiting work that is alike for placement: if the first cannot start, none can."""

    key: Hashable
    reach: Reach
    tenant: str
    job: JobState | None
    run: Run | None
    """Set where the run is what its work has in common. New runs wait in one flow."""
    claims: OrderedDict[Claim, None]

    @property
    def head(self) -> Claim:
        return next(iter(self.claims))
