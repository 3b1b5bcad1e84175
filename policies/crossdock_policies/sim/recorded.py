"""Work that the router served, kept so that it can be replayed. It holds no prompt text."""

from typing import Annotated

import msgspec

from crossdock_policies.facts import Facts


class LineOf(msgspec.Struct, frozen=True):
    """The job that a line of a trace belongs to."""

    id: str
    deadline_seconds: Annotated[float, msgspec.Meta(gt=0, le=366 * 86_400)]


class RecordedCall(msgspec.Struct, frozen=True):
    """A served call's routing facts, sizes and timings."""

    at: float
    facts: Facts
    needs: frozenset[str]
    pool_pin: str | None
    pool: str
    completion_tokens: int
    first_token_seconds: float | None
    seconds: float
    prefix: tuple[int, ...] = ()
