"""Waiting claims that are placed alike."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

import msgspec

from crossdock_policies.claim import Claim
from crossdock_policies.deadlines.demand import JobState
from crossdock_policies.fleet.reach import Reach
from crossdock_policies.fleet.runs import Run


class FlowKey(NamedTuple):
    """What claims must share to be placed alike."""

    tenant: str
    job: JobState | None
    part: int
    run: Run | None
    """Set where the run decides the placement. New runs share one flow."""
    reach: Hashable
    constraints: Hashable
    """The claim's other fields that a filter or a tier reads."""


def flow_key(claim: Claim, reach: Reach, often_restarted: bool) -> FlowKey:
    run = claim.run_state
    constraints = (
        (claim.ttft_p95, claim.stream, claim.sequences > 1, run is None),
        (claim.avoid, claim.only_elsewhere, often_restarted),
        (claim.resumes_with, claim.bound_to, claim.bound_to and claim.eval and claim.last_url),
    )
    own_run = run if run and (run.endpoint or run.was_evicted or run.of_lines) else None
    return FlowKey(claim.tenant, claim.job_state, claim.part, own_run, reach.key, constraints)


class Flow(msgspec.Struct, eq=False):
    """A queue of claims that are placed alike, so if the first cannot start, none can."""

    key: FlowKey
    reach: Reach
    tenant: str
    job: JobState | None
    claims: OrderedDict[Claim, None]

    @property
    def head(self) -> Claim:
        return next(iter(self.claims))
