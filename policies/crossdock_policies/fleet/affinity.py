"""Remembers which endpoint has seen which prompt prefix, and so probably has it cached."""

import zlib
from bisect import bisect_right
from typing import Generic, TypeVar

from crossdock_policies import capacity, tuning

# Blocks grow with depth, so that a long prompt costs few hashes. A prompt shorter than the first
# block is too cheap to be worth steering.
_BLOCK_ENDS = tuple(int(512 * 1.3**index) for index in range(20))

Place = TypeVar("Place")


def prefix_hashes(data: bytes, salt: str = "") -> tuple[int, ...]:
    """Chained hashes of the first 73 KiB: equal hashes mean an equal prefix up to that block."""
    hashes = []
    start, checksum = 0, zlib.crc32(salt.encode())
    for end in _BLOCK_ENDS[: bisect_right(_BLOCK_ENDS, len(data))]:
        checksum = zlib.crc32(data[start:end], checksum)
        hashes.append(checksum)
        start = end
    return tuple(hashes)


class PrefixIndex(Generic[Place]):
    """Maps prefix hashes to endpoints. When its new generation fills, the old one is forgotten."""

    __slots__ = ("_new", "_old")

    def __init__(self) -> None:
        self._new: dict[int, Place] = {}
        self._old: dict[int, Place] = {}

    def find(self, prefix: tuple[int, ...]) -> tuple[Place | None, float]:
        """Where the longest part of `prefix` last went, if it is big enough, and how big it is."""
        for index in range(len(prefix) - 1, int(len(prefix) * tuning.MIN_PREFIX_MATCH) - 1, -1):
            place = self._new.get(prefix[index]) or self._old.get(prefix[index])
            if place is not None:
                return place, (index + 1) / len(prefix)
        return None, 0.0

    def record(self, prefix: tuple[int, ...], place: Place) -> None:
        if len(self._new) >= capacity.MAX_PREFIX_BLOCKS:
            self._old, self._new = self._new, {}
        for block in prefix:
            self._new[block] = place


def token_blocks(prefix: tuple[int, ...], block_tokens: int) -> list[int]:
    """`prefix_hashes` restated as ids of equal blocks, taking a token to be four bytes."""
    ids: list[int] = []
    for block, end in zip(prefix, _BLOCK_ENDS, strict=False):
        while (len(ids) + 1) * block_tokens * 4 <= end:
            ids.append(block << 8 | len(ids))
    return ids
