"""The scheduler's record of one piece of work, from its arrival to its end."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Hashable

import msgspec

from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.fleet.pools import Slot
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.work import Work


class Claim(msgspec.Struct, eq=False):
    work: Work
    arrived_at: float
    # While it waits.
    flow: Flow | None = None
    expires_at: float = math.inf
    own_first_token_at: float = math.inf
    """When the lane's own pools are predicted to answer; it decides whether to spill."""
    # While it runs.
    slot: Slot | None = None
    charged: float = 0.0
    """The estimate, in tokens, that its tenant's fair share was charged."""
    reserved: float = 0.0
    """The estimate held against its tenant's token limits."""


class Flow(msgspec.Struct, eq=False):
    """Waiting work that is alike for placement: if the first cannot start, none can."""

    key: Hashable
    reach: Reach
    tenant: str
    job: JobState | None
    claims: OrderedDict[Claim, None]

    @property
    def head(self) -> Claim:
        return next(iter(self.claims))
