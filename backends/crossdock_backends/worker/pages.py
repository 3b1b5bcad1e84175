"""Accounts for the KV cache's pages, and finds pages that already hold a prefix."""

import hashlib
from array import array
from collections import OrderedDict, deque
from collections.abc import Iterable

from crossdock_backends.worker.runner import SCRATCH_PAGE


def page_key(previous: bytes, tokens: list[int]) -> bytes:
    """The hash of a full page's tokens and all before them. A collision would leak a prompt."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


class PagePool:
    """The allocator of KV cache pages, which is also the prefix cache."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._blank = deque(range(SCRATCH_PAGE + 1, SCRATCH_PAGE + 1 + size))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Reusable, least recently used first.
        self._holders: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of `keys` that is cached."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def take(self, shared: list[int], fresh: int) -> list[int] | None:
        """Holds the `shared` pages and `fresh` more, or nothing if they do not fit."""
        if fresh + sum(page in self._idle for page in shared) > self.free:
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = shared + [self._blank_page() for _ in range(fresh)]
        for page in pages:
            self._holders[page] = self._holders.get(page, 0) + 1
        return pages

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def release(self, pages: list[int]) -> None:
        # Free the last page first, so that eviction removes a prefix from its end.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def _blank_page(self) -> int:
        if self._blank:
            return self._blank.pop()
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
