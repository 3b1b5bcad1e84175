"""Bounds the memory that request bodies and unsent replies take at once, on both ports."""

from crossdock_router import limits
from crossdock_router.errors import RouterError

# A decoded `{},` is 25 times its size, so a long body's values count apart from its bytes.
_VALUE_BYTES = 80
DECODED_COPIES = 4  # As it came, as objects, as translated, and as edited for the engine.


class BodyMemory:
    """The memory budget for request bodies and replies, of which no tenant may take all."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._used = 0
        self.is_tight = False
        """Whether so much is in use that a tenant may be past its share."""
        self._by_tenant: dict[str, int] = {}

    def take(self, tenant: str, more: int, whole: int) -> None:
        """Reserves `more` bytes for a request, which then holds `whole`, or else raises."""
        size, own = self.size, self._by_tenant.get(tenant, 0) + more
        share = size * 5 // 8 if tenant else size
        if whole > limits.SMALL_BODY_MEMORY:
            share -= share // 8  # Leaves headroom for the tenant's small calls.
        # The last eighth is for tenants that hold little.
        ceiling = size if own <= size // 64 else size - size // 8
        if own > share or self._used + more > ceiling:
            raise _refusal(whole, share, own > share)
        self.count(tenant, more)

    def count(self, tenant: str, more: int) -> None:
        """Counts bytes that are in memory already, even past the tenant's share."""
        self._used += more
        self.is_tight = self._used > self.size // 2
        self._by_tenant[tenant] = self._by_tenant.get(tenant, 0) + more

    def check(self, tenant: str) -> None:
        """Raises if unread replies have taken the tenant past its share."""
        if tenant in self._by_tenant:
            self.take(tenant, 0, 0)

    def give_back(self, tenant: str, amount: int) -> None:
        self._used -= amount
        self.is_tight = self._used > self.size // 2
        if left := self._by_tenant.pop(tenant) - amount:
            self._by_tenant[tenant] = left


class Hold:
    """One request's share of the `BodyMemory`. Its creator must call `release`."""

    __slots__ = ("_amount", "_memory", "_tenant")

    def __init__(self, memory: BodyMemory, tenant: str) -> None:
        self._memory, self._tenant, self._amount = memory, tenant, 0

    def add(self, amount: int) -> None:
        if amount:
            self._memory.take(self._tenant, amount, self._amount + amount)
            self._amount += amount

    def add_values(self, json: bytes) -> None:
        self.add(_VALUE_BYTES * sum(map(json.count, b",[{")))

    def add_json(self, size: int, values: int) -> None:
        """Reserves room for stored JSON that is about to become part of the request's body."""
        self.add(_json_bytes(size, values))

    def add_json_reply(self, size: int, values: int) -> None:
        self.add_reply(_json_bytes(size, values))

    def add_reply(self, amount: int) -> None:
        """Reserves room to make a reply. Even the largest reply fits, if it is the only one."""
        whole = self._amount + amount
        self.add(min(amount, max(0, self._memory.size // 2 - self._amount)))
        self.count_at_least(whole)

    def count_at_least(self, amount: int) -> None:
        """Counts a reply that has been made. It is the tenant's next requests that are refused."""
        if amount > self._amount:
            self._memory.count(self._tenant, amount - self._amount)
            self._amount = amount

    def release(self) -> None:
        if self._amount:
            self._memory.give_back(self._tenant, self._amount)
            self._amount = 0


def _json_bytes(size: int, values: int) -> int:
    return size * DECODED_COPIES + (_VALUE_BYTES * values if size > limits.MIB else 0)


def _refusal(whole: int, share: int, own_share: bool) -> RouterError:
    allowed = f"{share // limits.MIB} MiB of memory"
    if whole > share:
        return RouterError(
            "too_large", f"Once parsed, this body would take more than the {allowed} that it may."
        )
    if own_share:
        cause = f"Your requests in progress and unread replies have filled their {allowed}."
    else:
        cause = "The router's memory for request bodies is full."
    return RouterError(
        "overloaded", f"{cause} Send fewer large requests at once.", code="body_memory_full"
    )
