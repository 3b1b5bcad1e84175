"""Which pools and endpoints an operator has drained.

Each one's last change is kept with its time, in every replica, in Redis and in the blob store, and
the later of two changes always wins. So a store that is lost or rolled back undoes nothing, and a
pool can be drained while the blob store is away.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from crossdock_router.fleet.endpoints import Endpoints
from crossdock_router.store import clock, keys
from crossdock_router.store.blobs import Blobs, skipping_damaged

Changes = dict[str, tuple[int, bool]]
"""By pool or "POOL URL": the last change, in Unix milliseconds, and whether it was a drain."""

SYNC_SECONDS = 1.0


def _merged(ours: Changes, theirs: Mapping[str, tuple[int, bool]]) -> Changes:
    return ours | {pool: max(change, ours.get(pool, change)) for pool, change in theirs.items()}


@dataclass(eq=False)
class Drains:
    """This replica's knowledge of the drained pools. The heartbeat shares it through Redis."""

    _blobs: Blobs
    _endpoints: Endpoints

    def __post_init__(self) -> None:
        self.changes: Changes = {}
        self._in_blobs: Changes | None = None

    def set(self, pool: str, drained: bool) -> None:
        last_at, _ = self.changes.get(pool, (0, False))
        self.learn({pool: (max(int(clock.now() * 1000), last_at + 1), drained)})

    def learn(self, changes: Mapping[str, tuple[int, bool]]) -> None:
        self.changes = _merged(self.changes, changes)
        self._endpoints.set_drained(frozenset(p for p, (_, on) in self.changes.items() if on))

    async def sync(self) -> None:
        """Reads the blob store once, and after that adds each change that it lacks."""
        if self._in_blobs == self.changes:
            return
        stored: Changes = {}
        paths = [f"{keys.DRAIN_BLOBS}/{name}" for name in await self._blobs.names(keys.DRAIN_BLOBS)]
        was_replaced = False

        async def read(path: str) -> None:
            nonlocal stored, was_replaced
            found = await self._blobs.get_record(path, Changes)
            stored, was_replaced = _merged(stored, found or {}), was_replaced or found is None

        for path in paths:
            await skipping_damaged(read)(path)
        self.learn(stored)
        if was_replaced:
            await self.sync()
            return
        if (changes := self.changes) != stored:
            # Each write has a new name, so two replicas never overwrite each other's changes.
            name = f"{keys.DRAIN_BLOBS}/{keys.new_id()}.json"
            await self._blobs.put(name, msgspec.json.encode(changes))
            for path in paths:
                await self._blobs.delete(path)
        self._in_blobs = changes
