"""A call that the router served, kept so that it can be replayed. It holds no prompt text."""

import msgspec

from crossdock_policies.facts import Facts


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
