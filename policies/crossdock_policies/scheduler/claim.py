"""The scheduler's record of one piece of work, from its arrival to its end."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from crossdock_policies.work import Via, Work

if TYPE_CHECKING:
    from crossdock_policies.fleet.groups import Endpoint
    from crossdock_policies.scheduler.fairness import Flow


class Claim(msgspec.Struct, eq=False):
    work: Work
    arrived_at: float

    # While it waits.
    flow: Flow | None = None
    expires_at: float = float("inf")
    own_first_token_at: float = float("inf")
    """When the lane's own pools are predicted to answer; it decides whether to spill."""

    # While it runs.
    endpoint: Endpoint | None = None
    via: Via = "own"
    started_at: float = 0.0
    first_token_at: float | None = None
    running_at_start: int = 0
    tokens_to_read: int = 0
    """Its prompt, and the prompts that the endpoint had yet to read when it started."""
    beside_batch: bool = False
    firm: bool = False
    """Batch work that chat may not be able to preempt."""
    charged: float = 0.0
    """The estimate, in tokens, that its tenant's fair share was charged."""
    reserved: float = 0.0
    """The estimate held against its tenant's token limits."""
