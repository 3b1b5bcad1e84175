"""Follows the policy file. Reading it by name also catches renames and symlink swaps."""

import asyncio
import contextlib
import socket
from dataclasses import dataclass
from pathlib import Path

import structlog

from crossdock_policies.policy.load import (
    PolicyError,
    decode_policy,
    load_policy,
    load_stored_policy,
)
from crossdock_policies.policy.schema import Policy
from crossdock_router.errors import RouterError, StartupError, StoreUnavailable
from crossdock_router.policy.editor import Edit, PolicyEditor
from crossdock_router.policy.live import LivePolicy
from crossdock_router.policy.versions import PolicyVersion, fingerprint
from crossdock_router.store import clock

log = structlog.get_logger()

# Half a file can be a valid policy, so two reads this far apart must agree.
POLL_SECONDS = 0.5


@dataclass(frozen=True)
class FirstRead:
    """The policy file as it was when the router started."""

    path: Path
    data: bytes
    text: str
    policy: Policy
    modified: float
    plugin_problems: str = ""
    """Plug-ins that cannot be loaded. They stop the start only if the file is a new edit."""


def read_first(path: Path) -> FirstRead:
    try:
        data, modified = path.read_bytes(), path.stat().st_mtime
        text = decode_policy(data, str(path))
        try:
            return FirstRead(path, data, text, load_policy(text, str(path)), modified)
        except PolicyError as error:
            with contextlib.suppress(PolicyError):
                policy = load_stored_policy(text, str(path))
                return FirstRead(path, data, text, policy, modified, str(error))
            raise
    except OSError as error:
        raise StartupError(f"Cannot read the policy {path}: {error.strerror}.") from None
    except PolicyError as error:
        raise StartupError("\n".join(map(str, error.problems))) from None


def file_is_news(file: FirstRead, live: PolicyVersion | None, last_here: str | None) -> bool:
    """Whether a starting replica's file should replace the live version.

    `last_here` is the fingerprint of the file that this state folder last ran with.
    """
    if live is None:
        return True
    mark = fingerprint(file.text)
    if mark not in live.files:
        return live.source == "file" or file.modified - clock.skew() > live.at
    # A file that was live before is a stale copy, unless it has just been changed back here.
    return live.source == "file" and last_here not in (None, mark)


class PolicyFile:
    """Watches the policy file, and publishes each valid edit as a new version."""

    def __init__(
        self, first: FirstRead, state_dir: Path, editor: PolicyEditor, live: LivePolicy
    ) -> None:
        self._first = first
        self._path = first.path
        self._memory = state_dir / "policy-file"
        self._editor = editor
        self._live = live
        self._last_read: bytes | str = first.data
        self._handled: bytes | str = first.data
        self._introduced = False
        self.rejected: list[str] = []
        """Why the file, as it now is, did not become live."""

    async def start(self, announced: PolicyVersion | None) -> None:
        """Starts on the live version or on the file, whichever is newer."""
        if self._first.plugin_problems and not await self._was_accepted(announced):
            raise StartupError(self._first.plugin_problems)
        try:
            await self._introduce()
        except StoreUnavailable:
            await self._live.activate(announced)

    async def poll(self) -> None:
        if not self._introduced:
            await self._introduce()
        try:
            read: bytes | str = await asyncio.to_thread(self._path.read_bytes)
        except OSError as error:
            read = f"{self._path}: {error.strerror}"
        settled, self._last_read = read == self._last_read, read
        if not settled or read == self._handled:
            return
        self.rejected = []
        if isinstance(read, str):
            self._reject([read])
        else:
            try:
                await self._publish(decode_policy(read, str(self._path)))
            except PolicyError as error:
                self._reject([str(problem) for problem in error.problems])
        self._handled = read

    async def _was_accepted(self, announced: PolicyVersion | None) -> bool:
        mark = fingerprint(self._first.text)
        try:
            live = await self._editor.latest()
        except StoreUnavailable:
            if announced is None:
                return self._last_here() == mark
            live = announced
        return live is not None and (
            live.text == self._first.text
            or (mark in live.files and not file_is_news(self._first, live, self._last_here()))
        )

    def _last_here(self) -> str | None:
        return self._memory.read_text() if self._memory.exists() else None

    async def _introduce(self) -> None:
        live = await self._editor.latest()
        if file_is_news(self._first, live, self._last_here()):
            await self._publish(self._first.text)
        elif live is not None and live.text != self._first.text:
            log.warning(
                "policy_file_is_older",
                file=str(self._path),
                live_version=live.version,
                hint="To make the file live, edit it or run `crossdock policy apply`.",
            )
        self._remember(self._first.text)
        await self._editor.catch_up()
        self._introduced = True

    async def _publish(self, text: str) -> None:
        edit = Edit("file", socket.gethostname(), str(self._path))
        try:
            await self._editor.apply(text, str(self._path), edit)
        except StoreUnavailable:
            raise
        except RouterError as error:
            self._reject(str(error).splitlines())
        else:
            self._remember(text)

    def _remember(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._memory.write_text(fingerprint(text))

    def _reject(self, problems: list[str]) -> None:
        self.rejected = problems
        log.error("policy_edit_rejected", problems=problems, live=self._live.current.version)
