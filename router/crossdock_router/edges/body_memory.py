"""Bounds the memory that request bodies take at once, on both ports."""

from crossdock_router import limits
from crossdock_router.errors import RouterError

# A decoded `{},` is 25 times its size, so a long body's values count apart from its bytes.
_VALUE_BYTES = 80


class BodyMemory:
    """The memory budget for request bodies, of which no tenant may take all."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._used = 0
        self._by_tenant: dict[str, int] = {}

    def take(self, tenant: str, more: int, whole: int) -> None:
        """Reserves `more` bytes for a request, which then holds `whole`, or else raises."""
        size, own = self._size, self._by_tenant.get(tenant, 0) + more
        share = size * 5 // 8 if tenant else size
        if whole > limits.SMALL_BODY_MEMORY:
            share -= share // 8  # Leaves headroom for the tenant's small calls.
        # The last eighth is for tenants that hold little.
        ceiling = size if own <= size // 64 else size - size // 8
        if own > share or self._used + more > ceiling:
            raise _refusal(whole, share, own > share)
        self._used += more
        self._by_tenant[tenant] = own

    def give_back(self, tenant: str, amount: int) -> None:
        self._used -= amount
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

    def release(self) -> None:
        if self._amount:
            self._memory.give_back(self._tenant, self._amount)
            self._amount = 0


def _refusal(whole: int, share: int, own_share: bool) -> RouterError:
    allowed = f"{share // limits.MIB} MiB of memory"
    if whole > share:
        return RouterError(
            "too_large", f"Once parsed, this body would take more than the {allowed} that it may."
        )
    if own_share:
        cause = f"Your requests in progress have filled the {allowed} that their bodies may take."
    else:
        cause = "The router's memory for request bodies is full."
    return RouterError(
        "overloaded", f"{cause} Send fewer large requests at once.", code="body_memory_full"
    )
