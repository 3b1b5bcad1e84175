"""Waiting claims that are placed alike."""

from collections import OrderedDict
from collections.abc import Hashable

import msgspec

from crossdock_policies.claim import Claim
from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.fleet.runs import Run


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
