"""Makes new policy versions: from `apply`, `rollback`, the guard and the file."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import get_args

import structlog

from crossdock_policies.policy.load import PolicyError, load_policy, load_stored_policy, policy_data
from crossdock_policies.policy.schema import Lane, Policy
from crossdock_policies.preview.changes import describe_changes
from crossdock_router.errors import RouterError, StoreUnavailable, invalid
from crossdock_router.policy.live import LivePolicy
from crossdock_router.policy.rollback import without_restored_access
from crossdock_router.policy.versions import Guard, PolicyVersion, PolicyVersions, fingerprint
from crossdock_router.store import clock
from crossdock_router.store.redis import Redis
from crossdock_router.telemetry.timeline import Health, Timeline

log = structlog.get_logger()

FOLLOW_SECONDS = 5.0
"""How long an edit can take to reach another replica while Redis is away."""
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

    async def apply(self, text: str, filename: str, edit: Edit) -> tuple[PolicyVersion, bool]:
        """Returns the version that is now live, and whether this edit made it."""
        policy = await asyncio.to_thread(_checked, text, filename)
        if problems := self._live.problems(policy):
            raise invalid("\n".join(f"{filename}: {problem}" for problem in problems))
        # A rollback is never guarded, or the guard could undo it.
        seconds = (
            None if edit.source in ("rollback", "guard") else edit.guard_seconds or policy.guard
        )
        guard = Guard(clock.now() + seconds, await self._baseline()) if seconds else None
        async with self._lock:
            record, is_new = await self._publish(text, policy, edit, guard)
        if self._redis.up:
            with contextlib.suppress(StoreUnavailable):  # the heartbeat announces it later
                await self._versions.announce(record)
        await self._live.activate(record)
        return record, is_new

    async def roll_back(self, to_version: int, edit: Edit) -> PolicyVersion:
        """Makes an earlier version live again.

        Access revoked since then stays revoked unless forced.
        """
        live = await self.get(0)
        target = await (self.get(to_version) if to_version else self._before_last_change(live))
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
        return (await self.apply(text, f"version {target.version}", edit))[0]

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

    async def _baseline(self) -> Health:
        try:
            return await self._timeline.baseline() if self._redis.up else Health()
        except StoreUnavailable:
            return Health()  # An edit must not wait for Redis.

    async def _before_last_change(self, live: PolicyVersion) -> PolicyVersion:
        """Skips the versions that differ from the live one only in comments and layout."""
        values = policy_data(live.text)
        for number in range(live.version - 1, 0, -1):
            if policy_data((earlier := await self.get(number)).text) != values:
                return earlier
        raise RouterError(
            "conflict", "The live policy is the first; there is nothing to go back to."
        )

    async def _publish(
        self, text: str, policy: Policy, edit: Edit, guard: Guard | None
    ) -> tuple[PolicyVersion, bool]:
        while True:
            before = await self.latest()
            number = before.version if before else 0
            if before and before.text == text and edit.source != "file":
                return before, False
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
                    return before, False  # another replica saw the same edit first
                files = [*(other for other in files if other != mark), mark][-_REMEMBERED_FILES:]
            changes, own_guard = [], None
            if before is not None:
                old = load_stored_policy(before.text, f"version {number}")
                changes = describe_changes(old, policy)
                if not edit.force:
                    _refuse_to_unlock(old, policy)
                if policy_data(before.text) == policy_data(text):
                    own_guard = before.guard  # the same policy stays under the same watch
                elif guard:
                    lanes = canaries_at_stake(old, policy)
                    own_guard = Guard(guard.until, guard.baseline, lanes, before.text)
            record = PolicyVersion(
                version=number + 1,
                text=text,
                at=clock.now(),
                author=edit.author,
                source=edit.source,
                note=edit.note,
                changes=changes,
                guard=own_guard,
                files=files,
            )
            if await self._versions.add(record):
                return record, True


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
