"""Ties a Redis to one blob store, since replicas with different ones would lose results."""

import time

import msgspec

from crossdock_router.errors import StoreUnavailable
from crossdock_router.store import clock, keys
from crossdock_router.store.blobs import Blobs
from crossdock_router.store.redis import Redis, Script

_PAIR = Script("""
redis.call('SETNX', key.store, arg.id)
return {redis.call('GET', key.store), string.format('%.6f', now)}
""")


class StoreIdentity(msgspec.Struct):
    """The blob store's data format, and an id that its Redis repeats."""

    format: int
    id: str


class WrongStore(StoreUnavailable):
    """The blob store cannot be used with this release or with this Redis."""


class Pairing:
    """The check that Redis and the blob store belong together."""

    def __init__(self, redis: Redis, blobs: Blobs) -> None:
        self._redis = redis
        self._blobs = blobs
        self._identity: StoreIdentity | None = None

    async def check(self) -> None:
        """Raises unless Redis answers and belongs to this replica's blob store.

        It also sets the clock. Whatever writes to the stores checks the pairing first, so it never
        goes by this machine's time.
        """
        if self._identity is None:
            self._identity = await self._identify()
        if self._identity.format > keys.FORMAT:
            raise WrongStore(f"A newer Crossdock wrote {self._blobs.location}. Upgrade this one.")
        asked_at = time.monotonic()
        theirs, now = await self._redis.run(_PAIR, {"store": keys.BLOB_STORE}, id=self._identity.id)
        clock.adjust(float(now), asked_at)
        if theirs.decode() != self._identity.id:
            raise WrongStore(
                f"The Redis at {self._redis.address} belongs to another blob store than "
                f"{self._blobs.location}. Give every replica the same --blobs."
            )

    async def _identify(self) -> StoreIdentity:
        found = await self._blobs.get_record(keys.STORE_BLOB, StoreIdentity)
        identity = found or await self._blobs.settle(
            keys.STORE_BLOB, StoreIdentity(keys.FORMAT, keys.new_id())
        )
        # Some S3 servers ignore the condition and overwrite. The same content makes that harmless.
        if not self._blobs.is_local and identity.format <= keys.FORMAT:
            kept = await self._blobs.create(keys.STORE_BLOB, msgspec.json.encode(identity))
            if kept is None:
                raise WrongStore(
                    f"The server of {self._blobs.location} overwrites a blob when asked to write "
                    "it only if absent, so results could change. Use one that has conditional "
                    "writes (If-None-Match)."
                )
        return identity
