"""The policy's history. The blob store decides who wins a version; Redis spreads the news."""

import asyncio
import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from crossdock_router.store import keys
from crossdock_router.store.blobs import Blobs
from crossdock_router.store.redis import Redis, Script
from crossdock_router.telemetry.timeline import Health

_ANNOUNCE = Script("""
if tonumber(redis.call('HGET', key.policy, 'version') or 0) < arg.version then
    redis.call('HSET', key.policy, 'version', arg.version, 'record', arg.record)
end
""")


class Guard(msgspec.Struct, frozen=True):
    """The watch on a guarded edit: when it ends, and the health to compare with."""

    until: float
    baseline: Health
    canaries: list[str] = []  # the lanes whose canary the edit adds, widens or changes
    previous: str | None = None
    """The text of the policy that the edit replaced."""


class PolicyVersion(msgspec.Struct, frozen=True, kw_only=True):
    """One stored version of the policy."""

    format: int = keys.FORMAT
    version: int
    text: str
    at: float
    author: str
    source: str
    note: str = ""
    changes: list[str] = []
    guard: Guard | None = None
    # Fingerprints of the policy files that have made a version, the latest last.
    files: list[str] = []


def fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


@dataclass(eq=False)
class PolicyVersions:
    """Reads and writes the policy's history."""

    _redis: Redis
    _blobs: Blobs
    _migrated: Callable[[PolicyVersion], PolicyVersion]

    async def get(self, version: int) -> PolicyVersion | None:
        record = await self._blobs.get_record(keys.policy_blob(version), PolicyVersion)
        return record and self._migrated(record)

    async def announced(self) -> PolicyVersion | None:
        record = await self._redis.command("HGET", keys.POLICY, "record")
        return self._migrated(msgspec.json.decode(record, type=PolicyVersion)) if record else None

    async def announce(self, record: PolicyVersion) -> None:
        data = msgspec.json.encode(record)
        await self._redis.run(
            _ANNOUNCE, {"policy": keys.POLICY}, version=record.version, record=data
        )

    async def latest(self, known: PolicyVersion | None) -> PolicyVersion | None:
        if known is None:
            names = await self._blobs.names(keys.POLICY_BLOBS)
            numbers = [int(name[:8]) for name in names if name[:8].isdigit()]
            return await self.get(max(numbers)) if numbers else None
        while later := await self.get(known.version + 1):
            known = later
        return known

    async def add(self, record: PolicyVersion) -> bool:
        """Stores a version. Returns False if another edit took its number first."""
        return await self._blobs.settle(keys.policy_blob(record.version), record) == record

    async def history(self, newest: int, limit: int) -> list[PolicyVersion]:
        numbers = range(newest, max(0, newest - limit), -1)
        return [record for record in await asyncio.gather(*map(self.get, numbers)) if record]
