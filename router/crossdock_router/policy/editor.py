"""Makes new policy versions: from `apply`, `rollback`, the guard and the file."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import get_args

import structlog

from crossdock_policies.policy.load import PolicyError, load_policy, load_stored_policy
from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.preview.changes import describe_changes
from crossdock_router.errors import RouterError, StoreUnavailable, invalid
from crossdock_router.policy.live import LivePolicy
from crossdock_router.policy.rollback import without_restored_access
from crossdock_router.policy.versions import Guard, PolicyVersion, PolicyVersions, fingerprint
from crossdock_router.store.redis import Redis
from crossdock_router.telemetry.timeline import Timeline

log = structlog.get_logger()

_REMEMBERED_FILES = 100


@dataclass(frozen=True)
class Edit:
    """Who changes the policy, by what means, and with which options."""

    source: str
    author: str
    note: str = ""
    if_version: int | None = None
    force: bool = False
    guard_seconds: float | None = None


def canaries_at_stake(before: Policy, after: Policy) -> list[str]:
    """Returns the lanes whose canary the edit adds, widens or changes."""
    lanes = []
    for lane in get_args(Lane):
        old, new = (policy.lanes.canary_of(lane) for policy in (before, after))
        if new and (
            not old or new.share > old.share or after.pools[new.pool] != before.pools[old.pool]
        ):
            lanes.append(lane)
    return lanes


@dataclass(eq=False)
class PolicyEditor:
    """Validates edits, stores them as new versions, and makes them live."""

    _live: LivePolicy
    _versions: PolicyVersions
    _redis: Redis
    _timeline: Timeline

    def __post_init__(self) -> None:
        self._lock = asyncio.Lock()

    async def latest(self) -> PolicyVersion | None:
        return await self._versions.latest(self._live.current.record)

    async def get(self, version: int) -> PolicyVersion:
        """Returns one version. Version 0 means the live one."""
        record = await (self._versions.get(version) if version else self.latest())
        if record is None:
            live = self._live.current.version
            raise RouterError("not_found", f"No policy version {version}; the live one is {live}.")
        return record

    async def history(self, limit: int) -> list[PolicyVersion]:
        latest = await self.latest()
        return await self._versions.history(latest.version, limit) if latest else []

    async def apply(self, text: str, filename: str, edit: Edit) -> PolicyVersion:
        policy = await asyncio.to_thread(_checked, text, filename)
        if problems := self._live.problems(policy):
            raise invalid("\n".join(f"{filename}: {problem}" for problem in problems))
        if edit.source != "file":
            # Without Redis the edit would not reach the other replicas. Each reads its own file.
            await self._redis.command("PING")
        guard = None
        if edit.guard_seconds:
            baseline, before = await self._timeline.baseline(), self._live.current.policy
            guard = Guard(
                time.time() + edit.guard_seconds, baseline, canaries_at_stake(before, policy)
            )
        async with self._lock:
            record = await self._publish(text, policy, edit, guard)
        if self._redis.up:
            with contextlib.suppress(StoreUnavailable):  # the heartbeat announces it later
                await self._versions.announce(record)
        await self._live.activate(record)
        return record

    async def roll_back(self, to_version: int, edit: Edit) -> PolicyVersion:
        """Makes an earlier version live again.

        Access revoked since then stays revoked unless forced.
        """
        live = await self.get(0)
        if not to_version and live.version == 1:
            raise RouterError("conflict", "Version 1 is the first; there is nothing to go back to.")
        target = await self.get(to_version or live.version - 1)
        note, text = f"back to version {target.version}", target.text
        if not edit.force:
            policy = load_stored_policy(live.text, f"version {live.version}")
            text = without_restored_access(text, policy)
        if text != target.text:
            note += ", without the access removed since"
            if not describe_changes(policy, _checked(text, f"version {target.version}")):
                raise RouterError(
                    "conflict",
                    f"Going back to version {target.version} would only give back access that "
                    "has been removed since. If that is meant, use --force.",
                )
        note += f": {edit.note}" if edit.note else ""
        seen = live.version if edit.if_version is None else edit.if_version
        edit = Edit(edit.source, edit.author, note, seen, edit.force)
        return await self.apply(text, f"version {target.version}", edit)

    async def follow(self) -> None:
        """Brings this replica and Redis to the latest version that the blob store has."""
        try:
            # Unlike Redis, the blob store also has a version whose writer died unannounced.
            await self.catch_up()
        except StoreUnavailable:
            await self._live.activate(await self._versions.announced())
        if record := self._live.current.record:
            await self._versions.announce(record)

    async def catch_up(self) -> None:
        await self._live.activate(await self.latest())

    async def _publish(
        self, text: str, policy: Policy, edit: Edit, guard: Guard | None
    ) -> PolicyVersion:
        while True:
            before = await self.latest()
            number = before.version if before else 0
            if edit.if_version is not None and edit.if_version != number:
                by = f" ({before.source} by {before.author})" if before else ""
                raise RouterError(
                    "conflict",
                    f"The live policy is version {number}{by}, not {edit.if_version}. "
                    "See `crossdock policy diff`, then try again.",
                )
            files = list(before.files) if before else []
            if edit.source == "file":
                mark = fingerprint(text)
                if before and files[-1:] == [mark]:
                    return before  # another replica saw the same edit first
                files = [*(other for other in files if other != mark), mark][-_REMEMBERED_FILES:]
            changes = []
            if before is not None:
                old = load_stored_policy(before.text, f"version {number}")
                changes = describe_changes(old, policy)
                if not edit.force:
                    _refuse_to_unlock(old, policy)
            record = PolicyVersion(
                version=number + 1,
                text=text,
                at=time.time(),
                author=edit.author,
                source=edit.source,
                note=edit.note,
                changes=changes,
                guard=guard,
                files=files,
            )
            if await self._versions.add(record):
                return record


def _checked(text: str, filename: str) -> Policy:
    try:
        return load_policy(text, filename)
    except PolicyError as error:
        raise invalid("\n".join(map(str, error.problems))) from None


def _refuse_to_unlock(old: Policy, new: Policy) -> None:
    def has_admin(policy: Policy) -> bool:
        return any(tenant.admin for tenant in policy.tenants.values())

    if old.tenants and not new.tenants:
        danger = "removes `tenants`, so calls would need no key"
    elif has_admin(old) and not has_admin(new):
        danger = "removes the last admin"
    else:
        return
    raise RouterError(
        "conflict", f"This edit {danger}. If that is meant, use `crossdock policy apply --force`."
    )
