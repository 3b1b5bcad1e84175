"""Writes responses to the blob store after their calls have been answered."""

import asyncio
import contextlib
import time
from collections import Counter

import structlog

from crossdock_router.background import Background
from crossdock_router.calls.responses.archive import ResponseArchive
from crossdock_router.calls.responses.cache import ResponseCache, pending_mark
from crossdock_router.calls.responses.records import Draft, Turn
from crossdock_router.errors import StoreUnavailable
from crossdock_router.store import clock

log = structlog.get_logger()

POLL_SECONDS = 0.05
_RETRY_SECONDS = 1.0  # GCS takes one write a second to an object.
_PARENT_SECONDS = 5.0
_FLUSH_SECONDS = 10.0
_WRITES_AT_ONCE = 64


class Backlog:
    """The responses that this replica has yet to write, of which one tenant may have half."""

    def __init__(
        self, archive: ResponseArchive, cache: ResponseCache, background: Background, max_bytes: int
    ) -> None:
        self._archive, self._cache, self._background = archive, cache, background
        self._max_bytes = max_bytes
        self._bytes: Counter[str] = Counter()
        self._tasks: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._writes = asyncio.Semaphore(_WRITES_AT_ONCE)
        self._is_closing = False

    def reserve(self, owner: str, size: int) -> bool:
        """Returns whether there is room. If so, `release` or `start` must follow."""
        own, total = self._bytes[owner] + size, self._bytes.total() + size
        if has_room := own <= self._max_bytes // 2 and total <= self._max_bytes:
            self._bytes[owner] = own
        return has_room

    def release(self, owner: str, size: int) -> None:
        self._bytes -= Counter({owner: size})

    def start(self, owner: str, size: int, draft: Draft, turn: Turn) -> None:
        def end(_: object) -> None:
            self.release(owner, size)
            del self._tasks[key]

        key = owner, draft.id
        self._tasks[key] = self._background.start(self.write(owner, draft, turn))
        self._tasks[key].add_done_callback(end)

    async def is_pending(self, owner: str, response_id: str) -> bool:
        """Returns whether any replica is known to have the response in its backlog."""
        with contextlib.suppress(StoreUnavailable):
            return (owner, response_id) in self._tasks or await self._cache.is_pending(
                owner, response_id
            )
        return False

    async def flush(self) -> None:
        """Gives each response one last attempt, at shutdown."""
        self._is_closing = True
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=_FLUSH_SECONDS)
        if self._tasks:
            log.error("responses_not_written", responses=len(self._tasks))

    async def write(self, owner: str, draft: Draft, turn: Turn) -> None:
        """Writes a response, and tries again until it has expired."""
        if turn.parent_id and (parent := self._tasks.get((owner, turn.parent_id))):
            await asyncio.wait([parent])
        turns = [turn]
        while clock.now() < turn.record.expires_at:
            is_last_attempt = self._is_closing
            try:
                async with self._writes:
                    await self._archive.write_parts(owner, turns[-1])
                    if not await self._has_parent(owner, turns[-1]):
                        # The parent's parts may be going, so this turn takes its own copy.
                        turns.append(draft.turn(None))
                        await self._archive.write_parts(owner, turns[-1])
                    stored = await self._archive.commit(owner, turns[-1].record)
            except StoreUnavailable:
                if is_last_attempt:
                    log.error("responses_not_written", responses=1)
                    return
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                for each in turns:
                    if each.record != stored:
                        await self._archive.abandon(owner, each)
                break
        if not self._is_closing or self._cache.is_up:
            await self._cache.drop(owner, [pending_mark(draft.id)], is_deleted=False)

    async def _has_parent(self, owner: str, turn: Turn) -> bool:
        give_up = time.monotonic() + _PARENT_SECONDS
        while turn.parent_id:
            # The mark is read first, since it goes only after the record has been written.
            is_coming = await self.is_pending(owner, turn.parent_id)
            if parent := await self._archive.record(owner, turn.parent_id):
                return parent.conversation == turn.record.conversation
            if not is_coming or time.monotonic() > give_up:
                return False
            await asyncio.sleep(POLL_SECONDS)
        return True
